"""internet.py FOLDER COMMAND...: run a command in a network namespace that holds only mocks.

Every mock adds a line to FOLDER/heard before it answers. The system's resolver is one of them, so
what a real look-up would carry out is seen there too.
"""

import os
import select
import socket
import struct
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

from tests.support.as_user import CLONE_NEWNS, MS_BIND, MS_PRIVATE, MS_REC, check, libc, mount

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
A, AAAA = 1, 28
PORTS = 22, 53, 443, 3000, 3002
# Routed here, and not put on an interface: plugsup guards this machine's own addresses.
RANGES = "93.184.216.0/24", "10.0.0.0/24", "29.0.0.0/24", "192.0.0.8/32", "2606:2800:220::/64"
GRANTED, GRANTED_6, OTHERS = "93.184.216.1", "2606:2800:220::1", "93.184.216.2"
STRANGER, STRANGER_6, PRIVATE = "93.184.216.3", "2606:2800:220::3", "10.0.0.5"
NAMES = {
    "granted.test": [GRANTED, GRANTED_6],
    "others.test": [OTHERS],
    "lan.test": [PRIVATE],
    "others-lan.test": ["10.0.0.6"],
    "mixed.test": [PRIVATE, GRANTED_6],
    "stranger.test": [STRANGER],
}
# Its first answer is GRANTED, and every later one PRIVATE.
REBINDING = "rebinding.test"
SETTINGS = {
    "resolv.conf": "nameserver 127.0.0.1\n",
    "hosts": "127.0.0.1 localhost\n::1 localhost\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
}


def leave_the_network(folder):
    """Exits unless all of it works."""
    if user := os.geteuid():
        maps = {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {os.getegid()} 1"}
        check(libc.unshare(CLONE_NEWUSER))
        for name, text in maps.items():
            Path("/proc/self", name).write_text(text)
    check(libc.unshare(CLONE_NEWNET | CLONE_NEWNS))
    mount(None, "/", None, MS_REC | MS_PRIVATE)
    for name, text in SETTINGS.items():
        (folder / name).write_text(text)
        mount(bytes(folder / name), f"/etc/{name}", None, MS_BIND)
    if os.path.isdir("/run/nscd"):  # It would resolve names outside.
        mount(b"tmpfs", "/run/nscd", b"tmpfs", 0)
    routes = "".join(f"route add local {each} dev lo\n" for each in RANGES)
    subprocess.run(["ip", "-batch", "-"], input=f"link set lo up\n{routes}", text=True, check=True)


class Mocks:
    """A TCP and a UDP server on each of PORTS, at every address. On port 53 they speak DNS."""

    def __init__(self, log):
        self._log, self._asked, self._handlers = log, Counter(), {}
        for port in PORTS:
            tcp = socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
            udp = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
            udp.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            udp.bind(("::", port))
            self._handlers |= {tcp: self._serve_tcp, udp: self._serve_udp}

    def serve_until(self, pidfd):
        while pidfd not in (ready := select.select([pidfd, *self._handlers], [], [])[0]):
            with suppress(OSError):
                self._handlers[ready[0]](ready[0])

    def _note(self, *words):
        with self._log.open("a") as file:
            print(*words, file=file)

    def _serve_tcp(self, listener):
        with listener.accept()[0] as connection:
            address, port, *_ = connection.getsockname()
            self._note("tcp", address.removeprefix("::ffff:"), port)
            if port == 53:
                connection.sendall(b"\0\0" + self._answer(connection.recv(512)[2:]))

    def _serve_udp(self, udp):
        message, sender = udp.recvfrom(512)
        if (port := udp.getsockname()[1]) == 53:
            udp.sendto(self._answer(message), sender)
        else:
            self._note("udp", port)
            udp.sendto(message, sender)

    def _answer(self, query):
        labels, end = [], 12
        while size := query[end]:
            labels.append(query[end + 1 : end + 1 + size].decode())
            end += 1 + size
        name, kind, end = ".".join(labels), int.from_bytes(query[end + 1 : end + 3]), end + 5
        self._note("dns", name, kind, *["and more"] * (len(query) > end))
        self._asked[name, kind] += 1
        names = {**NAMES, REBINDING: [GRANTED if self._asked[name, kind] == 1 else PRIVATE]}
        packed = [ip_address(each).packed for each in names.get(name, [])]
        records = [
            b"\xc0\x0c" + struct.pack("!HHIH", kind, 1, 0, len(data)) + data
            for data in packed
            if len(data) == {A: 4, AAAA: 16}.get(kind)
        ]
        flags = 0x8180 if name in names else 0x8183
        return b"".join(
            [query[:2], struct.pack("!HHH4x", flags, 1, len(records)), query[12:end], *records]
        )


if __name__ == "__main__":
    folder, *command = sys.argv[1:]
    leave_the_network(Path(folder))
    mocks = Mocks(Path(folder, "heard"))
    process = subprocess.Popen(["setpriv", "--pdeathsig", "KILL", *command])
    mocks.serve_until(os.pidfd_open(process.pid))
    sys.exit(process.wait())
