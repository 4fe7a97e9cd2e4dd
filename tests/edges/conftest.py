"""Ends a run of the limit tests with a list of the costliest tries."""


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("passed", [])
    costs = {r.nodeid: dict(r.user_properties) for r in reports if "/edges/at_" in r.nodeid}
    for unit in ("s of CPU", "MiB"):
        for name in sorted(costs, key=lambda name: -costs[name][unit])[:5]:
            terminalreporter.write_line(f"{costs[name][unit]:7.1f} {unit}: {name}")
