"""Programs that know of no proxy, in a real sandbox. Names and hosts are those of a MockNetwork."""

import errno
import json
import operator
import shlex
import shutil
import socket
import struct
import sys
from contextlib import asynccontextmanager

import psutil
import pytest
import trio
import trio.testing

from supervisor import open_kernel
from supervisor.egress import dialer, name_server
from supervisor.launch.linux import listeners
from supervisor.launch.linux.network import routes, sockets
from tests.egress.mocks import PUBLIC, CannedServer, MockNetwork, echo
from tests.support.workbench import eventually, need, run, until

pytestmark = pytest.mark.parametrize("tier", ["namespace"], indirect=True)

PUBLIC_6 = "2606:2800:220:1::1"
TALK = """
import errno, socket
def talk(host, port, data=b'hi'):
    try:
        with socket.create_connection((host, port), 20) as connection:
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            return connection.makefile().read()
    except socket.gaierror:
        return 'unknown'
    except OSError as error:
        return errno.errorcode[error.errno]
def serve(address, port):
    import threading
    family = socket.AF_INET6 if ':' in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family)
    def answer():
        while True:
            with listener.accept()[0] as connection:
                connection.makefile().read()
                connection.sendall(b'own')
    threading.Thread(target=answer, daemon=True).start()
"""
ECHOED, REFUSED = "hello hi bye", "ECONNREFUSED"


@pytest.fixture
def net(nursery, monkeypatch):
    """Every dialer resolves and connects in this network only, loopback included."""
    network, construct = MockNetwork(nursery), dialer.Dialer.__init__
    injected = {"resolve": network._resolve, "open_tcp": network._open_tcp}
    monkeypatch.setattr(dialer.Dialer, "__init__", lambda *given: construct(*given, **injected))
    yield network
    for each in network.sockets:
        each.close()


@pytest.fixture
def ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")


@asynccontextmanager
async def child(bench, *hosts):
    """Yields a function that evaluates an expression in a child with these grants."""
    bench.plugin()
    bench.configure(p={"hosts": list(hosts)})

    async def evaluate(expression, setup=""):
        result = await run(kernel, f"{TALK}{setup}\ntext = json.dumps({expression})")
        assert not result.is_error, result.text
        return json.loads(result.text)

    async with open_kernel() as kernel:
        yield evaluate


def refusals(bench):
    return [
        (each["host"], each["port"], each["grant"]) for each in bench.audit("connection_refused")
    ]


async def test_a_granted_name_has_its_real_address_and_only_its_ports(bench, tier, net):
    net.serve(echo, 5432), net.serve(echo, 6379), net.serve(echo, 22)
    async with child(bench, "api.test:5432", "other.test:6379", "other.test:81") as evaluate:
        look_up = "socket.getaddrinfo('api.test', 1, socket.AF_INET, flags=socket.AI_ADDRCONFIG)"
        assert await evaluate(f"{look_up}[0][4][0]") == PUBLIC
        asked = [("other.test", 6379), ("api.test", 5432), ("api.test", 22), ("other.test", 81)]
        assert await evaluate(f"[talk(*each) for each in {asked}]") == [ECHOED] * 2 + [REFUSED] * 2
    # Nothing listens on 81, which is no refusal of ours.
    assert net.dialed == [(PUBLIC, 6379), (PUBLIC, 5432), (PUBLIC, 81)]
    assert refusals(bench) == [("api.test", 22, "plugsup grant p --host api.test:22")]


