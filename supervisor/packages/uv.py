"""Prepare what `uvx` would run.

uv can't download a source package without building it. So where one is needed, uv is given a
Python that runs nothing and only notes where the source was unpacked. The build is then a step
of its own, and its wheel is on offer to the next fetch.
"""

import os
import re
import shutil
import tomllib
from collections.abc import Sequence
from pathlib import Path

from supervisor.launch import Job
from supervisor.launch.containment import is_within
from supervisor.launch.folders import remove_tree
from supervisor.packages.cache import InstallationRecord
from supervisor.packages.commands import PackageRequest, UnpreparableError, python_requirement
from supervisor.packages.consent import ScriptConsent
from supervisor.packages.job_runner import JobResult, JobRunner, PreparationError
from supervisor.packages.uv_settings import uv_mirrors

MAX_BUILDS = 20
PYPROJECT_BYTES = 1024 * 1024

_ALWAYS = {
    "UV_PYTHON_DOWNLOADS": "never",
    "UV_NO_PROGRESS": "1",
    "NO_COLOR": "1",
    "UV_NO_WRAP": "1",
}
_NEEDS_BUILD = re.compile(r"Wheels are required for `([^`]+)`|`([^`]+)`[^`]*`--no-build`")
# Python runs this before it looks at its cwd. Only uv's look at the interpreter gets past it.
_TRAP = """\
import os, sys
is_query = False
try:
    is_query = sys.flags.isolated and os.getcwd() == {home!r}
    if not is_query:
        with open({home!r} + "/sources", "ab") as file:
            file.write(os.getcwdb() + b"\\0")
finally:
    if not is_query:
        os._exit(1)
"""


def install(
    request: PackageRequest, tree: str, shop: JobRunner, consent: ScriptConsent
) -> InstallationRecord:
    python, built = _find_python(request.python, shop), list[str]()
    with shop.scratch() as home, shop.scratch() as wheels:
        fetcher = _UvFetcher(shop, python, home, wheels)
        while not (result := fetcher.install(tree, request.packages)).ok:
            needed = _NEEDS_BUILD.search(result.output)
            if not needed or len(built) == MAX_BUILDS:
                raise fetcher.failure(result)
            name = (needed[1] or needed[2])[:100]
            if not consent.allows([f"{name}: a build from source"]):
                raise PreparationError(
                    f"{name} has no wheel. To build it from source, add --scripts"
                )
            if built.count(name) > 2:
                raise PreparationError(f"building {name} gave no wheel that fits")
            _build(fetcher, request.packages, consent.online)
            built.append(name)
    # It can't write these later. Unlike uv's own way, this runs no package's .pth file.
    with shop.scratch() as home:
        shop.run(Job((python, "-I", "-S", "-m", "compileall", "-qq", "lib"), {}, (home, tree)))
    return InstallationRecord(
        program=f"bin/{request.program}",
        runtime=python,
        packages=tuple(_label(tree, each) for each in request.packages),
        scripts=tuple(dict.fromkeys(built)),
        scripts_ran=bool(built),
    )


class _UvFetcher:
    """All that holds the user's logins. Nothing that it installs is run while it could see them."""

    def __init__(self, shop: JobRunner, python: str, home: str, wheels: str) -> None:
        self.shop, self.python, self.home, self.wheels = shop, python, home, wheels
        self._mirrors = uv_mirrors(shop, home, wheels)

    def install(self, venv: str, packages: Sequence[str]) -> JobResult:
        """Into a new venv: uv runs a venv's Python, which would run what is in it already."""
        self._make(venv)
        return self._fetch(venv, venv, packages, "--no-build")

    def unpack(self, packages: Sequence[str], target: str) -> None:
        """Copy out the first source that uv wants built."""
        (notes := Path(self.home, "sources")).write_bytes(b"")
        with self.shop.scratch() as scratch, self.shop.scratch() as aside:
            self._make(venv := f"{scratch}/venv")
            (site,) = Path(venv).glob("lib/*/site-packages")
            (site / "_trap.pth").write_text(f"import os; exec({_TRAP.format(home=self.home)!a})\n")
            # uv installs cached wheels before it builds. In this venv, their .pth files would run.
            result = self._fetch(venv, aside, packages, "--no-build-isolation", "--target", aside)
        source = os.path.realpath(os.fsdecode(notes.read_bytes().partition(b"\0")[0] or b"/"))
        if not is_within(source, f"{self.home}/.cache"):
            if result.ok:
                raise PreparationError("uv builds this source itself, which it can't do confined")
            raise self.failure(result)
        shutil.copytree(source, target, symlinks=True)

    def failure(self, result: JobResult) -> PreparationError:
        return PreparationError(f"uv failed: {_gist(self._mirrors.mask(result.output))[:600]}")

    def _make(self, venv: str) -> None:
        remove_tree(venv)
        os.mkdir(venv)
        job = self._job(venv, venv, "venv", "--no-project", "-p", self.python, venv)
        if not (result := self.shop.run(job)).ok:
            raise self.failure(result)

    def _fetch(self, venv: str, into: str, packages: Sequence[str], *mode: str) -> JobResult:
        options = ("-p", f"{venv}/bin/python", *mode, "--no-sources", "--link-mode=copy")
        job = self._job(venv, into, "pip", "install", *options, "--", *packages)
        return self.shop.run(job, online=True)

    def _job(self, venv: str, into: str, *arguments: str) -> Job:
        env, readable = self._mirrors.env | _ALWAYS, (venv, self.wheels, *self._mirrors.readable)
        return Job(("uv", *arguments), env, (self.home, into, self.home), readable, (self.python,))


