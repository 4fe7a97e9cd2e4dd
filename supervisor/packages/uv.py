"""Install the packages of a `uvx` command.

uv cannot download a source package without building it, and a build must not see the user's logins.
So where a source is needed, uv is given a Python that runs nothing, and only notes where the source
was unpacked (_TRAP). The build is then a step of its own, and the next fetch finds its wheel.
"""

import os
import re
import shutil
import tomllib
from collections.abc import Sequence
from pathlib import Path

from supervisor.launch import Job, JobResult
from supervisor.launch.containment import is_within
from supervisor.launch.folders import remove_tree
from supervisor.packages.cache import Installation, make_programs_executable
from supervisor.packages.commands import PackageRequest
from supervisor.packages.consent import ScriptConsent
from supervisor.packages.job_runner import JobRunner, PreparationError, output_of
from supervisor.packages.mirrors import uv_mirrors
from supervisor.packages.specs import UnpreparableError, python_requirement
from supervisor.settings import MIB

MAX_BUILDS = 20
PYPROJECT_BYTES = MIB

_PLAIN_OUTPUT = {"UV_NO_PROGRESS": "1", "NO_COLOR": "1", "UV_NO_WRAP": "1"}
_VARIABLES = {"UV_PYTHON_DOWNLOADS": "never", **_PLAIN_OUTPUT}
_NEEDS_BUILD = re.compile(r"Wheels are required for `([^`]+)`|`([^`]+)`[^`]*`--no-build`")
# Python runs this before it looks at its cwd. Only uv's query of the interpreter gets past it.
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
    request: PackageRequest, tree: str, runner: JobRunner, consent: ScriptConsent
) -> Installation:
    """Fetch the packages into a venv at `tree`, and build those without a wheel if allowed."""
    python, built = _find_python(request.python, runner), list[str]()
    with runner.scratch() as home, runner.scratch() as wheels:
        fetcher = _UvFetcher(runner, python, home, wheels)
        while not (result := fetcher.install(tree, request.packages)).ok:
            needed = _NEEDS_BUILD.search(output_of(result))
            if not needed or len(built) == MAX_BUILDS:
                raise fetcher.failure(result)
            name = (needed[1] or needed[2])[:100]
            if not consent.allows([f"{name}: a build from source"]):
                remedy = "To build it from source, add --scripts"
                raise PreparationError(f"{name} has no wheel. {remedy}")
            if built.count(name) > 2:
                raise PreparationError(f"building {name} gave no wheel that fits")
            _build(fetcher, request.packages, consent)
            built.append(name)
    # The server cannot write bytecode later. Unlike uv's own compiling, this runs no .pth file.
    with runner.scratch() as home:
        argv = (python, "-I", "-S", "-m", "compileall", "-qq", "lib")
        runner.run(Job(argv, writable=(home, tree)))
    return Installation(
        program=f"bin/{request.program}",
        runtime=python,
        packages=tuple(_label(tree, entry) for entry in request.packages),
        scripts=tuple(dict.fromkeys(built)),
        scripts_ran=bool(built),
    )


class _UvFetcher:
    """Runs the uv commands that have the user's logins. No package's code runs in them."""

    def __init__(self, runner: JobRunner, python: str, home: str, wheels: str) -> None:
        self.runner, self.python, self.home, self.wheels = runner, python, home, wheels
        self._mirrors = uv_mirrors(runner, home, wheels)

    def install(self, venv: str, packages: Sequence[str]) -> JobResult:
        """Install wheels into a new venv. uv runs a venv's Python, so an old one could run code."""
        self._make_venv(venv)
        return self._fetch(venv, venv, packages, "--no-build")

    def unpack(self, packages: Sequence[str], target: str) -> None:
        """Copy the first source package that uv wants to build to `target`."""
        (notes := Path(self.home, "sources")).write_bytes(b"")
        with self.runner.scratch() as scratch, self.runner.scratch() as discarded:
            self._make_venv(venv := f"{scratch}/venv")
            (site,) = Path(venv).glob("lib/*/site-packages")
            (site / "_trap.pth").write_text(f"import os; exec({_TRAP.format(home=self.home)!a})\n")
            # uv installs cached wheels before it builds. In this venv, their .pth files would run.
            mode = ("--no-build-isolation", "--target", discarded)
            result = self._fetch(venv, discarded, packages, *mode)
        source = os.path.realpath(os.fsdecode(notes.read_bytes().partition(b"\0")[0] or b"/"))
        if not is_within(source, f"{self.home}/.cache"):
            if result.ok:
                raise PreparationError("uv builds this source itself, which it can't do confined")
            raise self.failure(result)
        shutil.copytree(source, target, symlinks=True)

    def failure(self, result: JobResult) -> PreparationError:
        output = _summarise(self._mirrors.mask(output_of(result)))
        return PreparationError(f"uv failed: {output[:600]}")

    def _make_venv(self, venv: str) -> None:
        remove_tree(venv)
        os.mkdir(venv)
        job = self._job(venv, venv, "venv", "--no-project", "-p", self.python, venv)
        if not (result := self.runner.run(job)).ok:
            raise self.failure(result)

    def _fetch(self, venv: str, target: str, packages: Sequence[str], *mode: str) -> JobResult:
        options = ("-p", f"{venv}/bin/python", *mode, "--no-sources", "--link-mode=copy")
        job = self._job(venv, target, "pip", "install", *options, "--", *packages)
        return self.runner.run(job, online=True)

    def _job(self, venv: str, target: str, *arguments: str) -> Job:
        return Job(
            ("uv", *arguments),
            env=self._mirrors.env | _VARIABLES,
            writable=(self.home, target, self.home),
            readable=(venv, self.wheels, *self._mirrors.readable),
            runtimes=(self.python,),
        )


