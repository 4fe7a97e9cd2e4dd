"""Give a fetch the user's mirrors, logins, proxies and certificates.

For npm they come from `npmrc` files and variables. For uv they are its own, or pip's if uv is given
no index. Only such settings are carried over. Others could turn scripts on, or install elsewhere.
"""

import configparser
import os
import re
import tomllib
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import tomlkit

from supervisor.packages.job_runner import JobRunner, PreparationError

_PROXY = re.compile(r"(https?|all|no)_proxy", re.I)
_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")
_CONFIDENTIAL = re.compile(r"auth|password|token", re.I)
_NPM_VARIABLE = re.compile(r"npm_config_.*", re.I | re.S)
_NPM_KEY = re.compile(
    r"(@[^:]+:)?registry|//.+|(https?-|no)?proxy|ca(\[\]|file)?|cert|key|strict-ssl|local-address"
    r"|replace-registry-host|_auth\w*|_password|username|fetch-[\w-]+|before|min-release-age.*"
)
_UV_VARIABLE = re.compile(
    r"UV_(DEFAULT_INDEX|(EXTRA_)?INDEX\w*|NATIVE_TLS|SYSTEM_CERTS|INSECURE_HOST|HTTP_\w+"
    r"|EXCLUDE_NEWER)|SSL_CLIENT_CERT"
)
_UV_INDEXES = ("index", "index-url", "extra-index-url", "no-index")
_UV_KEYS = {*_UV_INDEXES, "find-links", "index-strategy", "exclude-newer", "allow-insecure-host"}
_UV_KEYS |= {"native-tls", "system-certs", "http-proxy", "https-proxy", "no-proxy"}
_TRUE = ("1", "true", "yes", "on")


class Mirrors:
    """What a fetch is given, besides the config files that are written to its home.

    env       Its variables. These begin as the user's proxies, which both managers read.
    readable  Certificates, and indexes that are folders.
    secrets   What `mask` hides in the fetch's output.
    """

    def __init__(self, runner: JobRunner) -> None:
        self.runner = runner
        self.env = _variables_matching(_PROXY, runner.environ)
        self.readable: list[str] = []
        self.secrets: list[str] = []

    def mask(self, text: str) -> str:
        for secret in filter(None, self.secrets):
            text = text.replace(secret, "***")
        return _LOGIN.sub("***", text)

    def read(self, path: str) -> str:
        """Read one of the user's config files. A missing file counts as empty."""
        if not os.path.isfile(path):
            return ""
        try:
            return Path(self._check_uncontrolled(path)).read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise PreparationError(f"{path} is not UTF-8. Save it as that") from None

    def expose(self, location: str, folder: str = "/") -> str:
        """Let the fetch read a local path, relative to `folder`, and return it as an absolute one.

        A remote URL is returned as it is.
        """
        if "://" in location and not location.startswith("file://"):
            return location
        path = unquote(urlsplit(location).path) if "://" in location else location
        if location.startswith("~/"):
            path = self.runner.toolchains.home + location[1:]
        path = os.path.normpath(os.path.join(folder, path))
        # The pages of an index on disk link to files that lie beside it.
        beside = ("files", "packages") if os.path.basename(path) == "simple" else ()
        exposed = [path, *(os.path.join(os.path.dirname(path), name) for name in beside)]
        self.readable += map(self._check_uncontrolled, exposed)
        return path

    def _check_uncontrolled(self, path: str) -> str:
        if self.runner.toolchains.is_reached_through_controlled(path):
            message = f"{path} sets up your mirrors, and a plugin may write it. Move it"
            raise PreparationError(message)
        return path


def _variables_matching(pattern: re.Pattern[str], environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if value and pattern.fullmatch(name)}


