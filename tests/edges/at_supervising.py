"""The limits in supervision.md, and of the lists in mcp.md."""

from supervisor.kernel.model.restart import RestartCause
from tests.edges.edge import limit_test
from tests.kernel.test_restart import Story


@limit_test(8, "cut to 86400")
def test_doublings_of_an_ejection(bench, size):
    (story := Story()).then(RestartCause.STUCK)
    for _ in range(size):
        assert story.crash(after=59) == "ejected"
    return None if story.wait == 300 * 2**size else f"cut to {story.wait}"


@limit_test(22, "not listed", past=27)
def test_seconds_that_a_list_waits_for_a_first_start(bench, size):
    client = bench.serve(bench.plugin(before=f"time.sleep({size})"))
    names = client.names()
    assert client.text("text = 7") == "7"
    return None if "p__run" in names else "not listed"
