"""The user's mirrors as uv has them, or else as pip does."""

import configparser
import os
import re
import tomllib
from pathlib import Path
from typing import Any

import tomlkit

from supervisor.packages.job_runner import JobRunner, PreparationError
from supervisor.packages.mirrors import CONFIDENTIAL, Mirrors, mirrors_with_proxies

_UV_VARIABLE = re.compile(
    r"UV_(DEFAULT_INDEX|(EXTRA_)?INDEX\w*|NATIVE_TLS|SYSTEM_CERTS|INSECURE_HOST|HTTP_\w+"
    r"|EXCLUDE_NEWER)|SSL_CLIENT_CERT"
)
_UV_INDEXES = ("index", "index-url", "extra-index-url", "no-index")
_UV_KEYS = {*_UV_INDEXES, "find-links", "index-strategy", "exclude-newer", "allow-insecure-host"}
_UV_KEYS |= {"native-tls", "system-certs", "http-proxy", "https-proxy", "no-proxy"}
_YES = ("1", "true", "yes", "on")


def uv_mirrors(shop: JobRunner, home: str, wheels: str) -> Mirrors:
    """`wheels` is one more folder to look in."""
    mirrors, environ, users = mirrors_with_proxies(shop), shop.environ, shop.toolchains.home
    mirrors.env |= {key: v for key, v in environ.items() if _UV_VARIABLE.fullmatch(key) and v}
    mirrors.secrets += [value for key, value in mirrors.env.items() if CONFIDENTIAL.search(key)]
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


def _config_folders(shop: JobRunner) -> tuple[list[str], str]:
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
