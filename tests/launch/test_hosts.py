"""Hosts that lack something: a new bubblewrap, AppArmor's consent, or any namespace tier."""

import json
import os
import shutil
import socket
import subprocess

import pytest

from supervisor import open_kernel
from supervisor.launch.linux import apparmor, bubblewrap, landlock
from tests.launch.test_sandbox import without_bubblewrap
from tests.support.workbench import need, puppet_server, run, write

OLD = """for word; do case $word in --size | --ro-bind-fd | --bind-fd)
    echo "bwrap: Unknown option $word" >&2; exit 1
esac; done
exec {} "$@"
"""
SIZES = "text = [(s := os.statvfs(p)).f_blocks * s.f_frsize >> 20 for p in ('/tmp', '/dev/shm')]"
DENIED = "bwrap: setting up uid map: Permission denied"
in_namespaces = pytest.mark.parametrize("tier", ["namespace"], indirect=True)
in_landlock = pytest.mark.parametrize("tier", ["landlock"], indirect=True)


@in_namespaces
def test_an_old_bubblewrap_gives_the_same_sandbox(bench, tier, account):
    without_bubblewrap(bench, OLD.format(shutil.which("bwrap")))
    bench.plugin()
    bench.configure(p={"temp": "2M", "sandbox": tier})
    assert bench.serve().text(SIZES) == "[2, 64]"
    report = json.loads(bench.run("doctor", "--json").stdout)["tiers"][0]
    assert sum("this bwrap has no" in line for line in report["enforces"]) == 2
    assert report["limits"]["temp"] == "hard"


@in_namespaces
@pytest.mark.parametrize("is_verified", [True, False])
async def test_a_mount_by_path_that_was_swapped_is_noticed(bench, tier, monkeypatch, is_verified):
    without_bubblewrap(bench, OLD.format(shutil.which("bwrap")))
    monkeypatch.setenv("PATH", bench.env["PATH"])
    shown = write(bench.folder / "shown/file", "").parent
    private = write(bench.folder / "private/file", "canary").parent
    arguments = bubblewrap.arguments

    def swapped(*args, **options):
        words = arguments(*args, **options)
        if str(shown) in words:
            words[words.index(str(shown))] = str(private)
        return words

    monkeypatch.setattr(bubblewrap, "arguments", swapped)
    if not is_verified:
        monkeypatch.setattr("supervisor.launch.linux.spawn._identities", lambda _: {})
    bench.plugin()
    bench.configure("[restart]\nmax_failed_starts = 1", p={"read": [shown]})
    async with open_kernel(sandbox=tier) as kernel:
        reply = await run(kernel, f"text = open({str(shown / 'file')!r}).read()")
    assert ("was replaced after it was checked" if is_verified else "canary") in reply.text


def restrict(bench, monkeypatch, setting):
    monkeypatch.setattr(apparmor, "RESTRICTION", write(bench.folder / "sysctl", f"{setting}\n"))


@pytest.mark.parametrize(
    ("setting", "error"), [(0, DENIED), (1, "bwrap: No permissions to create new namespace")]
)
def test_apparmor_is_not_blamed_for_other_causes(bench, monkeypatch, setting, error):
    restrict(bench, monkeypatch, setting)
    assert apparmor.commands(error, "/usr/bin/bwrap") == ()


@pytest.fixture
def profile(bench, monkeypatch):
    """The profile that doctor's commands install, when they are pasted into a shell."""
    restrict(bench, monkeypatch, 1)
    monkeypatch.setattr(apparmor, "PROFILE_FILE", file := bench.folder / "profile")
    without_bubblewrap(bench, f"echo '{DENIED}' >&2; exit 1")
    _, script, *_ = bench.manage("doctor").stdout.partition(apparmor.REMEDY)[2].split("\n\n")
    sudo = 'sudo() { if [ "$1" = tee ]; then "$@"; else echo "$@"; fi; }\n'
    loading = subprocess.run(["sh", "-c", sudo + script], capture_output=True, text=True).stdout
    assert loading == f"apparmor_parser --replace {file}\n"
    return file


def test_doctor_prints_a_profile_for_the_bwrap_that_it_found(bench, profile):
    assert f'"{bench.folder}/bin/bwrap" flags=(unconfined) {{\n  userns,\n}}' in profile.read_text()


def test_apparmor_can_parse_the_profile(bench, profile):
    need(parser := shutil.which("apparmor_parser"), "apparmor_parser is not installed")
    folder = os.path.normpath(f"{os.path.realpath(parser)}/../../etc/apparmor.d")
    if not os.path.isdir(folder):
        folder = os.path.normpath(f"{folder}/../../../etc/apparmor.d")
    if not os.path.exists(f"{folder}/abi/4.0"):  # AppArmor 3 has no rule for user namespaces.
        profile.write_text(profile.read_text().replace("4.0", "3.0").replace("userns,", ""))
    options = "--skip-kernel-load", "--skip-cache", "--base", folder, "--Include", folder
    subprocess.run([parser, *options, profile], check=True)


@in_landlock
@pytest.mark.parametrize("has_remote", [True, False])
def test_a_remote_servers_host_leaves_local_servers_with_no_network(bench, tier, has_remote):
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        host = "{}:{}".format(*down.getsockname())
        remote = {"r": {"type": "streamable-http", "url": f"http://{host}/mcp"}}
        bench.plugin(servers={"s": puppet_server(), **(remote if has_remote else {})})
        bench.configure(p={"hosts": [host], "sandbox": tier})
        code = json.dumps({"code": "import socket; socket.socket()"})
        done = bench.run("call", "p__s__run" if has_remote else "p__run", code)
    assert ("Permission denied" if has_remote else "needs the namespace tier") in done.stdout
    assert ("its local ones get no network" in done.stderr) == has_remote


@in_landlock
def test_the_landlock_tier_shows_interfaces_and_cores_and_fakes_setsid(bench, tier):
    client = bench.serve(bench.plugin(), "--sandbox", tier)
    assert "'lo'" in client.text("import socket; text = socket.if_nameindex()")
    assert client.text("text = open('/sys/devices/system/cpu/online').read(1)") == "0"
    detach = "import subprocess; p = subprocess.Popen(['sleep', '9'], start_new_session=True)"
    assert client.text(f"{detach}; text = os.getpgid(p.pid) == os.getpgrp()") == "True"


@in_landlock
async def test_with_landlock_abi_1_files_move_between_writable_folders(bench, tier, monkeypatch):
    monkeypatch.setattr(landlock, "abi_version", lambda: 1)
    moves = """
os.chdir(DATA); os.makedirs('a/b'); open('a/b/file', 'w').close()
os.rename('a/b/', DATA + '/b')
os.link('file', 'a/link', src_dir_fd=os.open('b', os.O_PATH), follow_symlinks=False)
os.symlink(os.environ['PLUGIN_ROOT'], 'out')
"""
    root = bench.plugin()
    async with open_kernel(root, sandbox=tier) as kernel:
        assert (await run(kernel, moves)).text == "run"
        for names in (("b/file", "out/file"), ("out/mcp.json", "b/taken")):
            assert (await run(kernel, f"os.rename{names}")).is_error
    assert (bench.data() / "b/file").samefile(bench.data() / "a/link")
    assert (root / "mcp.json").exists()
