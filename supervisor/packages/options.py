"""Read the options of npx and uvx, from a command's words and from its variables.

Each option is known by one name, which is its long form without the dashes. An option that is not
listed here makes a command unpreparable, since it might change which package runs.
"""

import os
import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from msgspec import Struct

from supervisor.packages.specs import MAX_WORD, UnpreparableError

MAX_OPTIONS = 128

Options: TypeAlias = dict[str, list[str]]

# The options of uv that name where packages come from, and those that name files of requirements.
UV_SOURCES = ("index", "default-index", "find-links")
UV_FILES = ("with-requirements", "constraints", "overrides", "build-constraints")
# Those that are passed on to its resolver as they are.
UV_RESOLVER = (
    *("index-strategy", "resolution", "prerelease", "prerelease-package", "fork-strategy"),
    *("exclude-newer", "exclude-newer-package", "torch-backend"),
)
UV_RESOLVER_FLAGS = ("no-index", "no-build")
UV_PYTHON_FLAGS = ("managed-python", "no-managed-python")

NPM_REGISTRY = re.compile(r"(@[\w.~-]+:)?registry", re.A)
NPM_LOGIN = re.compile(r"(//[\w.~%@:/-]+:)?(_auth|_authToken|_password|username)", re.A | re.I)
UV_LOGIN = re.compile(r"UV_INDEX_\w+_(USERNAME|PASSWORD)", re.A)

TRUE = ("1", "true", "yes", "on")


class OptionSyntax(Struct, frozen=True):
    """The options of one program.

    aliases  Other spellings, each with the option's name.
    valued   Matches the names of the options that take a value.
    flags    The names of those that take none.
    ignored  The names, of either kind, that change nothing once the packages are there.
    """

    aliases: dict[str, str]
    valued: re.Pattern[str]
    flags: frozenset[str]
    ignored: frozenset[str]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_NPM_IGNORED = _names(
    "yes quiet silent no no-install offline prefer-offline prefer-online no-audit no-fund"
    " ignore-scripts no-update-notifier verbose"
)
NPX = OptionSyntax(
    aliases={"-y": "yes", "-q": "quiet", "-s": "silent", "-p": "package", "--reg": "registry"},
    valued=re.compile(f"package|before|prefix|loglevel|cache|{NPM_REGISTRY.pattern}", re.A),
    flags=_NPM_IGNORED | {"bun", "legacy-peer-deps"},
    ignored=_NPM_IGNORED | {"loglevel", "cache"},
)

_UV_IGNORED_FLAGS = _names(
    "quiet verbose isolated no-progress offline native-tls system-certs no-config no-env-file"
    " no-sources compile-bytecode no-python-downloads"
)
_UV_IGNORED_VALUED = _names("cache-dir color link-mode")
# These ask for the newest version at each start.
UV_REFRESHING = _names("refresh no-cache upgrade reinstall")
_UV_REFRESHING_VALUED = _names("refresh-package reinstall-package")
_UV_VALUED = (
    *("with", "python", "allow-insecure-host", *UV_SOURCES, *UV_FILES, *UV_RESOLVER),
    *(*_UV_IGNORED_VALUED, *_UV_REFRESHING_VALUED),
)
UVX = OptionSyntax(
    aliases={
        "-w": "with",
        "-p": "python",
        "-c": "constraints",
        "-b": "build-constraints",
        "-i": "default-index",
        "--index-url": "default-index",
        "--extra-index-url": "index",
        "-f": "find-links",
        "-q": "quiet",
        "-qq": "quiet",
        "-v": "verbose",
        "-n": "no-cache",
        "-U": "upgrade",
        "--constraint": "constraints",
        "--override": "overrides",
        "--trusted-host": "allow-insecure-host",
    },
    valued=re.compile("|".join(("from", *_UV_VALUED))),
    flags=_UV_IGNORED_FLAGS | UV_REFRESHING | {*UV_RESOLVER_FLAGS, *UV_PYTHON_FLAGS},
    ignored=_UV_IGNORED_FLAGS | _UV_IGNORED_VALUED | _UV_REFRESHING_VALUED,
)
UV_RUN = OptionSyntax(
    aliases=UVX.aliases | {"-m": "module", "-s": "script"},
    valued=re.compile("|".join(("directory", "project", "extra", "group", *_UV_VALUED))),
    flags=UVX.flags | _names("module script no-project no-sync no-dev all-extras frozen locked"),
    ignored=UVX.ignored | {"frozen", "locked"},
)

