"""Toolchains under the home folder work, and the rest of it stays hidden."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from supervisor import open_kernel
from supervisor.launch.toolchain import PYTHON, Toolchains
from supervisor.launch.view import FileView, system_view
from supervisor.launch.view_builder import ViewBuilder
from tests.support.workbench import SUPPORT, need, write

PUPPET = (SUPPORT / "puppet.py").read_text()
CAN_READ = """
def can_read(path):
    try:
        return open(path).read() is not None
    except OSError:
        return False
text = json.dumps([can_read(path) for path in {}])
"""


def python_under(prefix):
    """An installation that hands over to the system's Python, which it loads from its own lib."""
    need(os.path.exists("/usr/bin/python3"), "there is no /usr/bin/python3")
    write(prefix / "lib/start", 'exec /usr/bin/python3 "$@"')
    return write(prefix / "bin/python3", f'#!/bin/sh\n. "{prefix}/lib/start"', 0o755)


def pyenv(home):
    real = python_under(home / ".pyenv/versions/3.99")
    answer = f'#!/bin/sh\n[ "$PWD $1 $2" = "$HOME which python3" ] && echo "{real}"'
    manager = write(home / ".pyenv/libexec/pyenv", answer, 0o755)
    write(home / ".pyenv/shims/python3", f'#!/bin/sh\nexec "{manager}" exec python3 "$@"', 0o755)
    return [home / ".pyenv/shims"], "./puppet.py", [home / ".pyenv/version"]


def nvm(home):
    need(shutil.which("node"), "Node is not installed")
    prefix = home / ".nvm/versions/node/v99"
    write(prefix / "bin/node", f'#!/bin/sh\nFROM=nvm exec {shutil.which("node")} "$@"', 0o755)
    package = prefix / "lib/node_modules/tool"
    write(package / "node_modules/dep/puppet.py", PUPPET)
    script = (
        "#!/usr/bin/env node\nif (process.env.FROM) require('child_process')"
        ".spawnSync('/usr/bin/python3', [require.resolve('dep/puppet.py')], {stdio: 'inherit'})"
    )
    write(package / "cli.js", script, 0o755)
    (prefix / "bin/tool").symlink_to("../lib/node_modules/tool/cli.js")
    return [prefix / "bin"], "tool", [prefix / "etc/npmrc"]


def venv(home):
    folder = home / "project/.venv"
    subprocess.run([PYTHON, "-m", "venv", "--without-pip", folder], check=True)
    write(next(folder.glob("lib/*/site-packages")) / "served.py", PUPPET)
    write(folder / "bin/tool", f"#!{folder}/bin/python\nimport served", 0o755)
    return [folder / "bin"], "tool", [home / "project/.env", folder / "pip.conf"]


def uv_tool(home):
    """As `uv tool install` leaves it: a link in ~/.local/bin, a venv, and a managed Python."""
    store = home / ".local/share/uv"
    python_under(store / "python/cpython-3.99.1")
    (store / "python/cpython-3.99").symlink_to("cpython-3.99.1")
    folder = store / "tools/tool"
    write(folder / "pyvenv.cfg", f"home = {store}/python/cpython-3.99/bin\n")
    write(
        folder / "bin/tool", PUPPET.replace("/usr/bin/env python3", f"{folder}/bin/python"), 0o755
    )
    (folder / "bin/python").symlink_to(store / "python/cpython-3.99/bin/python3")
    (home / ".local/bin").mkdir()
    (home / ".local/bin/tool").symlink_to(folder / "bin/tool")
    return [home / ".local/bin"], "tool", [home / ".local/share/keyring", home / ".local/bin/other"]


@pytest.mark.parametrize("install", [pyenv, nvm, venv, uv_tool])
async def test_a_toolchain_under_home_works_without_exposing_it(bench, tier, monkeypatch, install):
    folders, command, private = install(bench.home)
    canaries = [str(write(path, "canary")) for path in (*private, bench.home / ".ssh/canary")]
    monkeypatch.setenv("PATH", ":".join([*map(str, folders), os.environ["PATH"]]))
    root = bench.plugin(servers={"s": {"command": command}})
    for sandbox in ("none", tier):
        async with open_kernel(root, sandbox=sandbox) as kernel:
            result = await kernel.call_tool("p__run", {"code": CAN_READ.format(canaries)})
        assert result.text == json.dumps([sandbox == "none"] * len(canaries))


