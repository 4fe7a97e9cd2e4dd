"""Private copies of a plugin's folder."""

import json

from supervisor.embed import open_kernel
from supervisor.packages import delete_packages
from tests.support.workbench import run, write

INSTALLS = "open(os.environ['PLUGIN_ROOT'] + '/installed', 'a').write('x')"
COUNT = "text = open('installed').read()"


async def test_a_private_copy_lasts_until_the_plugin_changes(bench, tier):
    root = bench.plugin(before=INSTALLS)
    secret = write(bench.home / "secret", "word")
    (root / "link").symlink_to(secret)
    bench.configure(p={"sandbox": tier, "private_copy": True})
    for expected, change in (("x", False), ("xx", True), ("x", False)):
        async with open_kernel() as kernel:
            assert (await run(kernel, COUNT)).text == expected
            assert (await run(kernel, "open('link')")).is_error
        if change:
            write(root / "new", "")
    assert not (root / "installed").exists()
    assert len(list(bench.state.glob("copies/*/*/tree"))) == 1
    delete_packages(str(bench.state), str(root))
    assert not list(bench.state.glob("copies/*"))


def test_a_death_on_a_read_only_root_names_the_grant(bench):
    bench.plugin(before=INSTALLS)
    bench.configure(p={})
    assert "plugsup grant p --private-copy" in bench.run("call", "p__run").stderr
    assert json.loads(bench.manage("grant", "p", "--private-copy", "--json").stdout)["private_copy"]
    assert bench.run("call", "p__run").stdout == "run\n"


async def test_the_copy_counts_towards_the_quota_and_cannot_lead_a_launch_outside(bench):
    root = bench.plugin(servers={"s": {"command": "./puppet.py"}})
    (root / "puppet.py").chmod(0o755)
    outside = write(bench.home / "tool", "#!/bin/sh", 0o755)
    bench.configure(p={"private_copy": True, "disk": "1M"})
    async with open_kernel() as kernel:
        assert (await run(kernel)).text == "run"
    (copy,) = bench.state.glob("copies/*/*/tree")

    async def refusal():
        async with open_kernel() as kernel:
            assert (await run(kernel)).is_error
            return kernel.diagnostics()["p"][-1].rule

    big = write(copy / "big", "x" * 2**21)
    assert await refusal() == "over-quota"
    big.unlink()
    (copy / "puppet.py").unlink()
    (copy / "puppet.py").symlink_to(outside)
    assert await refusal() == "path-escapes-plugin-root"
