"""Unpack a tar or zip file that may be hostile.

tarfile and zipfile only parse the archive. Every file is written by a `TreeWriter`.
"""

import bz2
import errno
import gzip
import lzma
import os
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Any

from supervisor.install.budget import format_size
from supervisor.install.tree import MAX_PATH, TreeWriter
from supervisor.settings import MIB
from supervisor.store.installed import InstallError

# Source code compresses 5 to 10 times. Up to ANY_RATIO_BYTES unpacked, any ratio is accepted.
MAX_RATIO = 200
ANY_RATIO_BYTES = 32 * MIB
# Both libraries read these into memory, at whatever size the archive claims.
TAR_HEADER_BYTES = 64 * 1024
ZIP_INDEX_BYTES = 32 * MIB

_COMPRESSIONS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_FORMAT_ERRORS = (tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError)
_BAD_FIELD_ERRORS = (ValueError, IndexError, OverflowError, RuntimeError)


class _LimitedReader:
    """A file that raises InstallError once more than `remaining` bytes are read from it."""

    def __init__(self, file: IO[bytes], remaining: int) -> None:
        self.remaining, self._file = remaining, file
        self.tell, self.seek, self.seekable = file.tell, file.seek, file.seekable

    def read(self, count: int = -1) -> bytes:
        limit = self.remaining + 1  # One byte more shows that the file goes on.
        chunk = self._file.read(limit if count < 0 else min(count, limit))
        self.remaining -= len(chunk)
        if self.remaining < 0:
            raise InstallError("the archive has an oversized header or index. Do not use it")
        return chunk


def unpack(path: str, tree: TreeWriter) -> None:
    """Write the archive's members into `tree`. The format is told by the first bytes."""
    if not os.path.isfile(path):
        raise InstallError(f"{path} is neither a folder nor an archive")
    with open(path, "rb") as file:
        max_size = max(ANY_RATIO_BYTES, MAX_RATIO * os.fstat(file.fileno()).st_size)
        magic = os.pread(file.fileno(), 8, 0)
        try:
            if magic.startswith((b"PK\3\4", b"PK\5\6")):
                _unzip(file, tree, max_size)
            else:
                opener = next((v for k, v in _COMPRESSIONS.items() if magic.startswith(k)), None)
                _untar(opener(file) if opener else file, tree, max_size)
        except (*_FORMAT_ERRORS, *_BAD_FIELD_ERRORS, OSError) as error:
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise  # The disk failed, and the archive may be sound.
            message = "the archive is not a complete zip or tar (plain, gzip, bzip2 or xz)"
            raise InstallError(f"{message}: {str(error)[:200]}") from None
    tree.finish()


def _untar(file: IO[bytes], tree: TreeWriter, max_size: int) -> None:
    reader: Any = _LimitedReader(file, TAR_HEADER_BYTES)
    with tarfile.TarFile(fileobj=reader) as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]
            _check_growth(max(tar.offset, tree.size + member.size), max_size)
            if member.size < 0 or tar.offset <= member.offset or len(tar.pax_headers) > 100:
                raise ValueError("a header is malformed")
            if member.isreg() and (content := tar.extractfile(member)):
                reader.remaining = member.size
                tree.add_file(member.name, content, member.size, member.mode)
            elif member.isdir():
                tree.add_folder(member.name)
            elif member.issym():
                tree.add_symlink(member.name, member.linkname)
            elif member.islnk():
                tree.add_hard_link(member.name, member.linkname)
            else:
                raise _special_file_error(member.name)
            reader.remaining = TAR_HEADER_BYTES
    # tarfile takes a damaged header for the end, and a checksum is only checked at the real one.
    file.seek(tar.offset)
    if not (end := file.read(ANY_RATIO_BYTES)) or any(end[: tarfile.BLOCKSIZE]):
        raise ValueError("it is cut short or damaged")


def _unzip(file: IO[bytes], tree: TreeWriter, max_size: int) -> None:
    reader: Any = _LimitedReader(file, ZIP_INDEX_BYTES)
    with zipfile.ZipFile(reader) as archive:
        _check_growth(sum(member.file_size for member in archive.infolist()), max_size)
        reader.remaining = max_size
        for member in archive.infolist():
            name, mode = member.filename.replace("\\", "/"), member.external_attr >> 16
            if not member.flag_bits & 0x800:
                # zip(1) writes the bytes of a name as they are, and does not flag their encoding.
                name = os.fsdecode(name.encode("cp437"))
            # zipfile puts no bound on what a piece of bzip2 or LZMA grows to.
            if member.flag_bits & 1 or member.compress_type not in (0, zipfile.ZIP_DEFLATED):
                raise InstallError("the zip is encrypted, or is not deflated. Unpack it yourself")
            if name.endswith("/") or stat.S_ISDIR(mode):
                tree.add_folder(name)
                continue
            with archive.open(member) as content:
                if stat.S_ISLNK(mode):
                    tree.add_symlink(name, os.fsdecode(content.read(MAX_PATH + 1)))
                elif stat.S_IFMT(mode) in (0, stat.S_IFREG):
                    tree.add_file(name, content, member.file_size, mode)
                else:
                    raise _special_file_error(name)


def _check_growth(size: int, max_size: int) -> None:
    """Refuse a decompression bomb."""
    if size > max_size:
        raise InstallError(
            f"the archive would grow to over {format_size(max_size)}, {MAX_RATIO} times its size"
            " or more. If that is right, unpack it and install the folder"
        )


def _special_file_error(name: str) -> InstallError:
    return InstallError(f"the archive holds {name[:200]}, a device or a pipe. Do not use it")
