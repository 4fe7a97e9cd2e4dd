"""The presets, which turn on several bundled plugins in order."""

import json
import tomllib

from supervisor import open_kernel
from supervisor.store.bundled import bundled_names, expand_presets
from tests.plugins.rig import configure, play, tools
from tests.support.workbench import PROJECT, until, write

PLUGINS = PROJECT / "plugins"
PARTS = ["What the model sees", "Token cost", "Effect on the prefix cache", "Limits"]


def test_the_presets_order():
    assert expand_presets(["base"]) == ["goal", "memory"]
    assert expand_presets(["full"])[2:] == ["ask", "spill", "jobs", "repeatguard", "sessionquery"]
    assert expand_presets(["all"])[7:] == ["todo", "subagent", "finishguard", "advisor"]


def test_each_is_granted_what_it_asks_for_and_has_its_readme():
    granted = tomllib.loads((PLUGINS / "preset/preset.toml").read_text())["plugins"]
    for name in bundled_names():
        manifest = json.loads((PLUGINS / name / "plugin.json").read_text())
        asked = manifest["extensions"]["dev.plugsup"]["permissions"]
        assert asked == {"powers": granted[name]["powers"]}
        lines = (PLUGINS / name / "README.md").read_text().splitlines()
        assert [line[3:] for line in lines if line.startswith("## ")] == PARTS


async def test_goal_judges_a_finish_first_and_advisor_last(bench):
    configure(
        bench,
        goal={"options": {"lifecycle": True}},
        todo={"options": {"check_completion": True}},
        finishguard={"options": {"rules": [{"must_match": "Sir", "nudge": "Be polite."}]}},
    )
    steps = [
        ("update_plan", {"items": [{"content": "Work", "status": "pending"}]}),
        *("Hi.", "STATUS: DONE", ("update_plan", {"items": []}), "STATUS: DONE"),
        *("Sir. STATUS: DONE", '[{"text": "Thin.", "severity": "blocker"}]'),
        *("Sir, more. STATUS: DONE", "[]"),
    ]
    async with open_kernel(bundled=["advisor", "all"]) as kernel:
        result, requests = await play(kernel, steps, goal="Work.", can_park=True)
        assert not any(kernel.diagnostics().values())
    assert (result.stop_reason, result.final) == ("completed", "Sir, more. STATUS: DONE")
    judges = [message.source for message in result.messages if message.source]
    assert judges == ["goal", "todo", "finishguard", "advisor"]
    assert {"ask", "learn", "read_spill", "job_start", "session_query"} < tools(requests[0])


async def test_options_that_cannot_work_are_named(bench):
    bad = {
        "goal": ("token_budget = 5", "needs options.lifecycle"),
        "memory": ("consolidate = true", "needs powers"),
        "finishguard": ('rules = [{ nudge = "x", must_match = "(" }]', "rules[0].must_match"),
        "advisor": ('reviewers = [{ name = "a" }, { name = "a" }]', "different names"),
    }
    entries = (f"[plugins.{name}]\noptions = {{ {each} }}\n" for name, (each, _) in bad.items())
    write(bench.state / "config.toml", "[restart]\nmax_failed_starts = 1\n" + "".join(entries))
    async with open_kernel(bundled=bad) as kernel:
        await until(lambda: all(child.state == "ejected" for child in kernel.status()))
        for name, (_, message) in bad.items():
            assert message in str(kernel.diagnostics()[name])
