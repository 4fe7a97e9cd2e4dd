"""Command, cwd, environment and containment, through a running kernel."""

import json
import os
import shutil
import subprocess

import pytest

from supervisor import open_kernel
from supervisor.egress import proxy_variables
from supervisor.launch import planner
from supervisor.launch.planner import expand
from tests.support.workbench import puppet_server, until, write

ESCAPE = ("4.1", "path-escapes-plugin-root", "mcp.json")


async def evaluate(kernel, expression):
    result = await kernel.call_tool("p__run", {"code": f"text = json.dumps({expression})"})
    assert not result.is_error, result.text
    return json.loads(result.text)


async def refusal(kernel):
    await until(lambda: kernel.status()[0].state == "ejected")
    return kernel.diagnostics()["p"][-1]


def kind(diagnostic):
    return diagnostic.section, diagnostic.rule, diagnostic.origin


def test_expansion_is_one_pass_over_exactly_two_names():
    reserved = {"PLUGIN_ROOT": "/r/${PLUGIN_DATA}\\1", "PLUGIN_DATA": "/d"}
    assert expand("${PLUGIN_ROOT}:${PLUGIN_DATA}", reserved) == "/r/${PLUGIN_DATA}\\1:/d"
    literal = "${PLUGIN_ROOT_SUFFIX} $PLUGIN_ROOT ${HOME}"
    assert expand(literal, reserved) == literal


async def test_a_child_gets_its_arguments_cwd_and_a_composed_environment(bench, tier, monkeypatch):
    monkeypatch.setenv("AMBIENT", "leak")
    monkeypatch.setenv("LANG", "C.UTF-8")
    monkeypatch.setenv("USER", "pat")
    for name in ("LC_ALL", "TZ", "LOGNAME"):
        monkeypatch.delenv(name, raising=False)
    server = {
        "command": "./bin/probe token.py",
        "args": ["{}", "", "a b", "$HOME", "${PLUGIN_ROOT}"],
        "env": {"DB": "${PLUGIN_DATA}/db", "LANG": "C.utf8"},
        "cwd": "${PLUGIN_DATA}",
    }
    root = bench.plugin(servers={"s": server})
    write(root / "bin/probe token.py", (root / "puppet.py").read_text(), 0o755)
    async with open_kernel(root, sandbox=tier) as kernel:
        argv, cwd, env = await evaluate(kernel, "[sys.argv, os.getcwd(), dict(os.environ)]")
        opened = await evaluate(kernel, "sorted(os.listdir('/proc/self/fd'))")
    assert argv == [f"{root}/bin/probe token.py", "{}", "", "a b", "$HOME", str(root)]
    assert cwd == str(bench.data())
    assert env.pop("HOME").startswith(f"{bench.folder}/state/homes/p-")
    base = {"PATH", "TMPDIR", "GIT_CONFIG_NOSYSTEM"}
    base |= set(proxy_variables(1) if tier == "namespace" else ())
    assert base <= set(env)
    assert {k: v for k, v in env.items() if k not in base} == {
        "DB": f"{cwd}/db",
        "LANG": "C.utf8",
        "PLUGIN_DATA": cwd,
        "PLUGIN_ROOT": str(root),
        "USER": "pat",
    }
    assert opened == ["0", "1", "2", "3"]  # The last is the listing's own.


@pytest.mark.parametrize("inside", [True, False])
async def test_a_command_behind_two_symlinks_runs_only_if_they_end_inside(bench, inside):
    root = bench.plugin(servers={"s": {"command": "./first"}})
    outside = shutil.copy(root / "puppet.py", bench.folder)
    (root / "first").symlink_to("second")
    (root / "second").symlink_to("puppet.py" if inside else outside)
    async with open_kernel(root, sandbox="none") as kernel:
        if inside:
            assert await evaluate(kernel, "os.getcwd()") == str(root)
        else:
            assert kind(await refusal(kernel)) == ESCAPE
            assert (kernel.status()[0].restarts, bench.lines("starts")) == (0, [])


@pytest.mark.parametrize("swapped", ["command", "cwd", "root", "data"])
async def test_containment_is_checked_again_at_a_restart(bench, tier, swapped):
    root = bench.plugin(servers={"s": {"command": "./run", "cwd": "./here"}})
    (root / "run").symlink_to("puppet.py")
    (root / "here").symlink_to(".")
    outside = shutil.copytree(root, bench.folder / "outside", symlinks=True)
    async with open_kernel(root, sandbox=tier) as kernel:
        await kernel.call_tool("p__run", {"code": "os._exit(1)"})
        assert await evaluate(kernel, "starts") == 2
        path = {"command": root / "run", "cwd": root / "here", "root": root, "data": bench.data()}
        path[swapped].rename(bench.folder / "moved")
        path[swapped].symlink_to(outside / "puppet.py" if swapped == "command" else outside)
        os.kill(kernel.status()[0].pid, 9)
        assert kind(await refusal(kernel)) == ESCAPE
    assert not (outside / "starts").exists()


