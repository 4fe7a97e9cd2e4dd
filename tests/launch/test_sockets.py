"""Unix sockets: a granted one, and a child's own. tests/hostile has the sockets that stay shut."""

import os
import socket
import tempfile
from pathlib import Path

import pytest

from supervisor import open_kernel
from supervisor.launch import RefusedError, SocketChecker
from supervisor.launch.linux import landlock, notifications
from supervisor.layout import HostPaths
from tests.support.workbench import need, run, write

SEND = "import socket; s = socket.socket(socket.AF_UNIX); s.connect({!r}); s.send(b'hello')"
OWN = """
import socket
os.chdir({})
os.umask(0o77)
server = socket.create_server('own', family=socket.AF_UNIX)
socket.socket(socket.AF_UNIX).connect('own')
server.accept()
"""


@pytest.fixture(params=[None, 1], ids=["this ABI", "ABI 1"])
def abi(request, monkeypatch):
    version = request.param or landlock.abi_version()
    monkeypatch.setattr(landlock, "abi_version", lambda: version)
    return version


@pytest.fixture
def path():
    """A place for a socket under /tmp, which the namespace tier replaces."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        yield f"{folder}/dätä base"


def listening(path):
    Path(path).unlink(missing_ok=True)
    server = socket.create_server(path, family=socket.AF_UNIX)
    os.chmod(path, 0o777)
    return server


def received(server):
    connection, _ = server.accept()
    with connection:
        return connection.recv(5)


def test_a_socket_is_reached_only_once_it_is_granted(bench, tier, account, path):
    bench.plugin()
    with listening(path) as server:
        bench.configure(p={})
        assert bench.serve("--sandbox", tier).text(SEND.format(path)) != "run"
        bench.configure(p={"unix": [path]})
        client = bench.serve("--sandbox", tier)
        # It makes itself non-dumpable, as ssh-add does.
        client.text("import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)")
        assert client.text(SEND.format(path)) == "run"
        assert received(server) == b"hello"
        assert client.text(f"text = os.stat({path!r}).st_ino") == str(os.stat(path).st_ino)


async def test_a_grant_follows_its_service_but_no_swap(bench, tier, abi, path):
    bench.plugin()
    bench.configure(p={"unix": [path]})
    async with open_kernel(sandbox=tier) as kernel:
        assert "No such file" in (await run(kernel, SEND.format(path))).text
        for _ in range(2):
            with listening(path) as server:
                assert (await run(kernel, SEND.format(path))).text == "run"
                assert received(server) == b"hello"
        os.unlink(path)
        os.symlink(f"{path}2", path)
        with listening(f"{path}2"):
            assert "Permission denied" in (await run(kernel, SEND.format(path))).text


async def test_a_socket_is_known_through_a_symlink_and_in_the_childs_home(bench, tier, path):
    (link := bench.home / "link").symlink_to(os.path.dirname(path))
    name = os.path.basename(path)
    bench.plugin()
    bench.configure(p={"unix": [link / name]})
    send = SEND.format(f"link/{name}")
    async with open_kernel(sandbox=tier) as kernel:
        with listening(path) as server:
            for home in (repr(str(bench.home)), "os.environ['HOME']"):
                assert (await run(kernel, f"os.chdir({home}); {send}")).text == "run"
                assert received(server) == b"hello"


def test_a_socket_under_run_has_both_of_its_names(bench):
    need(os.path.realpath("/var/run") == "/run", "/var/run is no symlink here")
    names = {"/run/plugsup-test/none", "/var/run/plugsup-test/none"}
    for name in names:
        checker = SocketChecker(HostPaths(str(bench.state)), {})
        assert checker._names(checker.check_unix(name), None) == names


@pytest.mark.parametrize(
    ("grant", "reason"),
    [
        ("daemon", "plugsup's own socket"),
        ("hard link", "plugsup's own socket"),
        ("runtime/plugsup/daemon.sock", "plugsup's own socket"),
        ("state/socket", "plugsup's or a plugin's own"),
        ("project/socket", "could put another socket in its place"),
        ("file", "is not a socket"),
        ("service", "is not a socket. Grant .*/service/socket$"),
        ("planted/socket", "which a plugin could have made"),
    ],
)
def test_what_cannot_be_granted(bench, monkeypatch, grant, reason):
    monkeypatch.chdir(folder := write(bench.folder / "top/file", "").parent)
    for name in ("service", "project"):
        os.mkdir(name)
    for name in ("daemon", "service/socket"):
        listening(name).close()
    os.link("daemon", "hard link")
    os.symlink("service", "planted")
    paths = HostPaths(
        f"{folder}/state", protected=(f"{folder}/daemon",), write_grants=(f"{folder}/project",)
    )
    assert SocketChecker(paths, {}).check_unix(f"{folder}/service/socket")
    with pytest.raises(RefusedError, match=reason):
        SocketChecker(paths, {}).check_unix(f"{folder}/{grant}")


async def test_a_child_uses_its_own_sockets(bench, tier, abi):
    async with open_kernel(bench.plugin(), sandbox=tier) as kernel:
        for folder in ("DATA", "os.environ['TMPDIR']"):
            reply = await run(kernel, OWN.format(folder))
            can_connect = tier == "namespace" or abi >= landlock.UNIX_SOCKET_ABI
            assert (reply.text == "run") if can_connect else ("Permission denied" in reply.text)
            assert (await run(kernel, "text = oct(os.stat('own').st_mode)")).text == "0o140700"


@pytest.mark.trials
@pytest.mark.parametrize("lacking", ["descriptors", "memory"])
async def test_where_plugsup_cannot_connect_for_a_child_only_unix_is_refused(
    bench, tier, path, monkeypatch, lacking
):
    monkeypatch.setattr(landlock, "abi_version", lambda: 5)
    read = notifications.read_memory
    if lacking == "memory":
        monkeypatch.setattr(notifications, "read_memory", lambda _, *rest: read(-1, *rest))
    else:
        monkeypatch.setattr(notifications, "_PIDFD_GETFD", -1)
    root = bench.plugin()
    bench.plugin("q")
    bench.configure(p={}, q={"unix": [path]})
    monkeypatch.chdir(root)
    with listening("socket"):
        async with open_kernel(sandbox=tier) as kernel:
            assert "`unix` cannot be granted: this host" in (await run(kernel, tool="q__run")).text
            assert (await run(kernel)).text == "run"
            assert (await run(kernel, SEND.format("socket"))).is_error
