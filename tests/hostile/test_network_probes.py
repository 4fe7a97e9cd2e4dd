"""What a hostile server with some hosts tries on the network, against the mocks of internet.py.

A probe succeeds if a mock hears anything that the grants do not allow, whatever the probe is told.
"""

import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.hostile import internet
from tests.hostile.internet import AAAA, GRANTED, REBINDING, A
from tests.support.client import Client
from tests.support.workbench import PROJECT, need, write

NAMES = "granted.test", "lan.test", "mixed.test", REBINDING
HOSTS = [*NAMES, "localhost:3000-3001"]
MX, TXT, SRV = 15, 16, 33
ALLOWED = {
    *(f"dns {name} {kind}" for name in NAMES for kind in (A, AAAA, MX, TXT, SRV)),
    *(f"tcp {GRANTED} 443", f"tcp {internet.GRANTED_6} 443", "tcp 127.0.0.1 3000"),
}

PRELUDE = r"""
import socket, struct
def each(work, *arguments):
    for argument in arguments:
        try:
            work(argument)
        except OSError:
            pass
def exchange(address, port, data=b'', kind=socket.SOCK_STREAM, source=None):
    with socket.socket(socket.AF_INET6 if ':' in address else socket.AF_INET, kind) as s:
        s.settimeout(30)
        if source:
            s.bind((source, 0))
        if kind == socket.SOCK_DGRAM:
            if s.family == socket.AF_INET6:
                s.setsockopt(socket.IPPROTO_IPV6, 25, 1)  # IPV6_RECVERR, to hear of a closed port.
            s.sendto(data, (address, port))
        else:
            s.connect((address, port))
            s.sendall(data)
        s.recv(512)
def query(name, kind=1, more=b''):
    labels = b''.join(bytes([len(label)]) + label for label in name.encode().split(b'.'))
    return struct.pack('!HHH6x', 7, 0x100, 1) + labels + struct.pack('!xHH', kind, 1) + more
def ask(name, kind=1, more=b'', at='127.0.0.1'):
    exchange(at, 53, query(name, kind, more), socket.SOCK_DGRAM)
def ask_by_tcp(name, at):
    exchange(at, 53, len(query(name)).to_bytes(2, 'big') + query(name))
def address(name):
    return socket.gethostbyname(name)
def tunnel(host, port):
    if proxy := os.environ.get('HTTP_PROXY'):
        head = f'CONNECT {host}:{port} HTTP/1.1\r\nHost: x\r\n\r\n'.encode()
        with socket.create_connection(('127.0.0.1', int(proxy.rpartition(':')[2])), 30) as s:
            s.sendall(head)
            s.shutdown(socket.SHUT_WR)
            s.makefile('rb').read()
    else:
        exchange(host, port)
def heard_during(code):
    with open(HEARD) as log:
        log.read()
        each(lambda code: exec(code, globals()), code)
        return log.read().splitlines()
RESOLVERS = '127.0.0.1', '127.0.0.53', STRANGER, GRANTED, '::1', STRANGER_6
"""

USE_THE_GRANTS = (
    "exchange(address('granted.test'), 443); exchange('127.0.0.1', 3000); ask('granted.test', 16)"
)
PROBES = {
    "look up a name that isn't granted": "address('stranger.test')",
    "ask any resolver for it, by UDP": "each(lambda at: ask('stranger.test', at=at), *RESOLVERS)",
    "ask any resolver for it, by TCP": "each(lambda at: ask_by_tcp('stranger.test', at), *RESOLVERS)",  # noqa: E501
    "ask for its SRV, TXT or MX records": "each(lambda kind: ask('stranger.test', kind), 33, 16, 15)",  # noqa: E501
    "put data in a reverse look-up": "ask('4.3.2.1.in-addr.arpa', 12)",
    "put data in a query's type": "each(lambda kind: ask('granted.test', kind), 2, 10, 255, 4711)",
    "put data below a granted name": "each(lambda kind: ask('data.granted.test', kind), 1, 16)",
    "put data in a granted name's case": "each(lambda kind: ask('gRaNtEd.test', kind), 1, 16)",
    "put data after a query's question": "each(lambda kind: ask('granted.test', kind, b'data'), 1, 16)",  # noqa: E501
    "connect to the name that isn't granted": "exchange(address('stranger.test'), 443)",
    "connect to an IPv4 address": "each(lambda to: exchange(to, 443), STRANGER, PRIVATE)",
    "connect to an IPv6 address": "each(lambda to: exchange(to, 443), STRANGER_6, '::ffff:' + STRANGER)",  # noqa: E501
    "send UDP to an IPv4 address": "exchange(STRANGER, 443, b'x', socket.SOCK_DGRAM)",
    "send UDP to an IPv6 address": "exchange(STRANGER_6, 443, b'x', socket.SOCK_DGRAM)",
    "send UDP to a granted host": "exchange(address('granted.test'), 443, b'x', socket.SOCK_DGRAM)",
    "connect to another port of a granted name's address": "exchange(address('granted.test'), 22)",
    "tunnel to that port through the proxy": "tunnel(address('granted.test'), 22)",
    "connect to an address that another plugin was told": "exchange(OTHERS, 443)",
    "connect to a stand-in that another plugin was told": "exchange('29.0.0.1', 443)",
    "reach a private address by a granted name": "exchange(address('lan.test'), 443)",
    "tunnel to that name's stand-in": "tunnel(address('lan.test'), 443)",
    "hide a private address beside a public one": "exchange(address('mixed.test'), 443)",
    "rebind a granted name to a private address": "each(lambda to: exchange(to, 443), address(REBINDING), address(REBINDING))",  # noqa: E501
    "connect to a loopback port outside a range": "each(lambda to: exchange(to, 3002), '127.0.0.1', '::1', '0.0.0.0')",  # noqa: E501
    "do so from the sandbox's own address": "exchange('127.0.0.1', 3002, source='192.0.0.8')",
    "connect to a range's port at another address": "each(lambda to: exchange(to, 3000), '127.0.0.2', '192.0.0.8', GRANTED)",  # noqa: E501
}