def _build(fetcher: _UvFetcher, packages: Sequence[str], online: bool) -> None:
    shop = fetcher.shop
    with shop.scratch() as home:
        source, venv = f"{home}/source", f"{home}/venv"
        fetcher.unpack(packages, source)
        if not (result := fetcher.install(venv, _build_tools(source))).ok:
            raise fetcher.failure(result)
        shop.tell(f"building from source, {'with' if online else 'without'} the network")
        shop.mend_modes(venv)
        options = ("--wheel", "--no-build-isolation", "--no-config", "--offline", "--no-sources")
        argv = ("uv", "build", *options, "-p", f"{venv}/bin/python", "-o", f"{home}/out", source)
        job = Job(argv, _ALWAYS, (home,), (), (fetcher.python,))
        if not (result := shop.run(job, online=online)).ok:
            hint = "" if online else " (it had no network; --script-network gives it)"
            raise PreparationError(f"a build failed{hint}: {_gist(result.output)[-600:]}")
        for wheel in Path(home, "out").glob("*.whl"):
            # The build could have left a symlink to what only the fetch may read.
            if wheel.resolve() == wheel and wheel.is_file():
                # A copy would fill the holes of a sparse file, which no quota has counted.
                wheel.replace(Path(fetcher.wheels, wheel.name))


def _build_tools(source: str) -> list[str]:
    file, tools = Path(source, "pyproject.toml"), ["setuptools>=40.8.0", "wheel"]
    try:
        if is_within(os.path.realpath(file), source) and file.is_file():
            with file.open("rb") as stream:
                table = tomllib.loads(stream.read(PYPROJECT_BYTES).decode("utf-8-sig"))
            tools = table.get("build-system", {}).get("requires", tools)
        # uv wants to be asked for something.
        return [python_requirement(each)[1] for each in tools] or ["none; python_version < '1'"]
    except UnpreparableError as fault:
        raise PreparationError(f"among the tools of a build, {fault}") from None
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise PreparationError("a source package's pyproject.toml is not valid") from None


def _find_python(version: str, shop: JobRunner) -> str:
    wanted = [version] if version else shop.environ.get("UV_PYTHON", "").split("\0")
    options = ("--system", "--no-project", "--no-python-downloads", "--no-cache")
    found = shop.ask("uv", "python", "find", *options, "--", *filter(None, wanted))
    if not found or shop.toolchains.is_reached_through_controlled(found):
        name = " ".join(wanted)
        raise PreparationError(f"uv finds no Python {name}. Run: uv python install {name}".strip())
    return os.path.realpath(found)


def _label(tree: str, requirement: str) -> str:
    name = re.sub(r"[-_.]+", "_", python_requirement(requirement)[0]).lower()
    for each in Path(tree).glob("lib/*/site-packages/*.dist-info"):
        found, _, version = each.stem.partition("-")
        if found.lower().replace(".", "_") == name:
            return f"{name.replace('_', '-')}=={version}"[:200]
    return requirement


def _gist(output: str) -> str:
    return " ".join(re.sub(r"^Using .*|[\xd7\u2500-\u25b6]", "", output, flags=re.M).split())
