"""Lead a child's resolver to plugsup's name server, and take its queries by UDP."""

import re
import socket
from contextlib import suppress
from ipaddress import IPv4Address

import trio

from supervisor.bugs import log_bug
from supervisor.egress.dialer import Dialer
from supervisor.egress.serving import Pace
from supervisor.launch.linux.network.routes import DNS_PORT
from supervisor.launch.linux.network.segments import IP_PKTINFO, act_for_any_address, sent_from

MAX_QUERIES = 32
HOSTS_FILE = "/etc/hosts"

_OWN_NAMES = b"127.0.0.1 localhost\n::1 localhost ip6-localhost\n127.0.0.1 plugsup\n"
_LOOPBACK_LINE = re.compile(rb"^[ \t]*((?:127\.[0-9.]+|::1)[ \t][^#\n]*)", re.MULTILINE)


def resolver_files() -> dict[str, bytes]:
    """A child's files in place of the host's, whose names would bypass the name server.

    It keeps the user's names for the loopback. They are reached by the grant of a loopback port.
    """
    aliases = []
    with suppress(OSError), open(HOSTS_FILE, "rb") as file:
        aliases = _LOOPBACK_LINE.findall(file.read())
    return {
        "/etc/resolv.conf": b"nameserver 127.0.0.1\n",
        "/etc/hosts": _OWN_NAMES + b"".join(line + b"\n" for line in aliases),
        "/etc/nsswitch.conf": b"passwd: files\ngroup: files\nhosts: files dns\n",
    }


def bind_name_server(udp: socket.socket) -> None:
    """Take queries for every address: a child may see the host's resolv.conf, or have its own."""
    udp.setblocking(False)
    act_for_any_address(udp)
    udp.setsockopt(socket.IPPROTO_IP, IP_PKTINFO, 1)
    udp.bind(("0.0.0.0", DNS_PORT))


async def serve_queries(dialer: Dialer, udp: socket.socket) -> None:
    """Serve until cancelled. Past MAX_QUERIES at a time, queries wait in the socket's buffer."""
    slots, pace = trio.Semaphore(MAX_QUERIES), Pace()

    async def serve_query() -> None:
        # Only now, since most children never look a name up.
        from supervisor.egress.name_server import UDP_BYTES, answer

        try:
            with suppress(OSError):
                query, [(_, _, packet_info)], _, child = udp.recvmsg(UDP_BYTES, 64)
                asked = IPv4Address(packet_info[-4:])
                if reply := await answer(dialer, query, UDP_BYTES):
                    udp.sendmsg([reply], [sent_from(asked)], 0, child)
        except Exception as error:
            log_bug("the name server", error)
        finally:
            slots.release()

    async with trio.open_nursery() as nursery:
        while True:
            await trio.lowlevel.wait_readable(udp)
            await slots.acquire()
            nursery.start_soon(serve_query)
            await pace.step()
