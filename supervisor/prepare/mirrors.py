"""The user's mirrors, logins, proxies and CAs, set up anew in the home of a fetch.

Only such settings are carried over. The others could turn scripts on, or install elsewhere.
"""

import configparser
import os
import re
import tomllib
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import tomlkit
from attrs import define, field

from supervisor.prepare.workshop import PreparationError, Workshop

_PROXY = re.compile(r"(https?|all|no)_proxy", re.I)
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
_YES = ("1", "true", "yes", "on")
_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")
_CONFIDENTIAL = re.compile(r"auth|password|token", re.I)


@define
class Mirrors:
    """What a fetch is given, besides the files in its home."""

    shop: Workshop
    env: dict[str, str] = field(repr=False)
    # Certificates, and indexes that are folders.
    readable: list[str] = field(factory=list)
    secrets: list[str] = field(factory=list, repr=False)

    def mask(self, text: str) -> str:
        for secret in filter(None, self.secrets):
            text = text.replace(secret, "***")
        return _LOGIN.sub("***", text)

    def read(self, path: str) -> str:
        """One of the user's config files. Empty if there is none."""
        if not os.path.isfile(path):
            return ""
        try:
            return Path(self._users_own(path)).read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise PreparationError(f"{path} is not UTF-8. Save it as that") from None

    def show(self, place: str, folder: str = "/") -> str:
        """A URL as it is, or a path, which the fetch may then read."""
        if "://" in place and not place.startswith("file://"):
            return place
        path = unquote(urlsplit(place).path) if "://" in place else self._expand(place)
        path = os.path.normpath(os.path.join(folder, path))
        # The pages of an index on disk link to files that lie beside it.
        beside = ("files", "packages") if os.path.basename(path) == "simple" else ()
        shown = [path, *(os.path.join(os.path.dirname(path), name) for name in beside)]
        self.readable += map(self._users_own, shown)
        return path

    def _expand(self, path: str) -> str:
        return self.shop.toolchains.home + path[1:] if path.startswith("~/") else path

    def _users_own(self, path: str) -> str:
        if self.shop.toolchains.is_reached_through_controlled(path):
            raise PreparationError(
                f"{path} sets up your mirrors, and a plugin may write it. Move it"
            )
        return path


def _begin(shop: Workshop) -> Mirrors:
    return Mirrors(shop, {key: v for key, v in shop.environ.items() if _PROXY.fullmatch(key) and v})


def for_npm(shop: Workshop, home: str) -> Mirrors:
    mirrors, environ = _begin(shop), shop.environ
    answer = shop.ask("npm", "config", "get", "globalconfig", "userconfig", "--logs-max=0")
    if answer is None:
        raise PreparationError("npm can't read its own settings. See `npm config list`")
    files = re.findall(r"^(?:global|user)config=(.*)$", answer, re.M)
    layers = [_npmrc(mirrors.read(file), shop) for file in files]
    variables = {key[11:]: v for key, v in environ.items() if key.lower().startswith("npm_config_")}
    layers.append({_npm_key(key): [value] for key, value in variables.items() if value})
    settings = {key: v for layer in layers for key, v in layer.items() if _NPM_KEY.fullmatch(key)}
    for key, values in settings.items():
        if key.endswith(("cafile", "certfile", "keyfile")):
            values[:] = [mirrors.show(values[-1].strip("\"'"), os.getcwd())]
        if _CONFIDENTIAL.search(key.rpartition(":")[2].replace("always-auth", "")):
            mirrors.secrets += [value.strip("\"'") for value in values]
    lines = [f"{key}={v}".replace("\n", r"\n") for key, values in settings.items() for v in values]
    Path(home, ".npmrc").write_text("\n".join(lines), "utf-8")
    return mirrors


def _npmrc(text: str, shop: Workshop) -> dict[str, list[str]]:
    def fill(found: re.Match[str]) -> str:
        return shop.environ.get(found[1], "" if found[2] else found[0])

    settings: dict[str, list[str]] = {}
    for line in text.splitlines():
        key, _, value = re.sub(r"(?<!\\)\$\{([^${}?]+)(\?)?\}", fill, line).partition("=")
        settings.setdefault(key.strip().strip("\"'"), []).append(value.strip())
    return settings


def _npm_key(variable: str) -> str:
    return variable if variable.startswith("//") else re.sub("(?!^)_", "-", variable).lower()