def npm_mirrors(runner: JobRunner, home: str) -> Mirrors:
    """Write the user's mirror settings to an .npmrc in `home`, the home of a fetch."""
    mirrors, environ = Mirrors(runner), runner.environ
    answer = runner.query("npm", "config", "get", "globalconfig", "userconfig", "--logs-max=0")
    if answer is None:
        raise PreparationError("npm can't read its own settings. See `npm config list`")
    files = re.findall(r"^(?:global|user)config=(.*)$", answer, re.M)
    layers = [_parse_npmrc(mirrors.read(file), runner) for file in files]
    variables = _variables_matching(_NPM_VARIABLE, environ)
    layers.append({_npm_key(name): [value] for name, value in variables.items()})
    settings = {key: v for layer in layers for key, v in layer.items() if _NPM_KEY.fullmatch(key)}
    for key, values in settings.items():
        if key.endswith(("cafile", "certfile", "keyfile")):
            values[:] = [mirrors.expose(values[-1].strip("\"'"), os.getcwd())]
        if _CONFIDENTIAL.search(key.rpartition(":")[2].replace("always-auth", "")):
            mirrors.secrets += [value.strip("\"'") for value in values]
    lines = [f"{key}={v}".replace("\n", r"\n") for key, values in settings.items() for v in values]
    Path(home, ".npmrc").write_text("\n".join(lines), "utf-8")
    return mirrors


def _parse_npmrc(text: str, runner: JobRunner) -> dict[str, list[str]]:
    """The values of each key, with `${NAME}` and `${NAME?}` replaced as npm replaces them."""

    def substitute(match: re.Match[str]) -> str:
        return runner.environ.get(match[1], "" if match[2] else match[0])

    settings: dict[str, list[str]] = {}
    for line in text.splitlines():
        key, _, value = re.sub(r"(?<!\\)\$\{([^${}?]+)(\?)?\}", substitute, line).partition("=")
        settings.setdefault(key.strip().strip("\"'"), []).append(value.strip())
    return settings


def _npm_key(variable: str) -> str:
    """The setting that an npm_config_ variable stands for."""
    key = variable[len("npm_config_") :]
    return key if key.startswith("//") else re.sub("(?!^)_", "-", key).lower()


def uv_mirrors(runner: JobRunner, home: str, wheels: str) -> Mirrors:
    """Write the user's mirror settings and logins to `home`, the home of a fetch.

    `wheels` is one more folder in which uv is to look for packages.
    """
    mirrors, environ, user_home = Mirrors(runner), runner.environ, runner.toolchains.home
    mirrors.env |= _variables_matching(_UV_VARIABLE, environ)
    mirrors.secrets += [value for key, value in mirrors.env.items() if _CONFIDENTIAL.search(key)]
    settings = _uv_settings(mirrors)
    named = [v for key, v in mirrors.env.items() if re.search("INDEX(_URL)?$", key)]
    for location in (re.sub(r"^[\w.-]+=", "", word) for value in named for word in value.split()):
        mirrors.expose(location)
    links = [mirrors.expose(link) for link in environ.get("UV_FIND_LINKS", "").split(",") if link]
    if not (named or settings.keys() & _UV_INDEXES):
        settings = _pip_settings(mirrors) | settings
    settings["find-links"] = [wheels, *(links or settings.get("find-links", []))]
    if "SSL_CLIENT_CERT" in mirrors.env:
        mirrors.expose(mirrors.env["SSL_CLIENT_CERT"])
    data = environ.get("XDG_DATA_HOME") or f"{user_home}/.local/share"
    logins = environ.get("UV_CREDENTIALS_DIR") or f"{data}/uv/credentials"
    for name, text in {
        "uv.toml": tomlkit.dumps(settings),
        ".netrc": mirrors.read(environ.get("NETRC") or f"{user_home}/.netrc"),
        "credentials.toml": mirrors.read(f"{logins}/credentials.toml"),
    }.items():
        if text:
            Path(home, name).write_text(text, "utf-8")
    mirrors.env |= {"UV_CONFIG_FILE": f"{home}/uv.toml", "UV_CREDENTIALS_DIR": home}
    return mirrors


