"""Install the packages of an `npx` command."""

import json
import os
import re
from pathlib import Path
from typing import Any

from supervisor.launch import Job
from supervisor.packages.cache import Installation, make_programs_executable
from supervisor.packages.commands import PackageRequest
from supervisor.packages.consent import ScriptConsent
from supervisor.packages.job_runner import JobRunner, PreparationError, output_of
from supervisor.packages.mirrors import npm_mirrors
from supervisor.packages.resolver import read_manifest
from supervisor.packages.specs import is_from_registry, npm_dependency
from supervisor.settings import MIB

LOCK_BYTES = 64 * MIB
UNKNOWN_SCRIPT = "any script, since its package.json can't be read"

_INSTALL_SCRIPTS = ("preinstall", "install", "postinstall")
_DEPENDENCY_KINDS = ("dependencies", "optionalDependencies", "peerDependencies")
_FETCH_SETTINGS = {
    "ignore_scripts": "true",
    # An older npm runs `prepare` of a folder or a repository in spite of that.
    "script_shell": "/bin/false",
    "git": "/bin/false",
    **{f"allow_{kind}": "none" for kind in ("git", "remote", "file", "directory")},
}
_NOISE = re.compile(r"^npm (warn|notice) .*|A complete log.*|^npm (error|ERR!)", re.M | re.I)


def install(
    request: PackageRequest, tree: str, runner: JobRunner, consent: ScriptConsent
) -> Installation:
    """Fetch the packages into `tree` with scripts off, and then run those if allowed."""
    wanted = dict(map(npm_dependency, request.packages))
    Path(tree, "package.json").write_text(json.dumps({"private": True, "dependencies": wanted}))
    with runner.scratch() as home:
        mirrors = npm_mirrors(runner, home)
        env = mirrors.env | _variables(home, tree, _FETCH_SETTINGS)
        job = Job(("npm", "install"), env=env, writable=(home, tree), readable=(*mirrors.readable,))
        if not (result := runner.run(job, online=True)).ok:
            raise PreparationError(f"npm failed: {_summarise(mirrors.mask(output_of(result)))}")
    installed = _take_lock_file(tree)
    _check_origins(installed)
    manifests = {path: read_manifest(f"{tree}/{path}/package.json") for path in installed}
    asked = [manifests.get(f"node_modules/{name}", {}) for name in wanted]
    program = request.program or _choose_program(asked[0], request.packages[0])
    # For `npx -p PACKAGE node -e ...`. Done before any script can put a symlink in our way.
    if program == "node" and not os.path.lexists(link := f"{tree}/node_modules/.bin/node"):
        os.makedirs(os.path.dirname(link), exist_ok=True)
        os.symlink(runner.toolchains.require("node"), link)
    scripts = []  # Not a dict: a package may call itself by another's name.
    for path, manifest in manifests.items():
        if not manifest:
            scripts.append((path[:200], UNKNOWN_SCRIPT))
        elif text := _install_scripts(manifest, f"{tree}/{path}"):
            scripts.append((_label(manifest), text))
    if ran := bool(scripts) and consent.allows([f"{name}: {text}" for name, text in scripts]):
        _run_scripts(tree, runner, consent)
    return Installation(
        program=f"node_modules/.bin/{program}",
        runtime="node",
        packages=tuple(map(_label, asked)),
        scripts=tuple(dict(scripts)),
        scripts_ran=ran,
    )


def _variables(home: str, tree: str, more: dict[str, str]) -> dict[str, str]:
    """npm's settings for one step, as variables."""
    off = dict.fromkeys(("audit", "fund", "update_notifier", "progress", "package_lock"), "false")
    settings = {**off, "globalconfig": f"{home}/none", "prefix": tree, "loglevel": "error", **more}
    return {f"npm_config_{key}": value for key, value in settings.items()}


def _take_lock_file(tree: str) -> dict[str, Any]:
    """Return what npm installed, by folder. Deletes the list, since its URLs may hold logins."""
    lock = Path(tree, "node_modules/.package-lock.json")
    installed: dict[str, Any] = read_manifest(str(lock), LOCK_BYTES).get("packages", {})
    if not installed:
        raise PreparationError("npm did not list what it installed. It must be version 7 or newer")
    lock.unlink()
    return installed


def _check_origins(installed: dict[str, Any]) -> None:
    """Refuse any package that is not from a registry, which an older npm lets through."""
    unbundled = [path for path, entry in installed.items() if not entry.get("inBundle")]
    fetched = {path.rpartition("node_modules/")[-1] for path in unbundled}
    for path, entry in installed.items():
        tables = [entry[kind] for kind in _DEPENDENCY_KINDS if isinstance(entry.get(kind), dict)]
        needs = [(name, str(spec)) for table in tables for name, spec in table.items()]
        foreign = [name for name, spec in needs if name in fetched and not is_from_registry(spec)]
        # A package's shrinkwrap can name a file or a repository for what looks like a version.
        is_download = str(entry.get("resolved", "http:")).startswith(("http:", "https:"))
        if foreign or not is_download or entry.get("link") or not path.startswith("node_modules/"):
            name = foreign[0] if foreign else path
            raise PreparationError(f"its dependency {name[:80]} does not come from a registry")


def _choose_program(manifest: dict[str, Any], spec: str) -> str:
    """Choose as npx does: the package's only program, or the one that is named like it."""
    name, programs = str(manifest.get("name", "")).rpartition("/")[2], manifest.get("bin")
    if isinstance(programs, list):
        programs = {str(file): file for file in programs}
    if not isinstance(programs, dict):
        return name
    names = {os.path.basename(str(key)): str(file) for key, file in programs.items()}
    if len(set(names.values())) == 1:
        return next(iter(names))
    if name not in names:
        remedy = f"Name one: npx -p {spec} PROGRAM"
        raise PreparationError(f"{spec} has several programs or none. {remedy}")
    return name


def _install_scripts(manifest: dict[str, Any], folder: str) -> str:
    """The commands that npm would run to install this package, as one line."""
    scripts = manifest.get("scripts")
    if isinstance(scripts, dict) and any(map(scripts.get, _INSTALL_SCRIPTS)):
        return " && ".join(str(scripts[name]) for name in _INSTALL_SCRIPTS if scripts.get(name))
    return "node-gyp rebuild" if os.path.exists(f"{folder}/binding.gyp") else ""


def _label(manifest: dict[str, Any]) -> str:
    return f"{manifest.get('name')}@{manifest.get('version')}"[:200]


def _run_scripts(tree: str, runner: JobRunner, consent: ScriptConsent) -> None:
    runner.on_progress(f"running install scripts, {consent.network_note}")
    make_programs_executable(tree)
    # A newer npm asks for consent too, which the user has just given.
    more = {"dangerously_allow_all_scripts": "true", "offline": str(not consent.online).lower()}
    node = os.path.realpath(runner.toolchains.require("node"))
    if os.path.isdir(f"{(prefix := os.path.dirname(os.path.dirname(node)))}/include/node"):
        more["nodedir"] = prefix  # Or node-gyp would download these headers.
    with runner.scratch() as home:
        runtimes = tuple(filter(runner.toolchains.find, ["python3"]))
        env = _variables(home, tree, more)
        job = Job(("npm", "rebuild"), env=env, writable=(home, tree), runtimes=runtimes)
        if not (result := runner.run(job, online=consent.online)).ok:
            output = _summarise(output_of(result))
            raise PreparationError(f"an install script failed{consent.failure_hint}: {output}")


def _summarise(output: str) -> str:
    return " ".join(_NOISE.sub("", output).split())[:600]
