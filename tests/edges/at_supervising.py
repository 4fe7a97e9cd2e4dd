"""supervision.md and sharing.md."""

from contextlib import ExitStack

from supervisor import Caller, open_kernel
from supervisor.kernel import family
from supervisor.kernel.restart import Cause
from tests.edges.edge import edge
from tests.kernel.test_restart import Story


@edge(8, "cut to 86400")
def test_doublings_of_an_ejection(bench, size):
    (story := Story()).then(Cause.REFUSED)
    for _ in range(size):
        assert story.crash(after=59) == "ejected"
    return None if story.wait == 300 * 2**size else f"cut to {story.wait}"


@edge(3, "already runs 3 children")
async def test_children_lowered_to_3(bench, size):
    family.MAX_CHILDREN = 3
    bench.plugin()
    bench.configure(p={"scope": "session"})
    async with open_kernel() as kernel:
        with ExitStack() as sessions:
            for n in range(size):
                sessions.enter_context(kernel.session(caller := Caller(f"c{n}", f"s{n}")))
                result = await kernel.call_tool("p__run", {}, caller=caller)
    return result.text if result.is_error else None


@edge(2, "not listed", past=7)
def test_seconds_that_a_list_waits_for_a_first_start(bench, size):
    client = bench.serve(bench.plugin(before=f"time.sleep({size})"))
    names = client.names()
    assert client.text("text = 7") == "7"
    return None if names else "not listed"
