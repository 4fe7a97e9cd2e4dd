"""The user's mirrors as npm has them, in `npmrc` files and variables."""

import os
import re
from pathlib import Path

from supervisor.packages.job_runner import JobRunner, PreparationError
from supervisor.packages.mirrors import CONFIDENTIAL, Mirrors, mirrors_with_proxies

_NPM_KEY = re.compile(
    r"(@[^:]+:)?registry|//.+|(https?-|no)?proxy|ca(\[\]|file)?|cert|key|strict-ssl|local-address"
    r"|replace-registry-host|_auth\w*|_password|username|fetch-[\w-]+|before|min-release-age.*"
)


def npm_mirrors(shop: JobRunner, home: str) -> Mirrors:
    mirrors, environ = mirrors_with_proxies(shop), shop.environ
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
        if CONFIDENTIAL.search(key.rpartition(":")[2].replace("always-auth", "")):
            mirrors.secrets += [value.strip("\"'") for value in values]
    lines = [f"{key}={v}".replace("\n", r"\n") for key, values in settings.items() for v in values]
    Path(home, ".npmrc").write_text("\n".join(lines), "utf-8")
    return mirrors


def _npmrc(text: str, shop: JobRunner) -> dict[str, list[str]]:
    def fill(found: re.Match[str]) -> str:
        return shop.environ.get(found[1], "" if found[2] else found[0])

    settings: dict[str, list[str]] = {}
    for line in text.splitlines():
        key, _, value = re.sub(r"(?<!\\)\$\{([^${}?]+)(\?)?\}", fill, line).partition("=")
        settings.setdefault(key.strip().strip("\"'"), []).append(value.strip())
    return settings


def _npm_key(variable: str) -> str:
    return variable if variable.startswith("//") else re.sub("(?!^)_", "-", variable).lower()
