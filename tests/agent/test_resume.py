"""Resuming a run from its log, after a kill, a cancellation or a finish."""

import json
import os
import shutil
import stat
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import trio

from supervisor.agent import Agent, ScriptedModel
from supervisor.agent.journal import DiskJournalStore, MemoryJournal, _FileJournal
from supervisor.extproto import messages as m
from tests.agent.rig import (
    assert_consistent,
    check_log,
    hosting,
    log_path,
    play,
    plugin,
    records,
    tool,
    tool_results,
)

CALL_T = "t", {}


def counting_plugin(name="host", **more):
    """A plugin that counts calls, saves the count as its state, and reports it on a command."""
    held = {}

    def keep(saving):
        if saving.phase == "restore":
            held["count"] = saving.saved or 0
        return m.Saved(held["count"])

    return plugin(
        name,
        begin=lambda run: held.update(count=0),
        tool_interceptor=lambda done: held.update(count=held["count"] + 1),
        native_state_contributor=keep,
        run_command_handler=lambda asked: m.CommandReply([asked.command, held["count"]]),
        **more,
    )


async def test_a_kill_at_any_line_repeats_no_effect(bench, monkeypatch):
    """Each prefix of a log, with a torn line after it, is what some SIGKILL would leave."""
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    monkeypatch.setattr(os, "fdatasync", lambda fd: None)
    made = []

    def effect(arguments, meta):
        return made.append(meta["dev.plugsup/idempotency_key"]) or "ok"

    def decide(request):
        said = sum(each.role == "assistant" for each in request.messages)
        return [[CALL_T, ("p", {}), ("p", {})], "Done?", CALL_T, "Done."][said]

    def judge(finish):
        return m.Reopening(("Sure?",) if finish.final == "Done?" else ())

    host = counting_plugin(
        tools=[tool("t", effect), tool("p", effect, parallel=True)], stop_interceptor=judge
    )
    async with hosting(host) as kernel:
        complete, _ = await play(kernel, decide)
        path, refusals = log_path(bench, complete.id), 0
        lines, keys = path.read_bytes().splitlines(keepends=True), made.copy()
        for kept in range(3, len(lines)):
            path.write_bytes(b"".join(lines[:kept]))
            kinds = Counter(each["record"] for each in records(path))
            path.write_bytes(b"".join(lines[:kept]) + lines[kept][:-1])
            made.clear()
            result, _ = await play(kernel, decide, None, resume=complete.id)
            assert (result.stop_reason == "unknown_outcome") == (kinds["start"] > kinds["done"])
            if result.stop_reason == "unknown_outcome":
                refusals += 1
                assert (made, path.read_bytes()) == ([], b"".join(lines[:kept]))
                assert any(each.call_id in result.failure for each in complete.traces)
                result, _ = await play(
                    kernel, decide, None, resume=complete.id, accept_unknown=True
                )
                assert any("outcome is unknown" in each for each in tool_results(result))
            assert (result.stop_reason, result.final) == ("completed", "Done.")
            assert len(made) == len(set(made) & set(keys)) == 4 - kinds["start"]
            assert path.read_bytes().startswith(b"".join(lines[:kept]))
            check_log(path)
    assert refusals >= 4


async def test_a_cancelled_call_is_not_repeated_and_a_new_prompt_drops_those_not_made(bench):
    async def stop(arguments, meta):
        scope.cancel()
        await trio.sleep_forever()

    async with hosting(plugin(tools=[tool("t"), tool("stop", stop)])) as kernel:
        for prompt, last in ((None, "ok"), ("Leave it.", "was not made.")):
            with trio.CancelScope() as scope:
                await play(kernel, [[CALL_T, ("stop", {}), CALL_T]])
            stored = DiskJournalStore(kernel.state).list()[0]
            assert (stored.task, stored.stop_reason) == ("Go.", "interrupted")
            result, _ = await play(kernel, ["Done."], prompt, resume=stored.id)
            first, cancelled, third = tool_results(result)
            assert (first, "outcome is unknown" in cancelled) == ("ok", True)
            assert third.endswith(last)
            check_log(log_path(bench, stored.id))


async def test_a_resumes_prompt_outlasts_a_stop_before_the_plugins_have_begun(bench):
    async def stop(*arguments):
        scope.cancel()
        await trio.sleep_forever()

    async with hosting(plugin(tools=[tool("t"), tool("stop", stop)])) as kernel:
        with trio.CancelScope() as scope:
            await play(kernel, [[("stop", {}), CALL_T]])
        id = DiskJournalStore(kernel.state).list()[0].id
        kernel.load(plugin("slow", begin=stop))
        with trio.CancelScope() as scope:
            await play(kernel, [], "Leave it.", resume=id)
        kernel.unload("slow")
        result, [request] = await play(kernel, ["Done."], None, resume=id)
    assert request.messages[-1].text == "Leave it."
    assert tool_results(result)[-1].endswith("was not made.")
    check_log(log_path(bench, id))