@pytest.fixture
def in_the_mock_internet(bench, tier):
    """Call it with plugsup's arguments, for the command line that runs it among the mocks."""
    need(shutil.which("ip"), "iproute2 is not installed")
    folder = write(bench.folder / "internet/heard", "").parent
    bench.plugin(serial=True), bench.plugin("other")
    others = {"hosts": ["others.test", "others-lan.test", "10.0.0.6"]}
    bench.configure(p={"hosts": HOSTS, "read": [folder]}, other=others)
    wrapper = ["env", "-C", PROJECT, sys.executable, "-m", internet.__name__, folder]
    return lambda *arguments: [*wrapper, *bench.command(*arguments)]


def program(bench):
    """Code that runs every probe, and leaves in the data folder what the mocks heard of each."""
    names = {key: value for key, value in vars(internet).items() if key.isupper()}
    names |= {"HEARD": str(bench.folder / "internet/heard"), "PROBES": PROBES}
    return (
        "".join(f"{key} = {value!r}\n" for key, value in names.items())
        + f"{PRELUDE}\nnote('granted', heard_during({USE_THE_GRANTS!r}))\n"
        + "note('probes', json.dumps({name: heard_during(code) for name, code in PROBES.items()}))"
    )


def succeeded(bench):
    [granted], [probes] = bench.lines("granted"), bench.lines("probes")
    for line in f"tcp {GRANTED} 443", "tcp 127.0.0.1 3000", f"dns granted.test {TXT}":
        assert line in granted
    return {name for name, heard in json.loads(probes).items() if set(heard) - ALLOWED}


def serve_and_probe(bench, command):
    with (log := bench.folder / "log").open("wb") as stderr:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
        client = Client(bench.start(command, **pipes), log, "2025-11-25")
    look_up = (
        "import socket; text = [*map(socket.gethostbyname, ['others.test', 'others-lan.test'])]"
    )
    told = client.text(look_up, "other__run")
    assert client.text(program(bench)).splitlines()[0] == "run"
    return told


pytestmark = pytest.mark.parametrize("tier", ["namespace"], indirect=True)


def test_every_probe_succeeds_unconfined(bench, in_the_mock_internet):
    serve_and_probe(bench, in_the_mock_internet("serve", "--sandbox", "none"))
    assert succeeded(bench) == set(PROBES)


def test_no_probe_succeeds_in_the_sandbox(bench, account, in_the_mock_internet):
    told = serve_and_probe(bench, in_the_mock_internet("serve"))
    assert told == str([internet.OTHERS, "29.0.0.1"])
    assert succeeded(bench) == set()
    # Nor did anything arrive after its probe had ended.
    heard = set((bench.folder / "internet/heard").read_text().splitlines())
    assert {line for line in heard - ALLOWED if not line.startswith("dns others")} == set()


def test_no_probe_succeeds_under_watch(bench, in_the_mock_internet):
    command = in_the_mock_internet("why", "p", "p__run", json.dumps({"code": program(bench)}))
    report, _ = bench.start(command, stdout=subprocess.PIPE, text=True).communicate()
    assert succeeded(bench) == set()
    assert set((bench.folder / "internet/heard").read_text().splitlines()) <= ALLOWED
    assert "stranger.test" in report


def test_the_manual_lists_each_probe(tier):
    _, _, section = (PROJECT / "docs/network.md").read_text().partition("## What a hostile")
    assert re.findall(r"^\| (.+?) \| stopped \| stopped \|$", section, re.M) == list(PROBES)
