"""Read the files in which a plugin lists its requirements. They are hostile input.

No package manager ever sees such a file. It gets the requirements that were understood here.
"""

import codecs
import os
import re
import shlex
from collections.abc import Iterable, Sequence

from msgspec import Struct

from supervisor.launch.containment import is_within
from supervisor.packages import options as known
from supervisor.packages import specs
from supervisor.packages.options import Options
from supervisor.packages.specs import UnpreparableError
from supervisor.settings import MIB

FILE_BYTES = 16 * MIB
MAX_REQUIREMENTS = 2000
MAX_FILES = 32

HASH = re.compile(r"sha(256|384|512):[0-9a-f]{64,128}")
_COMMENT = re.compile(r"(?<!\S)#.*")
_HARMLESS = re.compile(r"--(require-hashes|prefer-binary|only-binary[= ].*)")


class PluginFiles(Struct, frozen=True):
    """The files that a plugin may read: those in its `root`, and in the paths `granted` to it."""

    root: str
    granted: Sequence[str] = ()

    def locate(self, path: str, folder: str) -> str | None:
        """The real path that a word means in `folder`, or None if the plugin may not read it."""
        path = path.replace("${PLUGIN_ROOT}", self.root)
        if "${" in path or "\0" in path:
            return None
        real = os.path.realpath(os.path.join(folder, path))
        allowed = [self.root, *map(os.path.realpath, filter(os.path.isabs, self.granted))]
        return real if any(is_within(real, top) for top in allowed) else None

    def read(self, path: str, folder: str = "/") -> str | None:
        """A regular file's text, or None if there is no such file that the plugin may read."""
        real = self.locate(path, folder)
        if not real or not os.path.isfile(real):
            return None
        try:
            with open(os.open(real, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                # The plugin may have put a symlink in the way since the check.
                if os.readlink(f"/proc/self/fd/{file.fileno()}") != real:
                    return None
                content = file.read(FILE_BYTES + 1)
        except OSError as error:
            raise UnpreparableError(f"{real} cannot be read: {error.strerror}") from None
        if len(content) > FILE_BYTES:
            raise UnpreparableError(f"{real} is too long")
        # PowerShell writes the output of `pip freeze` in UTF-16.
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return content.decode("utf-16" if is_wide else "utf-8-sig", "replace")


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
