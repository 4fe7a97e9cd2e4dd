"""The read-only part of the file system that a child sees."""

import glob
import os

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
    """Where an absolute path leads, and each symlink on the way with its target, in order."""
    real, links, followed = "/", {}, 0
    ahead = path.split("/")
    while ahead:
        step = os.path.normpath(f"{real.rstrip('/')}/{ahead.pop(0)}")
        if followed < MAX_SYMLINKS and (target := _target(step)):
            links[step] = target
            followed += 1
            real = "/" if target.startswith("/") else real
            ahead[:0] = target.split("/")
        else:
            real = step
    return real, links


def _target(link: str) -> str | None:
    try:
        return os.readlink(link)
    except (OSError, ValueError):
        return None


class FileView:
    """Files and folders by their real paths, and the symlinks by which they are reached."""

    def __init__(self) -> None:
        self.trees: list[str] = []
        self.links: dict[str, str] = {}

    def add(self, path: str) -> None:
        real, links = trace_symlinks(path)
        if os.path.exists(real):
            self.links |= links
            if not self.shows(real):
                self.trees = [tree for tree in self.trees if not is_within(tree, real)] + [real]

    def add_prefix(self, prefix: str) -> None:
        for part in PREFIX_PARTS:
            self.add(os.path.join(prefix, part))

    def shows(self, real: str) -> bool:
        return enclosing_folder(real, self.trees) is not None

    def copy(self) -> "FileView":
        view = FileView()
        view.trees, view.links = self.trees.copy(), self.links.copy()
        return view


def system_view() -> FileView:
    view = FileView()
    for pattern in SYSTEM_PATTERNS:
        for path in sorted(glob.glob(pattern)):
            view.add(path)
    return view
