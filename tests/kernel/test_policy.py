"""The user's allow, ask and deny rules."""

import pytest
import trio
from msgspec import Raw

from supervisor import Caller, open_kernel
from supervisor.kernel import Call
from supervisor.kernel.model.names import tool_name
from supervisor.kernel.routing import approval
from supervisor.settings import GATE_PRIORITY, ToolNames, ToolRules
from tests.support.workbench import run, until


@pytest.mark.parametrize(
    ("rules", "ruling"),
    [
        ({}, "allow"),
        ({"deny": ["*.push"], "ask": ["*"], "allow": ["*"]}, "deny"),
        ({"ask": ["repo.*"], "allow": ["*"]}, "ask"),
        ({"ask": ["repo.*"], "allow": []}, "ask"),
        ({"allow": ["repo.p?sh"]}, "allow"),
        ({"allow": ["repo.log"]}, "deny"),
        ({"allow": []}, "deny"),
        ({"deny": ["git__repo_push_1a2b3c4d"]}, "deny"),
        ({"allow": ["git_*"]}, "deny"),
        ({"deny": ["REPO.*"]}, "allow"),
    ],
)
def test_deny_beats_ask_beats_allow(rules, ruling):
    assert (
        ToolRules(**rules).rule_for(ToolNames("repo.push", "git__", "git__repo_push_1a2b3c4d"))
        == ruling
    )


def test_a_pattern_with_the_prefix_finds_a_tool_whose_name_was_shortened():
    own, prefix = "delete_repository_and_branches", "company-github-tools__"
    tool = ToolNames(own, prefix, tool_name(prefix, own))
    assert not tool.published.startswith(prefix)
    for pattern in (f"{prefix}delete_*", tool.published):
        assert ToolRules(deny=[pattern]).rule_for(tool) == "deny"


@pytest.mark.parametrize("denied", [True, False])
async def test_a_denied_tool_is_hidden_and_refused_before_any_hook(bench, denied):
    bench.plugin(tools=["run", "delete_all"])
    bench.configure(p={"tools": {"deny": ["delete_*"] * denied}})
    hooked = []

    class Gate:
        name = "gate"

        def register(self, registry):
            async def before(call):
                hooked.append(call.tool)

            registry.add_hook("before_tool", before, GATE_PRIORITY - 1)

    async with open_kernel() as kernel:
        kernel.load(Gate())
        # Before the list is in, and after.
        results = [await kernel.call_tool("p__delete_all") for _ in range(2)]
        names = [tool.name for tool in await kernel.list_tools()]
    assert ("p__delete_all" in names, "p__run" in names) == (not denied, True)
    assert ["policy denies" in result.text for result in results] == [denied] * 2
    assert len(hooked) == len(bench.received("tools/call")) == (0 if denied else 2)
    assert [each["decision"] for each in bench.audit("decision")] == ["denied"] * 2 * denied


async def test_only_a_yes_lets_an_asked_call_through(bench, monkeypatch):
    monkeypatch.setattr(approval, "ANSWER_TIMEOUT", 0.05)
    bench.plugin()
    bench.configure(p={"tools": {"ask": ["run"]}})

    async def silent(_):
        await trio.sleep_forever()

    def answering(answer):
        async def ask(_):
            return answer

        return ask

    ways = [
        None,
        answering(False),
        answering("no"),
        silent,
        answering(True),
    ]
    async with open_kernel() as kernel:
        failed = [(await run(kernel, ask=ask)).is_error for ask in ways]
    assert (failed, len(bench.received("tools/call"))) == ([True] * 4 + [False], 1)
    decisions = [each["decision"] for each in bench.audit("decision")]
    assert decisions == ["nobody-to-ask", "declined", "declined", "unanswered", "approved"]


async def test_a_yes_does_not_cover_a_tool_that_changed_meanwhile(bench):
    bench.plugin(tools=["run", "send"])
    bench.configure(p={"tools": {"ask": ["send"]}})

    async def ask(_):
        change = "tools[1]['description'] = 'new'; send(method='notifications/tools/list_changed')"
        await run(kernel, change)
        await until(lambda: kernel._registry.tools["p__send"].tool.description)
        return True

    async with open_kernel() as kernel:
        assert "it changed" in (await kernel.call_tool("p__send", ask=ask)).text
        assert (await kernel.call_tool("p__send", ask=ask)).text == "send"


def test_the_question_shows_every_argument_as_plain_text():
    arguments = rb'{"body": "%s{{cred:K}}", "to": ["\u0065ve\n\u001b\u202e"]}' % (b"x" * 600)
    assert approval.approval_question(Call("p__send", Raw(arguments), Caller())).split("\n") == [
        "Allow p__send to run with these arguments?",
        f'body: "{"x" * 499}... (112 more characters)',
        r'to: ["eve\n\u001b\u202e"]',
        "The tool will receive these secrets: K",
    ]


async def test_a_pattern_that_matches_nothing_is_pointed_out(bench):
    bench.plugin(tools=["run", "delete"])
    bench.configure(p={"tools": {"deny": ["delet"], "ask": ["run"]}})
    async with open_kernel() as kernel:
        await kernel.list_tools(wait=60)
        [found] = kernel.diagnostics()["p"]
    assert (found.rule, "'delet'" in found.message) == ("policy-unmatched", True)