# Later ones win. uv does not read pip's, but whoever sets them means a private index.
_UV_VARIABLES = {
    "PIP_INDEX_URL": "default-index",
    "UV_INDEX_URL": "default-index",
    "UV_DEFAULT_INDEX": "default-index",
    "UV_PYTHON": "python",
    "UV_INDEX_STRATEGY": "index-strategy",
    "UV_RESOLUTION": "resolution",
    "UV_PRERELEASE": "prerelease",
    "UV_FORK_STRATEGY": "fork-strategy",
    "UV_EXCLUDE_NEWER": "exclude-newer",
    "UV_TORCH_BACKEND": "torch-backend",
}
_UV_LIST_VARIABLES = {
    "UV_INDEX": "index",
    "UV_EXTRA_INDEX_URL": "index",
    "PIP_EXTRA_INDEX_URL": "index",
    "UV_FIND_LINKS": "find-links",
    "PIP_FIND_LINKS": "find-links",
    "UV_INSECURE_HOST": "allow-insecure-host",
    "UV_CONSTRAINT": "constraints",
    "UV_OVERRIDE": "overrides",
    "UV_BUILD_CONSTRAINT": "build-constraints",
}
_UV_FLAG_VARIABLES = {
    "UV_NO_INDEX": "no-index",
    "PIP_NO_INDEX": "no-index",
    "UV_NO_BUILD": "no-build",
    "UV_MANAGED_PYTHON": "managed-python",
    "UV_NO_MANAGED_PYTHON": "no-managed-python",
}


def read_options(words: Sequence[str], index: int, syntax: OptionSyntax) -> tuple[Options, int]:
    """Return the values of the options from `index` on, and the index of the word after them.

    A flag has the value "true".
    """
    options: Options = {}
    while index < len(words) and words[index].startswith("-"):
        option, has_value, value = words[index].partition("=")
        index += 1
        if option == "--":
            break
        name = syntax.aliases.get(option, option.removeprefix("--"))
        if name in syntax.flags:
            value = value if has_value else "true"
        elif not syntax.valued.fullmatch(name):
            raise UnpreparableError(f"the option {option[:40]} is not one that plugsup follows")
        elif not has_value:
            value = "".join(words[index : index + 1])
            index += 1
        if name not in syntax.ignored and (name not in syntax.flags or value in TRUE):
            options.setdefault(name, []).append(value)
    if index >= len(words):
        raise UnpreparableError("it names nothing to run")
    if index > MAX_OPTIONS or any(len(word) > MAX_WORD for word in words[:index]):
        raise UnpreparableError("its options are too many or too long")
    return options, index


def npm_key(variable: str) -> str:
    """The setting that an npm_config_ variable stands for."""
    key = variable[len("npm_config_") :]
    if key.startswith("@"):
        return key.lower()
    return key if key.startswith("//") else re.sub("(?!^)_", "-", key).lower()


def npm_variable_options(env: Mapping[str, str]) -> Options:
    """The settings among a server's variables that decide which npm package it runs."""
    settings = {}
    for name, value in env.items():
        if value and name.lower().startswith("npm_config_"):
            settings[npm_key(name)] = [value]
            if npm_key(name) in ("userconfig", "globalconfig") and value != os.devnull:
                raise _names_a_config(name, "NPM_CONFIG_REGISTRY")
        elif value and name == "BUN_CONFIG_REGISTRY":
            settings["registry"] = [value]
        elif value and name in ("BUN_CONFIG_TOKEN", "NPM_CONFIG_TOKEN"):
            settings["_authToken"] = [value]
    return followed_npm_settings(settings)


def followed_npm_settings(settings: Options) -> Options:
    """Of npm's settings, those that a plugin may choose: registries, their logins, and a date."""
    return {
        key: values
        for key, values in settings.items()
        if key == "before" or NPM_REGISTRY.fullmatch(key) or NPM_LOGIN.fullmatch(key)
    }


def uv_variable_options(env: Mapping[str, str]) -> Options:
    """The options that a server's variables give uv. A login goes by its variable's name."""
    for name in ("UV_CONFIG_FILE", "PIP_CONFIG_FILE"):
        if env.get(name) not in (None, "", os.devnull):
            raise _names_a_config(name, "UV_DEFAULT_INDEX")
    options = {option: [env[name]] for name, option in _UV_VARIABLES.items() if env.get(name)}
    for name, option in _UV_LIST_VARIABLES.items():
        for value in re.findall(r"[^\s,]+", env.get(name, ""))[:MAX_OPTIONS]:
            options.setdefault(option, []).append(value)
    for name, option in _UV_FLAG_VARIABLES.items():
        if env.get(name, "").lower() in TRUE:
            options[option] = ["true"]
    return options | {name: [value] for name, value in env.items() if UV_LOGIN.fullmatch(name)}


def join_uv_options(first: Options, later: Options) -> Options:
    """Let the `later` options win. Indexes add up, so that none that is named is passed over."""
    lists = first.keys() & later.keys() & {"index", "find-links"}
    return first | later | {name: later[name] + first[name] for name in lists}


def parse_npmrc(text: str) -> Options:
    """The values of each key in an npmrc. References to variables are left as they are."""
    settings: Options = {}
    for line in text.splitlines():
        key, _, value = line.partition("=")
        settings.setdefault(key.strip().strip("\"'"), []).append(value.strip())
    return settings


def _names_a_config(variable: str, instead: str) -> UnpreparableError:
    return UnpreparableError(
        f"{variable[:40]} names a config file, which may name a registry. Set {instead} instead"
    )