def _build(fetcher: _UvFetcher, packages: Sequence[str], consent: ScriptConsent) -> None:
    """Build the next source package that is needed, and add its wheel to `fetcher.wheels`."""
    runner = fetcher.runner
    with runner.scratch() as home:
        source, venv = f"{home}/source", f"{home}/venv"
        fetcher.unpack(packages, source)
        if not (result := fetcher.install(venv, _build_tools(source))).ok:
            raise fetcher.failure(result)
        runner.on_progress(f"building from source, {consent.network_note}")
        make_programs_executable(venv)
        options = ("--wheel", "--no-build-isolation", "--no-config", "--offline", "--no-sources")
        argv = ("uv", "build", *options, "-p", f"{venv}/bin/python", "-o", f"{home}/out", source)
        job = Job(argv, env=_VARIABLES, writable=(home,), runtimes=(fetcher.python,))
        if not (result := runner.run(job, online=consent.online)).ok:
            output = _summarise(output_of(result))
            raise PreparationError(f"a build failed{consent.failure_hint}: {output[-600:]}")
        for wheel in Path(home, "out").glob("*.whl"):
            # The build could have left a symlink to what only the fetch may read.
            if wheel.resolve() == wheel and wheel.is_file():
                # A copy would fill the holes of a sparse file, which no quota has counted.
                wheel.replace(Path(fetcher.wheels, wheel.name))


def _build_tools(source: str) -> list[str]:
    """The requirements of a source package's build."""
    file, tools = Path(source, "pyproject.toml"), ["setuptools>=40.8.0", "wheel"]
    try:
        if is_within(os.path.realpath(file), source) and file.is_file():
            with file.open("rb") as stream:
                table = tomllib.loads(stream.read(PYPROJECT_BYTES).decode("utf-8-sig"))
            tools = table.get("build-system", {}).get("requires", tools)
        requirements = [requirement for _, requirement in map(python_requirement, tools)]
        # uv refuses an empty list, so it then gets a requirement that never applies.
        return requirements or ["none; python_version < '1'"]
    except UnpreparableError as error:
        raise PreparationError(f"among the tools of a build, {error}") from None
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise PreparationError("a source package's pyproject.toml is not valid") from None


def _find_python(version: str, runner: JobRunner) -> str:
    wanted = [version] if version else runner.environ.get("UV_PYTHON", "").split("\0")
    options = ("--system", "--no-project", "--no-python-downloads", "--no-cache")
    python = runner.query("uv", "python", "find", *options, "--", *filter(None, wanted))
    if not python or runner.toolchains.is_reached_through_controlled(python):
        name = " ".join(wanted)
        raise PreparationError(f"uv finds no Python {name}. Run: uv python install {name}".strip())
    return os.path.realpath(python)


def _label(tree: str, requirement: str) -> str:
    """A requirement's name with the version that was installed."""
    name, _ = python_requirement(requirement)
    name = re.sub(r"[-_.]+", "_", name).lower()
    for entry in Path(tree).glob("lib/*/site-packages/*.dist-info"):
        installed, _, version = entry.stem.partition("-")
        if installed.lower().replace(".", "_") == name:
            return f"{name.replace('_', '-')}=={version}"[:200]
    return requirement


def _summarise(output: str) -> str:
    return " ".join(re.sub(r"^Using .*|[\xd7\u2500-\u25b6]", "", output, flags=re.M).split())
