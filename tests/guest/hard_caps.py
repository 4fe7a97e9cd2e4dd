"""plugsup under real systemd, with cgroup v2. Only run.sh runs these, inside its guest."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import client as clients
from tests.support import workbench
from tests.support.workbench import eventually

if not os.path.exists("/job/start"):
    pytest.skip("these start systemd units: run tests/guest/run.sh", allow_module_level=True)

TESTER = ["setpriv", "--reuid=1000", "--regid=1000", "--clear-groups"]
AS_TESTER = [*TESTER, "env", "XDG_RUNTIME_DIR=/run/user/1000"]
RUN, DELEGATE = ["systemd-run", "--quiet"], ["-p", "Delegate=yes"]
SERVICE = [*RUN, "--pipe", "--collect", "-E", "PATH", "-E", "PLUGSUP_HOME", "-E", "HOME"]
UNITS = {
    "root scope": [*RUN, "--scope"],
    "user scope": [*AS_TESTER, *RUN, "--user", "--scope"],
    "service": [*SERVICE, "-p", "User=tester"],
}

HOG = "kept = b'x' * (96 << 20); time.sleep({})"
FORKS = """
text = 0
try:
    while text < 30:
        os.fork() or (time.sleep(3), os._exit(0))
        text += 1
except BlockingIOError:
    pass
for _ in range(text): os.wait()
"""
SPIN = """
began, used = time.monotonic(), time.process_time()
while time.monotonic() < began + 4: pass
text = (time.process_time() - used) / (time.monotonic() - began)
"""
EMBEDDED = """
import trio, supervisor
async def main():
    for _ in range(2):
        async with supervisor.open_kernel() as kernel:
            await kernel.list_tools(wait=120)
            print(kernel.status()[0].limits["memory"])
trio.run(main)
input('closed\\n')
"""


@pytest.fixture(autouse=True)
def _plugins(bench, monkeypatch):
    for module in (clients, workbench):
        monkeypatch.setattr(module, "TIMEOUT", 180)
    subprocess.run(["systemctl", "start", "user@1000"], check=True)
    for folder in bench.folder.parents[:2]:
        folder.chmod(0o755)
    bench.plugin("p"), bench.plugin("roomy")
    slow = {"start_timeout": 120, "call_timeout": 120}
    bench.configure(p={"memory": "64M", "processes": 12, "cpu": 0.3, **slow}, roomy=slow)


def serve(bench, unit, options, tier="namespace", wrapper=()):
    if unit != "root scope":
        subprocess.run(["chown", "-R", "tester:", bench.folder], check=True)
    bench.as_account = lambda *command: [*UNITS[unit], *options, *wrapper, *command]
    bench.may_fork = False
    client = bench.serve("--sandbox", tier)
    for tool in ("p__run", "roomy__run"):
        eventually(lambda: tool in client.names())  # noqa: B023
    return client


def cgroup_of(process):
    line = Path(f"/proc/{process.pid}/cgroup").read_text()
    return Path("/sys/fs/cgroup" + line.strip().removeprefix("0::"))


def below(cgroup):
    return sorted(path.name for path in cgroup.iterdir() if path.is_dir())


@pytest.mark.parametrize(
    ("unit", "sandbox"),
    [("root scope", "namespace"), ("user scope", "namespace"), ("service", "landlock")],
)
def test_a_delegated_unit_has_hard_caps(bench, unit, sandbox):
    client = serve(bench, unit, DELEGATE, sandbox)
    (root,) = {cgroup_of(child).parent for child in bench.plugin_processes()}
    before = below(root)
    assert len(before) == 3

    verdict = client.text(HOG.format(30))
    assert "out of memory" in verdict
    assert "64M (a hard cap)" in verdict
    assert client.text(HOG.format(0), "roomy__run") == "run"
    # The puppet has two threads.
    assert (client.text(FORKS), client.text(FORKS, "roomy__run")) == ("10", "30")
    capped, free = float(client.text(SPIN)), float(client.text(SPIN, "roomy__run"))
    print(f"cores used: {capped:.2f} under cpu = 0.3, {free:.2f} under the default")
    assert capped < 0.35 < free

    eventually(lambda: len(below(root)) == 3 and below(root) != before)
    assert client.close() == 0
    eventually(lambda: not root.exists())


@pytest.mark.parametrize(
    ("unit", "options", "wrapper"),
    [
        ("root scope", [], []),
        ("user scope", [], []),
        ("root scope", DELEGATE, ["timeout", "600"]),
    ],
    ids=["root", "user", "shared with a stranger"],
)
def test_any_other_unit_is_left_alone(bench, unit, options, wrapper):
    client = serve(bench, unit, options, wrapper=wrapper)
    (cgroup,) = {cgroup_of(child) for child in bench.plugin_processes()}
    assert cgroup == cgroup_of(client.process)
    assert below(cgroup) == []
    assert (cgroup / "cgroup.subtree_control").read_text().strip() == ""
    assert "over memory = 64M (a soft cap)" in client.text(HOG.format(60))


def test_kernels_leave_no_cgroup_behind_and_clear_away_those_of_a_dead_one(bench):
    own = "/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)"
    script = f'mkdir {own}/plugsup-dead-0; exec "$@"'
    python = [sys.executable, "-c", EMBEDDED]
    command = [*UNITS["root scope"], *DELEGATE, "sh", "-c", script, "sh", *python]
    process = bench.start(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert [process.stdout.readline() for _ in range(2)] == ["hard\n"] * 2
    assert process.stdout.readline() == "closed\n"
    assert below(cgroup_of(process).parent) == ["plugsup"]
