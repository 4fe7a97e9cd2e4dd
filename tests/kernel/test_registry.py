import pytest
from msgspec import Raw

from supervisor.kernel import Call, Caller, Tool, ToolResult
from supervisor.kernel.calls import text_block
from supervisor.kernel.dispatch import AFTER_TOOL, BEFORE_TOOL, Dispatch
from supervisor.kernel.events import Events
from supervisor.kernel.registry import DEFAULT, GATE, LATE, RegistrationError, Registry


class Plugin:
    def __init__(self, name, *steps):
        self.name, self.steps = name, steps

    def register(self, registry):
        for step in self.steps:
            step(registry)


def tool(name):
    async def invoke(call):
        return ToolResult.of(text_block(call.caller.client))

    return lambda registry: registry.add_tool(Tool(name, "", "", b"{}"), invoke)


def hook(point, run, priority=DEFAULT):
    return lambda registry: registry.add_hook(point, run, priority)


def seam(name):
    return lambda registry: registry.claim(name, object())


async def call_through(*plugins):
    registry = Registry()
    for plugin in (Plugin("tools", tool("t")), *plugins):
        registry.load(plugin)
    dispatch = Dispatch(registry, Events(), lambda *_, **__: None, None)
    return await dispatch(Call("t", Raw(b"{}"), Caller("ada")))


def test_unloading_reverses_everything_that_a_plugin_registered():
    registry = Registry()
    registry.load(Plugin("a", tool("x"), hook("point", print)))
    before = registry.describe()
    extension = lambda registry: registry.add_extension(object())  # noqa: E731
    registry.load(Plugin("b", tool("y"), hook("point", print), seam("policy"), extension))
    assert registry.describe() == {
        "plugins": ["a", "b"],
        "seams": {"policy": "b"},
        "extensions": ["b"],
        "tools": {"x": "a", "y": "b"},
        "hooks": {"point": 2},
    }
    registry.unload("b")
    assert registry.describe() == before


@pytest.mark.parametrize("clash", [tool("x"), seam("model")])
def test_a_clash_names_both_plugins_and_is_rolled_back(clash):
    registry = Registry()
    registry.load(Plugin("first", clash))
    before = registry.describe()
    with pytest.raises(RegistrationError, match="first and second both"):
        registry.load(Plugin("second", tool("other"), clash))
    assert registry.describe() == before


@pytest.mark.parametrize(
    "misuse",
    [
        lambda registry: registry.load(Plugin("")),
        lambda registry: registry.load(Plugin("a")),
        lambda registry: registry.unload("b"),
        tool("ownerless"),
    ],
)
def test_nothing_is_registered_without_one_owner(misuse):
    registry = Registry()
    registry.load(Plugin("a"))
    with pytest.raises(RegistrationError):
        misuse(registry)


async def test_hooks_run_by_priority_then_by_order_and_see_the_caller():
    def appending(word):
        async def run(call, result):
            return ToolResult.of(text_block(f"{result.text} {word}"))

        return run

    priorities = {"late": LATE, "one": DEFAULT, "gate": GATE, "two": DEFAULT}
    plugins = [Plugin(name, hook(AFTER_TOOL, appending(name), p)) for name, p in priorities.items()]
    assert (await call_through(*plugins)).text == "ada gate one two late"


async def test_a_before_hook_may_refuse():
    async def refuse(call):
        return ToolResult.failure(f"not {call.tool}")

    assert (await call_through(Plugin("a", hook(BEFORE_TOOL, refuse)))).text == "not t"


@pytest.mark.parametrize(("priority", "refused"), [(DEFAULT, False), (GATE, True)])
async def test_a_failing_hook_is_skipped_but_a_failing_gate_refuses(priority, refused):
    async def broken(call):
        raise ValueError

    assert (
        await call_through(Plugin("a", hook(BEFORE_TOOL, broken, priority)))
    ).is_error == refused
