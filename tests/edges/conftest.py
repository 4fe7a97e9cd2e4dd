def pytest_terminal_summary(terminalreporter):
    """The costliest tries, if any were made."""
    reports = terminalreporter.stats.get("passed", [])
    costs = [(dict(r.user_properties), r.nodeid) for r in reports if "/edges/at_" in r.nodeid]
    for unit in ("s of CPU", "MiB"):
        for cost, name in sorted(costs, key=lambda each: -each[0][unit])[:5]:
            terminalreporter.write_line(f"{cost[unit]:7.1f} {unit}: {name}")
