"""Measure how the time of `plugsup import` grows with the number of servers."""

import json
import time

from bench import fronts
from bench.calls import medians
from bench.clients import WrongReplyError
from bench.servers import FEW, MANY
from bench.testbed import Testbed


def measure_import(rounds: int) -> dict[str, float]:
    times = {"few_s": [], "many_s": []}
    for _ in range(rounds):
        times["few_s"].append(_time_import(FEW))
        times["many_s"].append(_time_import(MANY))
    return medians(times)


def _time_import(count: int) -> float:
    """Import servers that each have a secret. Trials would hide the import's own time."""
    servers = {
        f"s{number}": {
            "command": "python3",
            "args": ["-m", f"server{number}"],
            "env": {"API_TOKEN": f"token-{number:016x}"},
        }
        for number in range(count)
    }
    with Testbed() as testbed:
        (testbed.folder / ".cursor").mkdir()
        (testbed.folder / ".cursor/mcp.json").write_text(json.dumps({"mcpServers": servers}))
        fronts.plugsup(testbed, "import", "cursor", "--yes", "--grant", "--no-trial").communicate()
        seconds = time.perf_counter() - testbed.began
        listed = json.loads(fronts.plugsup(testbed, "list", "--json").communicate()[0])
    if missing := servers.keys() - {plugin["name"] for plugin in listed["plugins"]}:
        raise WrongReplyError(f"{len(missing)} of {count} servers were not imported")
    return seconds
