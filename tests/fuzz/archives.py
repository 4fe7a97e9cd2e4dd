"""Fuzz the unpacking of zip and tar files.

An input is an archive's bytes, or a JSON array of `[kind, name, text]` that is packed both ways.
"""

import gzip
import io
import json
import os
import shutil
import stat
import sys
import tarfile
import tempfile
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path

from supervisor.install.archive import unpack
from supervisor.install.budget import InstallBudget
from supervisor.install.tree import TreeWriter
from supervisor.store.installed import InstallError

KINDS = {
    "file": (tarfile.REGTYPE, stat.S_IFREG),
    "folder": (tarfile.DIRTYPE, stat.S_IFDIR),
    "link": (tarfile.SYMTYPE, stat.S_IFLNK),
    "hard": (tarfile.LNKTYPE, stat.S_IFREG),
    "pipe": (tarfile.FIFOTYPE, stat.S_IFIFO),
}
PLANS = [
    [["folder", "a", ""], ["file", "a/b", "text"], ["link", "c", "a/b"], ["hard", "d", "a/b"]],
    [
        ["link", "a/up", ".."],
        ["link", "b", "a/up/a"],
        ["link", "c", "b/up"],
        ["file", "é" * 60, ""],
    ],
    [["file", ".git/config", "x"], ["link", "a/b/c", "../../d"], ["link", "d", "."]],
]
WORDS = [
    "../",
    "/..",
    "./",
    "a/",
    "a/up/",
    "\\",
    ".GIT/",
    "pipe",
    "PK\3\4",
    "GNU.sparse.",
    "7" * 11,
]
MAX_BYTES = 1 << 20
SCRATCH = Path(tempfile.mkdtemp(prefix="fuzz-archives-")).resolve()
ROOT, ARCHIVE = SCRATCH / "tree", SCRATCH / "archive"
warnings.filterwarnings("ignore", "Duplicate name")
unpacking = False


def as_tar(plan, format=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w", format=format) as archive:
        for kind, name, text in plan:
            member, content = tarfile.TarInfo(name), text.encode() * (kind == "file")
            member.type, member.mode, member.size = KINDS[kind][0], 0o6777, len(content)
            member.linkname = text * (kind != "file")
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue().rstrip(b"\0") + bytes(1536)


def as_zip(plan):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for kind, name, text in plan:
            (member := zipfile.ZipInfo(name)).external_attr = (KINDS[kind][1] | 0o6777) << 16
            archive.writestr(member, text, zipfile.ZIP_DEFLATED * (kind == "file"))
    return packed.getvalue()


SEEDS = [
    *(json.dumps(plan).encode() for plan in PLANS * 2),
    *(pack(plan) for plan in PLANS[:2] for pack in (as_tar, as_zip)),
    as_tar(PLANS[1], tarfile.GNU_FORMAT),
    gzip.compress(as_tar(PLANS[0]), mtime=0),
]


def with_checksums(data):
    """Repair a tar's header checksums, without which hardly any damaged header would be read."""
    blocks = [bytearray(data[at : at + 512]) for at in range(0, len(data), 512)]
    for block in (block for block in blocks if block[257:262] == b"ustar"):
        block[148:156] = b"%06o\0 " % (256 + sum(block[:148]) + sum(block[156:]))
    return b"".join(blocks)


def refuse_outside_paths(event, arguments):
    """An audit hook. It runs before the system call, so that a faulty unpacker does no harm."""
    if unpacking and event in ("open", "os.mkdir", "os.symlink", "os.chmod"):
        path = arguments[event == "os.symlink"]
        is_code = event == "open" and str(path).endswith((".py", ".pyc")) and arguments[1] == "r"
        if not (isinstance(path, int) or is_code or path in (os.devnull, str(ARCHIVE))):
            assert Path(os.path.realpath(path)).is_relative_to(ROOT), f"{event} {path!r}"


sys.addaudithook(refuse_outside_paths)


def is_unpacked(data):
    global unpacking
    SCRATCH.mkdir(exist_ok=True)
    ARCHIVE.write_bytes(data)
    try:
        unpacking = True
        unpack(str(ARCHIVE), TreeWriter(str(ROOT), InstallBudget(MAX_BYTES), "Unpacking"))
        unpacking, size = False, 0
        # Not rglob, which fails on a symlink to a name that is too long.
        found = (Path(top, name) for top, dirs, files in os.walk(ROOT) for name in dirs + files)
        for path in found:
            status = path.lstat()
            assert path.name.lower() != ".git"
            assert Path(os.path.realpath(path)).is_relative_to(ROOT)
            assert path.is_symlink() or status.st_mode in (0o100644, 0o100755, 0o40755)
            size += status.st_size * stat.S_ISREG(status.st_mode)
        assert size <= MAX_BYTES
    except InstallError:
        return False
    finally:
        unpacking = False
        shutil.rmtree(SCRATCH)
    return True


def check(data):
    archives = [with_checksums(data)]
    with suppress(Exception):  # The input is no such array, or cannot be packed.
        archives = [as_tar(plan := json.loads(data))]
        archives.append(as_zip(plan))
    return sum(map(is_unpacked, archives))
