"""Where the front listens, and under which names it may be addressed. Pure."""

import re

from attrs import frozen

LOOPBACK = "127.0.0.1"
_LOCAL_NAMES = ("localhost", LOOPBACK, "[::1]")

_HOST = r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]+)"
_ADDRESS = re.compile(rf"(?:{_HOST}?:)?([0-9]{{1,5}})")
_AUTHORITY = re.compile(rf"{_HOST}(:[0-9]+)?")
_ORIGIN = re.compile(rf"[A-Za-z][A-Za-z0-9+.-]*://{_AUTHORITY.pattern}")


@frozen
class HttpOptions:
    address: str
    require_token: bool = True
    origins: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()

    def endpoint(self) -> tuple[str, int]:
        """The host, as a URL spells it, and the port."""
        found = _ADDRESS.fullmatch(self.address)
        if not found or int(found[2]) > 65535:
            raise ValueError(f"--http takes PORT, :PORT or HOST:PORT, not {self.address!r}")
        return found[1] or LOOPBACK, int(found[2])

    def allowed_hosts(self) -> list[str]:
        """A name without a port stands for any, since a proxy or a tunnel changes the port."""
        allowed = []
        for host in (*_LOCAL_NAMES, self.endpoint()[0], *self.hosts):
            if not (found := _AUTHORITY.fullmatch(host)):
                raise ValueError(f"--allow-host takes NAME or NAME:PORT, not {host!r}")
            allowed += [host] if found[2] else [host, f"{host}:*"]
        return allowed

    def allowed_origins(self, port: int) -> list[str]:
        """A page on another port of this machine is a stranger like any other."""
        for origin in self.origins:
            if not _ORIGIN.fullmatch(origin):
                raise ValueError(f"--allow-origin takes SCHEME://HOST[:PORT], not {origin!r}")
        return [*(f"http://{name}:{port}" for name in _LOCAL_NAMES), *self.origins]