async def test_the_real_uvx_finds_uv_and_has_a_writable_lasting_home(bench, tier, monkeypatch):
    (folder := bench.home / ".local/bin").mkdir(parents=True)
    for name in ("uv", "uvx"):
        shutil.copy(Path(sys.executable).with_name(name), folder)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    bench.configure("[restart]\nmax_failed_starts = 1")
    script = ["--offline", "--python", PYTHON, "python", "${PLUGIN_ROOT}/puppet.py"]
    root = bench.plugin(servers={"s": {"command": "uvx", "args": script}})
    async with open_kernel(root, sandbox=tier) as kernel:
        assert (await kernel.call_tool("p__run")).text == "run"
    assert list(bench.folder.glob("state/homes/p-*/.cache/uv"))
    assert not (bench.home / ".cache").exists()


def crafted_shebang(root, prefix):
    write(root / "run", f"#!{prefix}/bin/python3", 0o755)


def crafted_env(root, prefix):
    write(root / "run", f"#!/usr/bin/env -S {prefix}/bin/python3", 0o755)


def crafted_symlink(root, prefix):
    write(root / "run", f"#!{root}/bin/python", 0o755)
    (root / "bin").mkdir()
    (root / "bin/python").symlink_to(prefix / "bin/python3")
    write(root / "pyvenv.cfg", f"home = {prefix}/bin")


@pytest.mark.parametrize("craft", [crafted_shebang, crafted_env, crafted_symlink])
@pytest.mark.parametrize("on_path", [True, False])
def test_a_plugins_files_add_only_what_the_user_put_on_path(tmp_path, craft, on_path):
    root, prefix = tmp_path / "plugin", tmp_path / "home/private"
    python_under(prefix)
    craft(root, prefix)
    path = f"{root}/bin:/usr/bin" + (f":{prefix}/bin" if on_path else "")
    environ = {"HOME": str(tmp_path / "home"), "PATH": path}
    builder = ViewBuilder(Toolchains(environ, [str(root)]), system_view())
    builder.follow(str(root / "run"), trusted=False)
    assert builder.view.shows(f"{prefix}/lib/start") == on_path


@pytest.mark.parametrize("target", ["..", ".", "notes.txt", "../share/tool"])
def test_a_shebang_cannot_name_a_folder_or_a_neighbour_of_a_trusted_one(tmp_path, target):
    local = tmp_path / ".local"
    for path, mode in (("bin/notes.txt", 0o644), ("share/tool", 0o755), ("bin/tool", 0o755)):
        write(local / path, "", mode)

    def added(name):
        script = write(tmp_path / "plugin/run", f"#!{local}/bin/{name}", 0o755)
        toolchains = Toolchains(
            {"HOME": str(tmp_path), "PATH": f"{local}/bin"}, [str(script.parent)]
        )
        builder = ViewBuilder(toolchains, system_view())
        before = set(builder.view.trees)
        builder.follow(str(script), trusted=False)
        return set(builder.view.trees) - before

    assert (added("tool"), added(target)) == ({f"{local}/bin/tool"}, set())


@pytest.mark.parametrize("linked", [".local", ".local/bin"])
def test_a_crowded_prefix_stays_hidden_behind_a_symlink(tmp_path, linked):
    home, elsewhere = tmp_path / "home", tmp_path / "dotfiles"
    write(elsewhere / "bin/tool", "", 0o755)
    write(elsewhere / "share/keyring", "")
    (home / linked).parent.mkdir(parents=True)
    (home / linked).symlink_to(elsewhere / linked.removeprefix(".local").lstrip("/"))
    for user, shown in ((home, False), (tmp_path / "someone else", True)):
        builder = ViewBuilder(
            Toolchains({"HOME": str(user), "PATH": f"{home}/.local/bin"}, []), FileView()
        )
        builder.follow_name("tool")
        assert builder.view.shows(f"{elsewhere}/share/keyring") == shown


@pytest.mark.parametrize("program", ["bwrap", "sh"])
@pytest.mark.parametrize("in_plugin", [True, False])
async def test_we_run_nothing_of_a_plugins_even_from_our_own_path(
    bench, monkeypatch, program, in_plugin
):
    [shims], _, _ = pyenv(bench.home)
    manager = bench.home / ".pyenv/libexec/pyenv"
    write(manager, manager.read_text().replace("/bin/sh", "/usr/bin/env sh"), 0o755)
    root, canary = bench.plugin(), bench.folder / "canary"
    folder = (root if in_plugin else bench.folder) / ".venv/bin"
    hand_over = 'exec /bin/sh "$@"' if program == "sh" else ""
    write(folder / program, f"#!/bin/sh\n: > '{canary}'\n{hand_over}", 0o755)
    monkeypatch.setenv("PATH", f"{folder}:{shims}:{os.environ['PATH']}")
    async with open_kernel(root) as kernel:
        assert (await kernel.call_tool("p__run")).text == "run"
    assert canary.exists() != in_plugin