def for_uv(shop: Workshop, home: str, wheels: str) -> Mirrors:
    """`wheels` is one more folder to look in."""
    mirrors, environ, users = _begin(shop), shop.environ, shop.toolchains.home
    mirrors.env |= {key: v for key, v in environ.items() if _UV_VARIABLE.fullmatch(key) and v}
    mirrors.secrets += [value for key, value in mirrors.env.items() if _CONFIDENTIAL.search(key)]
    settings = _uv_settings(mirrors)
    named = [v for key, v in mirrors.env.items() if re.search("INDEX(_URL)?$", key)]
    for place in (re.sub(r"^[\w.-]+=", "", word) for value in named for word in value.split()):
        mirrors.show(place)
    links = [mirrors.show(each) for each in environ.get("UV_FIND_LINKS", "").split(",") if each]
    if not (named or settings.keys() & _UV_INDEXES):
        settings = _pip_settings(mirrors) | settings
    settings["find-links"] = [wheels, *(links or settings.get("find-links", []))]
    if "SSL_CLIENT_CERT" in mirrors.env:
        mirrors.show(mirrors.env["SSL_CLIENT_CERT"])
    data = environ.get("XDG_DATA_HOME") or f"{users}/.local/share"
    logins = environ.get("UV_CREDENTIALS_DIR") or f"{data}/uv/credentials"
    for name, text in {
        "uv.toml": tomlkit.dumps(settings),
        ".netrc": mirrors.read(environ.get("NETRC") or f"{users}/.netrc"),
        "credentials.toml": mirrors.read(f"{logins}/credentials.toml"),
    }.items():
        if text:
            Path(home, name).write_text(text, "utf-8")
    mirrors.env |= {"UV_CONFIG_FILE": f"{home}/uv.toml", "UV_CREDENTIALS_DIR": home}
    return mirrors


def _config_folders(shop: Workshop) -> tuple[list[str], str]:
    """The system's, and the user's."""
    system = (shop.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    return system, shop.environ.get("XDG_CONFIG_HOME") or f"{shop.toolchains.home}/.config"


def _uv_settings(mirrors: Mirrors) -> dict[str, Any]:
    environ, (system, user) = mirrors.shop.environ, _config_folders(mirrors.shop)
    files = [f"{folder}/uv/uv.toml" for folder in (*system, "/etc")]
    files = [f"{user}/uv/uv.toml", *[each for each in files if os.path.isfile(each)][:1]]
    if named := environ.get("UV_CONFIG_FILE"):
        files = [os.path.abspath(named)]
    elif environ.get("UV_NO_CONFIG", "").lower() in _YES:
        files = []
    settings: dict[str, Any] = {}
    for file in files:
        try:
            table, folder = tomllib.loads(mirrors.read(file)), os.path.dirname(file)
            table = {k: v for k, v in (table.get("pip", {}) | table).items() if k in _UV_KEYS}
            for index in table.get("index", ()):
                index["url"] = mirrors.show(index["url"], folder)
            for key in table.keys() & {"extra-index-url", "find-links"}:
                table[key] = [mirrors.show(each, folder) for each in table[key]]
            if "index-url" in table:
                table["index-url"] = mirrors.show(table["index-url"], folder)
            # The first file wins, and lists are joined.
            for key, value in table.items():
                earlier = settings.get(key, [] if isinstance(value, list) else value)
                settings[key] = earlier + value if isinstance(value, list) else earlier
        except (tomllib.TOMLDecodeError, TypeError, KeyError, AttributeError):
            raise PreparationError(f"{file} is not valid. `uv tool list` says why") from None
    return settings


def _pip_settings(mirrors: Mirrors) -> dict[str, Any]:
    """Those of pip, in uv's words."""
    environ, (system, user) = mirrors.shop.environ, _config_folders(mirrors.shop)
    files = [*(f"{folder}/pip/pip.conf" for folder in system), "/etc/pip.conf"]
    named = environ.get("PIP_CONFIG_FILE")
    files += [named] if named else [f"{mirrors.shop.toolchains.home}/.pip/pip.conf"]
    files += [] if named else [f"{user}/pip/pip.conf"]
    parser = configparser.RawConfigParser(strict=False)
    for file in [] if named == os.devnull else files:
        try:
            parser.read_string(mirrors.read(os.path.abspath(file)))
        except configparser.Error:  # Its own words quote the line, which may hold a login.
            raise PreparationError(f"{file} is not valid. `pip config list` says why") from None
    pairs = [pair for s in ("global", "install") if s in parser for pair in parser.items(s)]
    pairs += [(key[4:], value) for key, value in environ.items() if key.startswith("PIP_")]
    pip = {key.lower().replace("_", "-"): value.strip() for key, value in pairs if value.strip()}
    settings: dict[str, Any] = {"allow-insecure-host": pip.get("trusted-host", "").split()}
    lists = "extra-index-url"
    if pip.get("no-index", "").lower() in _YES:
        settings["no-index"], lists = True, "find-links"
    elif "index-url" in pip:
        settings["index-url"] = mirrors.show(pip["index-url"])
    settings[lists] = list(map(mirrors.show, pip.get(lists, "").split()))
    for key, variable in (("cert", "SSL_CERT_FILE"), ("client-cert", "SSL_CLIENT_CERT")):
        if key in pip and not environ.get(variable):
            mirrors.env[variable] = mirrors.show(pip[key])
    if "proxy" in pip:
        mirrors.env |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), pip["proxy"])
    return settings
