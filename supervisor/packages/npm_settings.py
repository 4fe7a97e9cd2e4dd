"""Read the user's mirror settings for npm, from `npmrc` files and variables."""

import os
import re
from pathlib import Path

from supervisor.packages.job_runner import JobRunner, PreparationError
from supervisor.packages.mirrors import CONFIDENTIAL, Mirrors, variables_matching

_NPM_VARIABLE = re.compile(r"npm_config_.*", re.I | re.S)
_NPM_KEY = re.compile(
    r"(@[^:]+:)?registry|//.+|(https?-|no)?proxy|ca(\[\]|file)?|cert|key|strict-ssl|local-address"
    r"|replace-registry-host|_auth\w*|_password|username|fetch-[\w-]+|before|min-release-age.*"
)


def npm_mirrors(runner: JobRunner, home: str) -> Mirrors:
    """Write the user's mirror settings to an .npmrc in `home`, the home of a fetch."""
    mirrors, environ = Mirrors(runner), runner.environ
    answer = runner.query("npm", "config", "get", "globalconfig", "userconfig", "--logs-max=0")
    if answer is None:
        raise PreparationError("npm can't read its own settings. See `npm config list`")
    files = re.findall(r"^(?:global|user)config=(.*)$", answer, re.M)
    layers = [_parse_npmrc(mirrors.read(file), runner) for file in files]
    variables = variables_matching(_NPM_VARIABLE, environ)
    layers.append({_npm_key(name): [value] for name, value in variables.items()})
    settings = {key: v for layer in layers for key, v in layer.items() if _NPM_KEY.fullmatch(key)}
    for key, values in settings.items():
        if key.endswith(("cafile", "certfile", "keyfile")):
            values[:] = [mirrors.expose(values[-1].strip("\"'"), os.getcwd())]
        if CONFIDENTIAL.search(key.rpartition(":")[2].replace("always-auth", "")):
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