def _config_folders(runner: JobRunner) -> tuple[list[str], str]:
    """The system's config folders, and the user's."""
    system = (runner.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    return system, runner.environ.get("XDG_CONFIG_HOME") or f"{runner.toolchains.home}/.config"


def _uv_settings(mirrors: Mirrors) -> dict[str, Any]:
    """The mirror settings of the user's and the system's uv.toml."""
    environ, (system, user) = mirrors.runner.environ, _config_folders(mirrors.runner)
    system_files = filter(os.path.isfile, (f"{folder}/uv/uv.toml" for folder in (*system, "/etc")))
    files = [f"{user}/uv/uv.toml", *islice(system_files, 1)]
    if named := environ.get("UV_CONFIG_FILE"):
        files = [os.path.abspath(named)]
    elif environ.get("UV_NO_CONFIG", "").lower() in _TRUE:
        files = []
    settings: dict[str, Any] = {}
    for file in files:
        try:
            table, folder = tomllib.loads(mirrors.read(file)), os.path.dirname(file)
            table = {k: v for k, v in (table.get("pip", {}) | table).items() if k in _UV_KEYS}
            for index in table.get("index", ()):
                index["url"] = mirrors.expose(index["url"], folder)
            for key in table.keys() & {"extra-index-url", "find-links"}:
                table[key] = [mirrors.expose(entry, folder) for entry in table[key]]
            if "index-url" in table:
                table["index-url"] = mirrors.expose(table["index-url"], folder)
            # The first file wins, and lists are joined.
            for key, value in table.items():
                earlier = settings.get(key, [] if isinstance(value, list) else value)
                settings[key] = earlier + value if isinstance(value, list) else earlier
        except (tomllib.TOMLDecodeError, TypeError, KeyError, AttributeError):
            raise PreparationError(f"{file} is not valid. `uv tool list` says why") from None
    return settings


def _pip_settings(mirrors: Mirrors) -> dict[str, Any]:
    """pip's mirror settings, under uv's names for them."""
    environ, (system, user) = mirrors.runner.environ, _config_folders(mirrors.runner)
    files = [*(f"{folder}/pip/pip.conf" for folder in system), "/etc/pip.conf"]
    if named := environ.get("PIP_CONFIG_FILE"):
        files = [] if named == os.devnull else [*files, named]
    else:
        files += [f"{mirrors.runner.toolchains.home}/.pip/pip.conf", f"{user}/pip/pip.conf"]
    parser = configparser.RawConfigParser(strict=False)
    for file in files:
        try:
            parser.read_string(mirrors.read(os.path.abspath(file)))
        except configparser.Error:  # Its message quotes the line, which may hold a login.
            raise PreparationError(f"{file} is not valid. `pip config list` says why") from None
    pairs = [pair for s in ("global", "install") if s in parser for pair in parser.items(s)]
    pairs += [(key.removeprefix("PIP_"), environ[key]) for key in environ if key.startswith("PIP_")]
    pip = {key.lower().replace("_", "-"): value.strip() for key, value in pairs if value.strip()}
    settings: dict[str, Any] = {"allow-insecure-host": pip.get("trusted-host", "").split()}
    list_key = "extra-index-url"
    if pip.get("no-index", "").lower() in _TRUE:
        settings["no-index"], list_key = True, "find-links"
    elif "index-url" in pip:
        settings["index-url"] = mirrors.expose(pip["index-url"])
    settings[list_key] = list(map(mirrors.expose, pip.get(list_key, "").split()))
    for key, variable in (("cert", "SSL_CERT_FILE"), ("client-cert", "SSL_CLIENT_CERT")):
        if key in pip and not environ.get(variable):
            mirrors.env[variable] = mirrors.expose(pip[key])
    if "proxy" in pip:
        mirrors.env |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), pip["proxy"])
    return settings
