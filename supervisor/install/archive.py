"""Read a tar or zip file into a tree. The libraries only parse: they write nothing."""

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

from supervisor.bundle.limits import MIB
from supervisor.install.budget import format_size
from supervisor.install.tree import MAX_PATH, TreeWriter
from supervisor.store.installed import InstallError

# Source code shrinks to a fifth or a tenth. Below ANY_RATIO_BYTES it does not matter.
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
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError, OSError)
_NONSENSE = (ValueError, IndexError, OverflowError, RuntimeError)


class _LimitedReader:
    """A file of which only `left` more bytes may be read."""

    def __init__(self, file: IO[bytes], left: int) -> None:
        self.left, self._file = left, file
        self.tell, self.seek, self.seekable = file.tell, file.seek, file.seekable

    def read(self, count: int = -1) -> bytes:
        piece = self._file.read(min(count, self.left + 1) if count >= 0 else self.left + 1)
        self.left -= len(piece)
        if self.left < 0:
            raise InstallError("the archive has an oversized header or index. Do not use it")
        return piece


def unpack(path: str, tree: TreeWriter) -> None:
    if not os.path.isfile(path):
        raise InstallError(f"{path} is neither a folder nor an archive")
    with open(path, "rb") as file:
        most = max(ANY_RATIO_BYTES, MAX_RATIO * os.fstat(file.fileno()).st_size)
        magic = os.pread(file.fileno(), 8, 0)
        try:
            if magic.startswith((b"PK\3\4", b"PK\5\6")):
                _unzip(file, tree, most)
            else:
                opener = next((v for k, v in _COMPRESSIONS.items() if magic.startswith(k)), None)
                _untar(opener(file) if opener else file, tree, most)
        except (*_DAMAGE, *_NONSENSE) as fault:
            if isinstance(fault, OSError) and fault.errno not in (None, errno.EINVAL):
                raise  # The disk's fault, and not the archive's.
            message = f"it is no whole zip or tar (plain, gzip, bzip2 or xz): {str(fault)[:200]}"
            raise InstallError(message) from None
    tree.finish()


def _untar(file: IO[bytes], tree: TreeWriter, most: int) -> None:
    rationed: Any = _LimitedReader(file, TAR_HEADER_BYTES)
    with tarfile.TarFile(fileobj=rationed) as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]
            _check_growth(max(tar.offset, tree.size + member.size), most)
            if member.size < 0 or tar.offset <= member.offset or len(tar.pax_headers) > 100:
                raise ValueError("a header is malformed")
            if member.isreg() and (content := tar.extractfile(member)):
                rationed.left = member.size
                tree.file(member.name, content, member.size, member.mode)
            elif member.isdir():
                tree.folder(member.name)
            elif member.issym():
                tree.link(member.name, member.linkname)
            elif member.islnk():
                tree.copy(member.name, member.linkname)
            else:
                raise _special(member.name)
            rationed.left = TAR_HEADER_BYTES
    # tarfile takes a damaged header for the end, and a checksum is only checked at the real one.
    file.seek(tar.offset)
    if not (end := file.read(ANY_RATIO_BYTES)) or any(end[: tarfile.BLOCKSIZE]):
        raise ValueError("it is cut short or damaged")


def _unzip(file: IO[bytes], tree: TreeWriter, most: int) -> None:
    rationed: Any = _LimitedReader(file, ZIP_INDEX_BYTES)
    with zipfile.ZipFile(rationed) as archive:
        _check_growth(sum(member.file_size for member in archive.infolist()), most)
        rationed.left = most
        for member in archive.infolist():
            name, mode = member.filename.replace("\\", "/"), member.external_attr >> 16
            if not member.flag_bits & 0x800:
                # zip(1) writes the bytes of a name as they are, and does not say that.
                name = os.fsdecode(name.encode("cp437"))
            # zipfile puts no bound on what a piece of bzip2 or LZMA grows to.
            if member.flag_bits & 1 or member.compress_type not in (0, zipfile.ZIP_DEFLATED):
                raise InstallError("the zip is encrypted, or is not deflated. Unpack it yourself")
            if name.endswith("/") or stat.S_ISDIR(mode):
                tree.folder(name)
                continue
            with archive.open(member) as content:
                if stat.S_ISLNK(mode):
                    tree.link(name, os.fsdecode(content.read(MAX_PATH + 1)))
                elif stat.S_IFMT(mode) in (0, stat.S_IFREG):
                    tree.file(name, content, member.file_size, mode)
                else:
                    raise _special(name)


def _check_growth(size: int, most: int) -> None:
    if size > most:
        message = (
            f"the archive would grow to over {format_size(most)}, "
            f"{MAX_RATIO} times its size or more"
        )
        raise InstallError(f"{message}. If that is right, unpack it and install the folder")


def _special(name: str) -> InstallError:
    return InstallError(f"the archive holds {name[:200]}, a device or a pipe. Do not use it")
