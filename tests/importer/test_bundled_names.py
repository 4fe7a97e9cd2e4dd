"""A server of the user's own may have a bundled plugin's name. The two stay apart."""

import pytest

from supervisor import open_kernel
from supervisor.store import load_config
from supervisor.store.bundled import bundled_root
from tests.support.workbench import SUPPORT, run, write


def succeeds(bench, *words):
    done = bench.manage(*words)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("has_entry", [False, True])
def test_each_has_its_own_entry_and_grants(user, has_entry):
    bench, bundled = user.bench, bundled_root("memory")
    if has_entry:
        succeeds(bench, "grant", "memory", "--power", "model")
    succeeds(bench, "add", "memory", "--host", "own.example", "--", "cat")
    succeeds(bench, "grant", "memory", "--read", user.docs)
    succeeds(bench, "grant", "bundled.memory", "--power", "transcript")
    config = load_config(None)
    [own] = config.installed
    mine, theirs = config.settings_for(own), config.settings_for(bundled)
    assert (mine.hosts, mine.read, mine.powers) == (("own.example",), (str(user.docs),), ())
    earlier = ("model",) if has_entry else ()
    assert (theirs.read, theirs.powers) == ((), ("seam:memory", *earlier, "transcript"))
    assert (config.cli_name(own), config.cli_name(bundled)) == ("memory", "bundled.memory")

    succeeds(bench, "remove", "memory")
    succeeds(bench, "remove", "memory", "--purge")
    config = load_config(None)
    assert (config.settings_for(bundled), config.uninstalled) == (theirs, {})


async def test_both_run_in_one_kernel_and_the_bundled_one_keeps_its_data(bench):
    async with open_kernel(bundled=["memory"]) as kernel:
        await kernel.call_tool("learn", {"lesson": "Cats purr"})
    homes = set((bench.state / "homes").iterdir())
    script = write(bench.folder / "code/puppet.py", (SUPPORT / "puppet.py").read_text())
    succeeds(bench, "add", "memory", "--grant", "--", "python3", script)
    async with open_kernel(bundled=["memory"]) as kernel:
        assert "Cats purr" in (await kernel.call_tool("memory_recall", {"query": ""})).text
        code = "text = str(os.listdir(os.environ['PLUGIN_DATA']))"
        assert "sqlite" not in (await run(kernel, code, "memory__run")).text
        assert {child.plugin for child in kernel.status()} == {"memory", "bundled.memory"}
    assert len(set((bench.state / "homes").iterdir()) - homes) == 1


@pytest.mark.parametrize("name", ["memory", "bundled.memory"])
def test_a_strangers_plugin_takes_neither_name(bench, name):
    done = bench.manage("install", bench.plugin(name), "--yes")
    assert (done.returncode, "bundled plugin" in done.stderr) == (1, True)
