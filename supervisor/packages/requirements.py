"""Read the files in which a plugin lists its requirements. They are hostile input.

No package manager ever sees such a file. It gets the requirements that were understood here.
"""

import os
import re
import shlex
from collections.abc import Iterable, Sequence

from supervisor.packages import options as known
from supervisor.packages import specs
from supervisor.packages.options import Options
from supervisor.packages.plugin_files import PluginFiles
from supervisor.packages.specs import UnpreparableError

MAX_REQUIREMENTS = 2000
MAX_FILES = 32

HASH = re.compile(r"sha(256|384|512):[0-9a-f]{64,128}")
_COMMENT = re.compile(r"(?<!\S)#.*")
_HARMLESS = re.compile(r"--(require-hashes|prefer-binary|only-binary[= ].*)")


class Requirements:
    """Gathers Python requirements from files in pip's format, and from lists.

    `lists` has them by uv's option: "with", "constraints", "overrides" or "build-constraints".
    `options` are the indexes that the files name, and `hashes` those of each package's files.
    """

    def __init__(self, files: PluginFiles) -> None:
        self.lists: Options = {}
        self.options: Options = {}
        self.hashes: Options = {}
        self._files, self._files_read = files, 0

    def add(self, kind: str, requirements: Iterable[str]) -> None:
        check = specs.python_package if kind == "with" else _index_requirement
        for requirement in requirements:
            self.lists.setdefault(kind, []).append(check(requirement))
            if len(self.lists[kind]) > MAX_REQUIREMENTS:
                raise UnpreparableError(f"it has over {MAX_REQUIREMENTS} requirements")

    def add_file(self, kind: str, path: str, folder: str) -> None:
        self._files_read += 1
        if self._files_read > MAX_FILES:
            raise UnpreparableError(f"its requirements are in over {MAX_FILES} files")
        real, text = self._files.locate(path, folder), self._files.read(path, folder)
        if real is None or text is None:
            raise UnpreparableError(f"{path[:200]!r} is no file of its own, nor one granted to it")
        for line in re.sub(r"\\\r?\n", " ", text).splitlines():
            line = _COMMENT.sub("", line).strip()
            if line.startswith("-"):
                self._add_option(kind, line[:1000], os.path.dirname(real))
            elif line:
                requirement, *hashes = (part.strip(" \t=") for part in line.split("--hash"))
                self.add(kind, [requirement])
                if hashes:
                    name, _ = specs.python_requirement(requirement)
                    self.add_hashes(name, hashes)

    def add_hashes(self, name: str, hashes: Sequence[str]) -> None:
        if not all(map(HASH.fullmatch, hashes)):
            raise UnpreparableError(f"a hash of {name[:80]} is not one of SHA-2")
        self.hashes.setdefault(specs.normal_name(name), []).extend(hashes)

    def _add_option(self, kind: str, line: str, folder: str) -> None:
        if _HARMLESS.fullmatch(line):
            return
        try:
            words = shlex.split(re.sub(r"^(--[\w-]+)=", r"\1 ", line))
        except ValueError:
            words = [line]
        match words:
            case ["-r" | "--requirement", path]:
                self.add_file(kind, path, folder)
            case ["-c" | "--constraint", path]:
                self.add_file("constraints", path, folder)
            case ["--pre"]:
                self.options["prerelease"] = ["allow"]
            case _:
                options, _ = known.read_options([*words, "end"], 0, known.UVX)
                for name, values in options.items():
                    if name not in (*known.UV_SOURCES, "no-index", "allow-insecure-host"):
                        raise UnpreparableError(f"--{name} is not an option of a requirements file")
                    self.options.setdefault(name, []).extend(values)


def _index_requirement(spec: str) -> str:
    _, requirement = specs.python_requirement(spec)
    return requirement
