"""The HTTP front's options: where it listens, and which hosts and origins it accepts."""

import re

from msgspec import Struct

LOOPBACK = "127.0.0.1"
_LOCAL_NAMES = ("localhost", LOOPBACK, "[::1]")

_HOST = r"(?P<host>\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]+)"
_ADDRESS = re.compile(rf"(?:{_HOST}?:)?(?P<port>[0-9]{{1,5}})")
_AUTHORITY = re.compile(rf"{_HOST}(?P<port>:[0-9]+)?")
_ORIGIN = re.compile(rf"[A-Za-z][A-Za-z0-9+.-]*://{_AUTHORITY.pattern}")


class HttpOptions(Struct, frozen=True):
    """The options --http, --no-auth, --allow-origin and --allow-host, checked on use."""

    address: str
    require_token: bool = True
    origins: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()

    def endpoint(self) -> tuple[str, int]:
        """The host, as a URL spells it, and the port."""
        match = _ADDRESS.fullmatch(self.address)
        if not match or int(match["port"]) > 65535:
            raise ValueError(f"--http takes PORT, :PORT or HOST:PORT, not {self.address!r}")
        return match["host"] or LOOPBACK, int(match["port"])

    def allowed_hosts(self) -> list[str]:
        """The accepted Host headers. A name alone has any port, as a proxy changes the port."""
        listening_host, _ = self.endpoint()
        allowed = []
        for host in (*_LOCAL_NAMES, listening_host, *self.hosts):
            if not (match := _AUTHORITY.fullmatch(host)):
                raise ValueError(f"--allow-host takes NAME or NAME:PORT, not {host!r}")
            allowed += [host] if match["port"] else [host, f"{host}:*"]
        return allowed

    def allowed_origins(self, port: int) -> list[str]:
        """The accepted origins. A page on another port of this machine is not among them."""
        for origin in self.origins:
            if not _ORIGIN.fullmatch(origin):
                raise ValueError(f"--allow-origin takes SCHEME://HOST[:PORT], not {origin!r}")
        return [*(f"http://{name}:{port}" for name in _LOCAL_NAMES), *self.origins]
