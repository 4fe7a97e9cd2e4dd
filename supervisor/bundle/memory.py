"""A file system held in memory, for embedders and tests."""

import errno
import os
import posixpath
from collections.abc import Mapping, Sequence
from itertools import islice

from supervisor.bundle.filesystem import FileKind


class MemoryFileSystem:
    """Files and symlinks by path. Folders are implied, and relative paths start at `/`."""

    def __init__(
        self, files: Mapping[str, str | bytes], links: Mapping[str, str] | None = None
    ) -> None:
        self._files = {
            # surrogatepass keeps a lone surrogate as the invalid UTF-8 that it would be on disk.
            _key(path): data.encode(errors="surrogatepass") if isinstance(data, str) else data
            for path, data in files.items()
        }
        self._links = {_key(path): target for path, target in (links or {}).items()}
        self._folders: dict[str, set[str]] = {"/": set()}
        for path in (*self._files, *self._links):
            while path != "/":
                path, name = posixpath.split(path)
                self._folders.setdefault(path, set()).add(name)

    def absolute(self, path: str) -> str:
        return posixpath.join("/", path)

    def kind(self, path: str) -> FileKind:
        if path in self._links:
            return FileKind.LINK
        if path in self._files:
            return FileKind.FILE
        if path in self._folders:
            return FileKind.FOLDER
        raise _missing()

    def link_target(self, path: str) -> str:
        if path not in self._links:
            raise _missing()
        return self._links[path]

    def read(self, root: str, parts: Sequence[str], count: int) -> bytes:
        return self._files[self._expect(root, parts, FileKind.FILE)][:count]

    def names(self, root: str, parts: Sequence[str], count: int) -> list[str]:
        return list(islice(self._folders[self._expect(root, parts, FileKind.FOLDER)], count))

    def _expect(self, root: str, parts: Sequence[str], kind: FileKind) -> str:
        path = posixpath.join(root, *parts)
        if self.kind(path) is not kind:
            raise OSError(errno.EINVAL, f"Not {kind.value}")
        return path


def _key(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/"))


def _missing() -> OSError:
    return OSError(errno.ENOENT, os.strerror(errno.ENOENT))