async def test_a_runs_folder_may_be_deleted_even_while_it_runs(bench):
    def delete(*arguments):
        shutil.rmtree(log_path(bench, DiskJournalStore(kernel.state).list()[0].id).parent)
        return "ok"

    async with hosting(plugin(tools=[tool("t"), tool("delete", delete)])) as kernel:
        other, _ = await play(kernel, ["One."])
        os.utime(log_path(bench, other.id), (0, 0))
        deleted, _ = await play(kernel, [("delete", {}), CALL_T, "Done."])
        assert (deleted.final, tool_results(deleted)) == ("Done.", ["ok", "ok"])
        assert "there is no run" in (await play(kernel, [], None, resume=deleted))[0].failure
        assert (await play(kernel, ["Two."], "More.", resume=other))[0].final == "Two."
    assert [each.name for each in (bench.state / "runs").iterdir()] == [other.id]


async def test_state_prompt_and_goal_survive_and_commands_need_no_model(bench):
    for durable in (True, False):
        async with hosting(counting_plugin("b", tools=[tool("t")]), counting_plugin("a")) as kernel:
            options = {"system": "Hi.", "goal": "Win.", "durable": durable}
            first, requests = await play(kernel, [CALL_T, CALL_T, "Done."], **options)
            assert bool(first.id) == durable
            run_options = {"resume": first, "commands": {"b": 2, "a": 1}, "control_only": True}
            result, asked = await play(kernel, [], None, **run_options)
            assert (result.stop_reason, asked) == ("controlled", [])
            assert list(result.replies.items()) == [("a", [1, 2]), ("b", [2, 2])]
            result, asked = await play(kernel, [], None, resume=result)
            assert (result.stop_reason, result.final, asked) == ("completed", "Done.", [])
            failed, _ = await play(kernel, [], None, resume=result, commands={"c": 1})
            assert "no plugin named 'c'" in failed.failure
            result, more = await play(kernel, ["Again."], "More.", resume=result)
            assert (more[0].system, result.goal) == (requests[0].system, "Win.")
            assert [each.text for each in result.messages[-3:]] == ["Done.", "More.", "Again."]
        if durable:
            assert_consistent(bench, result, requests + more)
    assert len(list((bench.state / "runs").iterdir())) == 1


async def test_a_finalizers_error_prevents_the_last_checkpoint(bench):
    state = []

    def finalize(outcome):
        state.append("final")
        return m.Objection("no" if outcome.final == "Bad." else "")

    host = plugin(run_finalizer=finalize, native_state_contributor=lambda _: m.Saved(state))
    async with hosting(host) as kernel:
        for answer, last in (("Bad.", []), ("Good.", ["final"])):
            state.clear()
            result, _ = await play(kernel, [answer])
            assert bool(result.failure) == (not last)
            assert records(log_path(bench, result.id), "saved")[-1]["state"] == last


async def test_a_resume_is_refused_for_a_busy_missing_or_unreadable_log_or_another_model(bench):
    async def meanwhile(request):
        [stored] = DiskJournalStore(kernel.state).list()
        return f"{stored.stop_reason}: {await failure(stored.id)}"

    async def failure(id, name="scripted"):
        result = await Agent(kernel, ScriptedModel(["Yes."], name)).run("More.", resume=id)
        return result.failure

    async with hosting() as kernel:
        result, _ = await play(kernel, [meanwhile])
        assert result.final.startswith(f"running: run {result.id} is under way")
        path = log_path(bench, result.id)
        modes = [stat.S_IMODE(each.stat().st_mode) for each in (path, *path.parents[:2])]
        assert modes == [0o600, 0o700, 0o700]
        for id in ("0" * 12, f"../runs/{result.id}", "", "\0"):
            assert "there is no run" in await failure(id)
        assert "was with scripted" in await failure(result.id, "other")
        good = path.read_text()
        path.write_text(good.replace('"version":1', '"version":2'))
        assert "has format 2" in await failure(result.id)
        path.write_text(good.replace('"said"', "said", 1))
        assert "line 3 of the log" in await failure(result.id)
        path.write_text(good)
        assert not await failure(result.id)


async def test_no_call_is_made_that_the_log_cannot_record(bench, monkeypatch):
    def full(self):
        raise OSError(28, "No space left on device")

    made = []
    async with hosting(plugin(tools=[tool("t", lambda *_: made.append(1) or "ok")])) as kernel:
        await play(kernel, [CALL_T, "Done."])
        monkeypatch.setattr(_FileJournal, "_sync", full)
        result, _ = await play(kernel, [CALL_T, "Done."])
    assert (made, result.stop_reason) == ([1], "failed")
    assert "No space left" in result.failure


async def test_the_session_seam_takes_the_place_of_the_disk(bench):
    logs = {}

    @contextmanager
    def open_log(id, create):
        yield logs.setdefault(id, MemoryJournal())

    async with hosting(plugin(seams={"session": SimpleNamespace(open=open_log)})) as kernel:
        first, _ = await play(kernel, ["One."])
        result, _ = await play(kernel, ["Two."], "More.", resume=first.id)
    assert len(result.messages) == 4
    assert json.loads(logs[first.id].lines[0])["version"] == 1
    assert not (bench.state / "runs").exists()
