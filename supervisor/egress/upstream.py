"""Choose the user's own proxy for a host, by the usual variables."""

from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_network
from urllib.parse import unquote_to_bytes, urlsplit

from msgspec import Struct

from supervisor.egress.hosts import Host, format_host, parse_host


class UpstreamError(OSError):
    """The user's proxy cannot be used.

    The message holds neither the proxy's address nor its login, so a child may read it.
    """


class UpstreamProxy(Struct, frozen=True):
    """A proxy of the user's. `login` holds the headers that log in to it, if any."""

    host: Host
    port: int
    tls: bool
    login: tuple[tuple[bytes, bytes], ...]

    __repr__ = object.__repr__  # `login` holds a password.


def choose_upstream(
    environ: Mapping[str, str], host: Host, port: int, *, secure: bool
) -> UpstreamProxy | None:
    """The proxy to use, or None for a direct connection. Raises UpstreamError for a bad one."""
    exempt = (environ.get("no_proxy") or environ.get("NO_PROXY", "")).lower()
    if any(_exempts(item, host, port) for item in exempt.replace(",", " ").split()):
        return None
    specific = "https_proxy" if secure else "http_proxy"
    for name in (specific, specific.upper(), "all_proxy", "ALL_PROXY"):
        if url := environ.get(name, "").strip():
            return _parse(name, url if "://" in url else f"http://{url}")
    return None


def _parse(variable: str, url: str) -> UpstreamProxy:
    if not url.lower().startswith(("http://", "https://")):
        raise UpstreamError(
            f"{variable} names a kind of proxy that plugsup can't use; give an http:// or https://"
            " one, or list the host in no_proxy"
        )
    try:
        parts = urlsplit(url)
        host, port = parse_host(parts.hostname or ""), parts.port
        secret = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    except ValueError:
        host = None
    # After a raw "/" in a password, the user name would be taken for the host.
    if host is None or url.count("@") != parts.netloc.count("@"):
        raise UpstreamError(
            f"{variable} is malformed; write http://[USER:PASSWORD@]HOST:PORT, percent-encoded"
        )
    tls = parts.scheme == "https"
    login = ((b"Proxy-Authorization", b"Basic " + b64encode(secret)),)
    return UpstreamProxy(host, port or (443 if tls else 80), tls, login if "@" in url else ())


def _exempts(item: str, host: Host, port: int) -> bool:
    """Whether one item of no_proxy matches the host."""
    if item == "*":
        return True
    if isinstance(host, str):
        suffix = item.removesuffix(f":{port}").lstrip("*").strip(".")
        return f".{host}".endswith(f".{suffix}")
    with suppress(ValueError):
        return host in ip_network(item, strict=False)
    return item in (format_host(host), f"{format_host(host)}:{port}")
