"""The read-only part of the file system that a child sees: its "view"."""

import glob
import os

from msgspec import Struct

from supervisor.launch.containment import enclosing_folder, is_within

# What programs need of an installation. Not its `etc` or `src`: an npmrc there holds tokens.
PREFIX_PARTS = (
    *("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share"),
    *("ssl/certs", "ssl/cacert.pem", "ssl/cert.pem", "ssl/openssl.cnf", "pyvenv.cfg"),
)

SYSTEM_PATTERNS = (
    *(f"{prefix}/{part}" for prefix in ("/usr", "/usr/local") for part in PREFIX_PARTS),
    *("/bin", "/sbin", "/lib", "/lib32", "/lib64"),
    *("/etc/ld.so.cache", "/etc/alternatives", "/etc/python3*", "/etc/mime.types"),
    *("/etc/localtime", "/etc/timezone", "/etc/os-release"),
    *("/etc/passwd", "/etc/group", "/etc/hosts", "/etc/nsswitch.conf"),
    *("/etc/ssl/certs", "/etc/ssl/openssl.cnf", "/etc/crypto-policies"),
    *("/etc/pki/ca-trust", "/etc/pki/tls/certs", "/etc/pki/tls/openssl.cnf"),
)

# For a child that resolves names itself.
RESOLVER_FILES = ("/etc/resolv.conf", "/etc/gai.conf", "/etc/services", "/etc/protocols")

MAX_SYMLINKS = 40


def trace_symlinks(path: str) -> tuple[str, dict[str, str]]:
    """Resolve an absolute path. Also return each symlink on the way, in order, with its target."""
    real, links, followed = "/", {}, 0
    remaining = path.split("/")
    while remaining:
        step = os.path.normpath(f"{real.rstrip('/')}/{remaining.pop(0)}")
        if followed < MAX_SYMLINKS and (target := _read_link(step)):
            links[step] = target
            followed += 1
            real = "/" if target.startswith("/") else real
            remaining[:0] = target.split("/")
        else:
            real = step
    return real, links


def _read_link(link: str) -> str | None:
    try:
        return os.readlink(link)
    except (OSError, ValueError):
        return None


class FileView(Struct):
    """A set of files and folders to show to a child.

    `trees` are their real paths, of which none is inside another. `links` are the symlinks by which
    they are reached, each with its target.
    """

    trees: list[str] = []
    links: dict[str, str] = {}

    def add(self, path: str) -> None:
        real, links = trace_symlinks(path)
        if os.path.exists(real):
            self.links |= links
            if not self.shows(real):
                self.trees = [tree for tree in self.trees if not is_within(tree, real)] + [real]

    def add_prefix(self, prefix: str) -> None:
        """Add the parts of an installation, such as a venv, that its programs need."""
        for part in PREFIX_PARTS:
            self.add(os.path.join(prefix, part))

    def shows(self, real: str) -> bool:
        return enclosing_folder(real, self.trees) is not None

    def copy(self) -> "FileView":
        return FileView(self.trees.copy(), self.links.copy())


def system_view() -> FileView:
    """What every child sees: the system's programs and libraries, and a few files of /etc."""
    view = FileView()
    for pattern in SYSTEM_PATTERNS:
        for path in sorted(glob.glob(pattern)):
            view.add(path)
    return view