async def test_node_fetches_from_a_granted_host(bench, tier, net):
    need(shutil.which("node"), "Node is not installed")
    net.serve(CannedServer(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"), 80)
    script = "fetch('http://api.test').then(r => r.text()).then(console.log)"
    # With no variables, so that a newer Node does not take the proxy.
    node = f"subprocess.check_output([shutil.which('node'), '-e', {script!r}], env={{}}, text=True)"
    async with child(bench, "api.test") as evaluate:
        assert await evaluate(node, "import shutil, subprocess") == "ok\n"


async def test_a_name_that_is_not_granted_is_unknown_and_its_refusals_lead_to_the_grant(
    bench, tier, net
):
    net.serve(echo, 5432)
    async with child(bench) as evaluate:
        assert await evaluate("talk('api.test', 5432)") == "unknown"
    assert (net.resolved, net.dialed) == ([], [])
    for expected in REFUSED, ECHOED:
        *_, (_, _, grant) = refusals(bench)
        assert bench.manage(*shlex.split(grant)[1:]).returncode == 0
        async with open_kernel() as kernel:
            assert (await run(kernel, f"{TALK}text = talk('api.test', 5432)")).text == expected
    assert refusals(bench) == [
        ("api.test", None, "plugsup grant p --host api.test"),
        ("api.test", 5432, "plugsup grant p --host api.test:5432"),
    ]


async def test_the_address_rule_holds_for_names_and_for_literal_addresses(bench, tier, net):
    net.names |= {"lan.test": ["10.0.0.5"], "nas.test": ["10.0.0.6"]}
    for address in ("10.0.0.5", "10.0.0.6", PUBLIC):
        net.serve(echo, 22, address)
    async with child(bench, "*.test:22", "10.0.0.5:20-30") as evaluate:
        hosts = ["lan.test", "10.0.0.5", "nas.test", "10.0.0.6", PUBLIC, "none.test"]
        expected = [ECHOED, ECHOED, REFUSED, REFUSED, REFUSED, "unknown"]
        assert await evaluate(f"[talk(host, 22) for host in {hosts}]") == expected
        assert await evaluate("socket.gethostbyname('nas.test')") != "10.0.0.6"
    assert net.dialed == [("10.0.0.5", 22)] * 2
    assert refusals(bench) == [
        ("nas.test", 22, "plugsup grant p --host 10.0.0.6:22"),
        ("10.0.0.6", 22, "plugsup grant p --host 10.0.0.6:22"),
        (PUBLIC, 22, f"plugsup grant p --host {PUBLIC}:22"),
    ]


async def test_ipv6_works_by_name_and_by_address(bench, tier, net, ipv6):
    net.names["six.test"] = [PUBLIC_6]
    net.serve(echo, 5432, PUBLIC_6), net.serve(echo, 5432, "fd00::5")
    async with child(bench, "six.test:5432", "[fd00::5]:5432") as evaluate:
        hosts = "[socket.gethostbyname('six.test'), 'six.test', 'fd00::5', 'fd00::6']"
        talked = await evaluate(f"[talk(host, 5432) for host in {hosts}]", "serve('::', 5432)")
        assert talked == [ECHOED, ECHOED, ECHOED, REFUSED]
    assert refusals(bench) == [("[fd00::6]", 5432, "plugsup grant p --host '[fd00::6]:5432'")]


async def test_the_childs_own_listener_and_a_granted_host_can_share_a_port(bench, tier, net):
    net.serve(echo, 3000), net.serve(echo, 3001)
    async with child(bench, "api.test:*") as evaluate:
        both = "[talk('api.test', {0}), talk('localhost', {0})]"
        assert await evaluate(both.format(3000), "serve('0.0.0.0', 3000)") == [ECHOED, "own"]
        connected_first = "held = socket.create_connection(('api.test', 3001)); serve('', 3001)"
        assert await evaluate(both.format(3001), connected_first) == [ECHOED, "own"]
    assert refusals(bench) == []


async def test_a_range_of_loopback_ports_leaves_the_child_its_own(bench, tier, net):
    async with child(bench, "localhost:3000-65535") as evaluate:
        assert await evaluate("talk('localhost', 5173)") == REFUSED
        for port in (2999, 5173, 9222):
            net.serve(echo, port, "127.0.0.1")
        net.dialed.clear()
        each_port = "[talk('127.0.0.1', port) for port in (2999, 5173, 9222)]"
        assert await evaluate(each_port, "serve('127.0.0.1', 9222)") == [REFUSED, ECHOED, "own"]
        assert net.dialed == [("127.0.0.1", 5173)]
        assert await evaluate("talk('localhost', 5173)") == ECHOED
    assert refusals(bench) == [("localhost", 2999, "plugsup grant p --host localhost:2999")]


def test_a_closed_loopback_port_is_logged_and_then_granted_by_range(bench, tier, account):
    bench.plugin()
    bench.configure(p={})
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, port = listener.getsockname()
        connect = f"import socket; socket.create_connection(('127.0.0.1', {port}), 20); text = 'ok'"
        client = bench.serve()
        assert client.call(connect)["result"]["isError"]
        eventually(lambda: refusals(bench))
        [(_, logged, grant)] = refusals(bench)
        assert (logged, grant.endswith(f" --host localhost:{port}")) == (port, True)
        bench.configure(p={"hosts": [f"localhost:{port - 1}-{port}"]})
        assert bench.serve().text(connect) == "ok"
        listener.accept()[0].close()


async def test_many_connections_and_much_data_get_through(bench, tier, net, monkeypatch):
    monkeypatch.setattr(sockets, "BATCH", 8)

    async def count(stream):
        await stream.send_all(b"x" * sum([len(data) async for data in stream]))

    net.serve(count, 9)
    async with child(bench, "api.test:9") as evaluate:
        setup = "from concurrent.futures import ThreadPoolExecutor as Pool"
        many = "list(Pool(20).map(lambda n: talk('api.test', 9, bytes(n * 20_000)), range(20)))"
        replies = await evaluate(many, setup)
    assert [reply.strip("x") or len(reply) for reply in replies] == [n * 20_000 for n in range(20)]


async def test_a_reset_is_passed_on_each_way_after_all_that_came_before_it(bench, tier, net):
    endings = []

    async def cut_short(stream):
        await stream.send_all(bytes(70_000))
        await stream.receive_some()
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    async def note_ending(stream):
        try:
            endings.append(await stream.receive_some())
        except trio.BrokenResourceError:
            endings.append("reset")

    net.serve(cut_short, 8), net.serve(note_ending, 9)
    setup = """
def read_late():
    connection, size = socket.create_connection(('api.test', 8), 20), 0
    connection.recv(1, socket.MSG_PEEK), connection.send(b'x'), time.sleep(0.1)
    try:
        while data := connection.recv(9999):
            size += len(data)
    except ConnectionResetError:
        return size
with socket.create_connection(('api.test', 9), 20) as connection:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes([1] * 4 + [0] * 4))
"""
    async with child(bench, "api.test:8-9") as evaluate:
        assert await evaluate("read_late()", setup) == 70_000
        assert await until(lambda: endings) == ["reset"]


async def test_a_child_that_dies_leaves_no_connection_descriptor_or_task(bench, tier, net):
    open_now, me = set(), psutil.Process()

    async def hold(stream):
        open_now.add(stream)
        try:
            await stream.receive_some()
        finally:
            open_now.remove(stream)

    def holdings():
        tasks = trio.lowlevel.current_statistics().tasks_living
        return me.num_fds(), tasks, len(me.children())

    net.serve(hold, 9)
    connect = "os.held = [socket.create_connection(('api.test', 9), 20) for _ in range(5)]"
    async with child(bench, "api.test:9") as evaluate:
        await evaluate("0")
        await trio.testing.wait_all_tasks_blocked()
        before = holdings()
        assert await evaluate("len(os.held)", connect) == 5
        await until(lambda: len(open_now) == 5)
        bench.plugin_processes()[0].kill()
        await until(lambda: not open_now)
        await evaluate("0")
        await until(lambda: all(map(operator.le, holdings(), before)))


def test_launches_that_overlap_share_one_helper(tier):
    me = psutil.Process()
    before = set(me.children())
    with sockets.SocketHelper(sys.executable), sockets.SocketHelper(sys.executable):
        [first] = set(me.children()) - before
        first.kill()
        eventually(lambda: first.status() == psutil.STATUS_ZOMBIE)
        with sockets.SocketHelper(sys.executable):
            [second] = set(me.children()) - before
            assert second != first
    assert set(me.children()) == before


async def test_a_source_port_can_be_used_again_at_once(bench, tier, net):
    async def greet(stream):
        await stream.send_all(b"hello")

    net.serve(greet, 9)
    setup = (
        "def greeting():\n"
        "    with socket.create_connection(('api.test', 9), 20, ('', 40000)) as connection:\n"
        "        return connection.makefile().read()"
    )
    async with child(bench, "api.test:9") as evaluate:
        assert await evaluate("[greeting(), greeting()]", setup) == ["hello"] * 2


async def test_a_long_answer_comes_by_tcp(bench, tier, net, monkeypatch):
    record = b"\xc0\x0c\0\x10\0\1\0\0\0\0\1\0\xff" + b"t" * 255
    monkeypatch.setattr(name_server, "system_records", lambda name, kind: [record] * 4)
    ask = (
        "import ctypes; reply = ctypes.create_string_buffer(4096)\n"
        "size = ctypes.CDLL(None).res_query(b'api.test', 1, 16, reply, 4096)"
    )
    async with child(bench, "api.test:27017") as evaluate:
        assert await evaluate("reply.raw[:size].count(b't' * 255)", ask) == 4


@pytest.mark.parametrize(
    ("module", "missing", "notice"),
    [
        (routes, "route_ipv4", "HTTPS_PROXY"),
        (listeners, "check_repair", "HTTPS_PROXY"),
        (routes, "drop_loopback_resets", "cls_bpf"),
    ],
)
async def test_a_host_that_lacks_a_feature_keeps_the_proxy_and_says_so(
    bench, tier, net, monkeypatch, module, missing, notice
):
    def unsupported(*_):
        raise OSError(errno.EOPNOTSUPP, "not supported")

    monkeypatch.setattr(module, missing, unsupported)
    net.serve(CannedServer(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"), 80)
    bench.plugin()
    bench.configure(p={"hosts": ["api.test", "localhost:3000-3999"]})
    fetch = (
        "import urllib.request; text = urllib.request.urlopen('http://api.test').read().decode()"
    )
    async with open_kernel() as kernel:
        with kernel.watch() as events:
            assert (await run(kernel, fetch)).text == "ok"
        assert len([event async for event in events if notice in event.message]) == 1


def test_under_watch_a_refused_name_comes_with_its_port(bench, tier):
    bench.plugin()
    bench.configure(p={})
    call = json.dumps({"code": f"{TALK}text = talk('db.invalid', 5432)"})
    report = json.loads(bench.manage("why", "p", "p__run", call, "--json").stdout)
    hosts = [each["grant"] for each in report["refused"] if each["kind"] == "host"]
    assert hosts == ["plugsup grant p --host db.invalid:5432"]
