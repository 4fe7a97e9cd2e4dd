"""A bad option fails the start, by name. The other tests start these with good ones."""

from supervisor import open_kernel
from tests.support.workbench import until, write

BAD = {
    "spill": ("max_inline_bytes = 10", "options.max_inline_bytes must be at least 256"),
    "repeatguard": ("thresholds = [3, 3]", "options.thresholds must all differ"),
    "jobs": ("limit = 3", "options.limit is unknown"),
}


async def test_a_bad_option_is_named(bench):
    entries = (f"[plugins.{name}]\noptions = {{ {bad} }}\n" for name, (bad, _) in BAD.items())
    write(bench.state / "config.toml", "[restart]\nmax_failed_starts = 1\n" + "".join(entries))
    async with open_kernel(bundled=BAD) as kernel:
        await until(lambda: all(child.state == "ejected" for child in kernel.status()))
        for name, (_, message) in BAD.items():
            assert message in str(kernel.diagnostics()[name])