async def test_a_child_cannot_aim_its_next_cwd_out_of_its_data(bench, tier):
    root = bench.plugin(
        servers={"a": puppet_server(), "b": {**puppet_server(), "cwd": "${PLUGIN_DATA}/work"}}
    )
    async with open_kernel(root, sandbox=tier) as kernel:
        kernel.eject("p", "b")
        for target, runs in ((".", True), (str(bench.folder), False)):
            code = (
                f"os.symlink({target!r}, DATA + '/new'); os.rename(DATA + '/new', DATA + '/work')"
            )
            assert not (await kernel.call_tool("p__a__run", {"code": code})).is_error
            kernel.restore("p", "b")
            assert (await kernel.call_tool("p__b__run")).is_error != runs
            kernel.eject("p", "b")
        assert kind(kernel.diagnostics()["p"][-1]) == ESCAPE


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("what", ["puppet.py", "work"])
async def test_a_swap_between_the_check_and_the_launch_is_noticed(
    bench, tier, monkeypatch, what, swap
):
    bench.configure("[restart]\nmax_failed_starts = 1")
    root = bench.plugin(servers={"s": {"command": "./puppet.py", "cwd": "./work"}})
    (root / "work").mkdir()
    other = shutil.copytree(root, bench.folder / "copy")
    plan = planner.Planner.plan_server

    def plan_then_swap(*arguments):
        checked = plan(*arguments)
        if swap:
            (root / what).rename(root / "old")
            (other / what).rename(root / what)
        return checked

    monkeypatch.setattr(planner.Planner, "plan_server", plan_then_swap)
    async with open_kernel(root, sandbox=tier) as kernel:
        result = await kernel.call_tool("p__run")
    assert ("was replaced after it was checked" in result.text) == result.is_error == swap


async def test_a_bundled_binary_runs(bench, tier):
    root = bench.plugin()
    shutil.copy(shutil.which("sh"), root / "sh")
    server = {"command": "./sh", "args": ["-c", "echo from $0 >&2; exit 7", "binary"]}
    async with open_kernel(bench.plugin(servers={"s": server}), sandbox=tier) as kernel:
        assert "exit status 7. from binary" in (await refusal(kernel)).message


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "No such file or directory"),
        (lambda path: write(path, "#!/bin/sh\n"), "Permission denied"),
        (lambda path: write(path, "#!/bin/sh\r\n", 0o755), "CRLF"),
        (lambda path: write(path, "\ufeff#!/bin/sh\n", 0o755), "BOM"),
        (lambda path: write(path, "#!/usr/bin/env no-such\n", 0o755), "'no-such' is not installed"),
        (lambda path: os.mkfifo(path, 0o755), "not a regular file"),
        (lambda path: path.symlink_to(path.name), "Too many levels"),
    ],
)
async def test_a_command_that_cannot_run_is_reported_with_its_cause(bench, make, cause):
    bench.configure("[restart]\nmax_failed_starts = 1")
    root = bench.plugin(servers={"s": {"command": "./run"}})
    make(root / "run")
    async with open_kernel(root) as kernel:
        diagnostic = await refusal(kernel)
    assert (diagnostic.rule, cause in diagnostic.message) == ("connection-failure", True), (
        diagnostic.message
    )


async def test_a_plugins_variables_act_only_after_confinement(bench, tier):
    # ld.so writes this log for every program that it loads, so it shows what saw the variables.
    async def logs(sandbox):
        (folder := bench.folder / sandbox).mkdir()
        env = {"LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": f"{folder}/log"}
        root = bench.plugin(servers={"s": {**puppet_server(), "env": env}})
        async with open_kernel(root, sandbox=sandbox) as kernel:
            assert await evaluate(kernel, "os.environ['LD_DEBUG']") == "libs"
        return len(list(folder.iterdir()))

    assert (await logs("none"), await logs(tier)) == (1, 0)


def test_we_use_the_hard_limit_on_open_files_whatever_the_soft_one_was(bench):
    command = ["sh", "-c", 'ulimit -Sn 64 && exec "$@"', "sh"]
    root = bench.plugin(servers={f"s{n}": puppet_server() for n in range(8)})
    code = json.dumps({"code": "import resource; text = resource.getrlimit(7)[0]"})
    command += bench.command("call", "p__s7__run", code, "--plugin", root)
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout, "Too many" in done.stderr) == ("1024\n", False)
