"""Prepare what `npx` would run."""

import json
import os
import re
from pathlib import Path
from typing import Any

from supervisor.launch import Job
from supervisor.packages.cache import InstallationRecord
from supervisor.packages.commands import PackageRequest, is_from_registry, npm_dependency
from supervisor.packages.consent import ScriptConsent
from supervisor.packages.job_runner import JobRunner, PreparationError
from supervisor.packages.npm_settings import npm_mirrors
from supervisor.packages.resolver import read_manifest

LOCK_BYTES = 64 * 1024 * 1024
UNKNOWN = "any script, since its package.json can't be read"

_HOOKS = ("preinstall", "install", "postinstall")
_KINDS = ("dependencies", "optionalDependencies", "peerDependencies")
_FETCHING = {
    "ignore_scripts": "true",
    # An older npm runs `prepare` of a folder or a repository in spite of that.
    "script_shell": "/bin/false",
    "git": "/bin/false",
    **{f"allow_{kind}": "none" for kind in ("git", "remote", "file", "directory")},
}
_NOISE = re.compile(r"^npm (warn|notice) .*|A complete log.*|^npm (error|ERR!)", re.M | re.I)


def install(
    request: PackageRequest, tree: str, shop: JobRunner, consent: ScriptConsent
) -> InstallationRecord:
    wanted = dict(map(npm_dependency, request.packages))
    Path(tree, "package.json").write_text(json.dumps({"private": True, "dependencies": wanted}))
    with shop.scratch() as home:
        settings = npm_mirrors(shop, home)
        env = settings.env | _variables(home, tree, _FETCHING)
        job = Job(("npm", "install"), env, (home, tree), tuple(settings.readable))
        if not (result := shop.run(job, online=True)).ok:
            raise PreparationError(f"npm failed: {_gist(settings.mask(result.output))}")
    installed = _take_lock(tree)
    _check_origins(installed)
    manifests = {path: read_manifest(f"{tree}/{path}/package.json") for path in installed}
    asked = [manifests.get(f"node_modules/{name}", {}) for name in wanted]
    program = request.program or _choose_program(asked[0], request.packages[0])
    # As in `npx -p PACKAGE node -e ...`. Before any script, which could put a symlink in our way.
    if program == "node" and not os.path.lexists(link := f"{tree}/node_modules/.bin/node"):
        os.makedirs(os.path.dirname(link), exist_ok=True)
        os.symlink(shop.toolchains.require("node"), link)
    # No dict: a package may call itself by another's name.
    scripts = [
        (_label(manifest) if manifest else path[:200], text)
        for path, manifest in manifests.items()
        if (text := _hooks(manifest, f"{tree}/{path}") if manifest else UNKNOWN)
    ]
    if ran := bool(scripts) and consent.allows([f"{name}: {text}" for name, text in scripts]):
        _run_scripts(tree, shop, consent.online)
    return InstallationRecord(
        program=f"node_modules/.bin/{program}",
        runtime="node",
        packages=tuple(map(_label, asked)),
        scripts=tuple(dict(scripts)),
        scripts_ran=ran,
    )


def _variables(home: str, tree: str, more: dict[str, str]) -> dict[str, str]:
    off = dict.fromkeys(("audit", "fund", "update_notifier", "progress", "package_lock"), "false")
    settings = {**off, "globalconfig": f"{home}/none", "prefix": tree, "loglevel": "error", **more}
    return {f"npm_config_{key}": value for key, value in settings.items()}


def _take_lock(tree: str) -> dict[str, Any]:
    """What was installed, by folder. The file goes, since its URLs may hold logins."""
    lock = Path(tree, "node_modules/.package-lock.json")
    installed: dict[str, Any] = read_manifest(str(lock), LOCK_BYTES).get("packages", {})
    if not installed:
        raise PreparationError("npm did not list what it installed. It must be version 7 or newer")
    lock.unlink()
    return installed


def _check_origins(installed: dict[str, Any]) -> None:
    """Refuse afterwards what an npm without the `allow-*` settings has let through."""
    fetched = {
        p.rpartition("node_modules/")[2] for p, e in installed.items() if not e.get("inBundle")
    }
    for path, entry in installed.items():
        tables = [entry[kind] for kind in _KINDS if isinstance(entry.get(kind), dict)]
        needs = [(name, str(spec)) for table in tables for name, spec in table.items()]
        strays = [name for name, spec in needs if name in fetched and not is_from_registry(spec)]
        # A package's shrinkwrap can name a file or a repository for what looks like a version.
        is_download = str(entry.get("resolved", "http:")).startswith(("http:", "https:"))
        if strays or not is_download or entry.get("link") or not path.startswith("node_modules/"):
            name = strays[0] if strays else path
            raise PreparationError(f"its dependency {name[:80]} does not come from a registry")


def _choose_program(manifest: dict[str, Any], spec: str) -> str:
    """As npx does: the only program, or the one that is named like the package."""
    name, programs = str(manifest.get("name", "")).rpartition("/")[2], manifest.get("bin")
    if isinstance(programs, list):
        programs = {str(each): each for each in programs}
    if not isinstance(programs, dict):
        return name
    names = {os.path.basename(str(key)): str(file) for key, file in programs.items()}
    if len(set(names.values())) == 1:
        return next(iter(names))
    if name not in names:
        raise PreparationError(f"{spec} has no one program. Name one: npx -p {spec} PROGRAM")
    return name


def _hooks(manifest: dict[str, Any], folder: str) -> str:
    scripts = manifest.get("scripts")
    found = [str(scripts[k]) for k in _HOOKS if isinstance(scripts, dict) and scripts.get(k)]
    return " && ".join(found or ["node-gyp rebuild"] * os.path.exists(f"{folder}/binding.gyp"))


def _label(manifest: dict[str, Any]) -> str:
    return f"{manifest.get('name')}@{manifest.get('version')}"[:200]


def _run_scripts(tree: str, shop: JobRunner, online: bool) -> None:
    shop.tell(f"running install scripts, {'with' if online else 'without'} the network")
    shop.mend_modes(tree)
    # A newer npm wants its own consent.
    more = {"dangerously_allow_all_scripts": "true", "offline": str(not online).lower()}
    node = os.path.realpath(shop.toolchains.require("node"))
    if os.path.isdir(f"{(prefix := os.path.dirname(os.path.dirname(node)))}/include/node"):
        more["nodedir"] = prefix  # Or node-gyp would download these headers.
    with shop.scratch() as home:
        runtimes = tuple(filter(shop.toolchains.find, ["python3"]))
        job = Job(("npm", "rebuild"), _variables(home, tree, more), (home, tree), (), runtimes)
        if not (result := shop.run(job, online=online)).ok:
            hint = "" if online else " (it had no network; --script-network gives it)"
            raise PreparationError(f"an install script failed{hint}: {_gist(result.output)}")


def _gist(output: str) -> str:
    return " ".join(_NOISE.sub("", output).split())[:600]
