"""The loop's services, as a sandboxed extension uses them. Its tool runs the model's code."""

import json

import trio

from supervisor.agent import Agent, ScriptedModel
from supervisor.agent.journal import DiskJournalStore
from tests.agent.rig import (
    assert_consistent,
    check_log,
    hosting,
    log_path,
    play,
    plugin,
    records,
    scripted_extension,
    tool,
    tool_results,
)

POWERS = ["log", "model", "fork", "park", "seam:goal", "context", "invoke"]
CALL_T = "t", {}


def run_code(code):
    """A step that has the extension evaluate `code`, and return its value."""
    return "x__do", {"code": f"call = params['call']; text = {code}"}


def json_results(result):
    return [json.loads(text) for text in tool_results(result)]


PARK = run_code("host('run/park', call=call, question='Which?', options=[{'label': 'a'}])")
FORK = run_code(
    "[host('agent/fork', call=call, task=f'Task {n}', round=n)['final'] for n in (0, 1)]"
)


async def test_the_log_the_model_the_goal_and_parking(bench):
    on = {"prompt_contributor": "answer = {'text': params['goal']}"}
    bench.configure(x=scripted_extension(bench, ["prompt_contributor"], on, powers=POWERS))
    key = "sk-0123456789abcdef"
    model = ScriptedModel(
        [
            run_code("host('log/read', offset=-2, limit=1)"),
            run_code("host('model/call', messages=[{'role': 'user', 'text': 'Well?'}])['text']"),
            "Aside.",
            run_code("host('goal/revise', goal='Lose.')"),
            PARK,
            "Done.",
        ]
    )
    model.secrets = {"KEY": key}
    async with hosting() as kernel:
        result = await Agent(kernel, model, goal="Win.").run(f"Go {key}")
        page, aside, _, parking = json_results(result)
        assert (page["start"], page["total"]) == (0, 2)
        assert [each["text"] for each in page["messages"]] == ["Go [secret KEY]"]
        assert (aside, "not available" in parking) == ("Aside.", True)
        assert model.requests[0].system.endswith("[x] Win.")
        assert model.requests[-1].system.endswith("[x] Lose.")
        assert_consistent(bench, result, model.requests)

        options = {"resume": result.id, "can_park": True, "goal": "Win."}
        parked, requests = await play(kernel, [[PARK, PARK]], "More.", **options)
        assert (parked.stop_reason, parked.goal) == ("parked", "Lose.")
        assert parked.question.options[0].label == "a"
        assert "next message" in tool_results(parked)[-2]
        assert "another question" in tool_results(parked)[-1]
        again, _ = await play(kernel, [], None, **options)
        assert (again.stop_reason, again.question) == ("parked", parked.question)
        result, more = await play(kernel, ["Done."], "a", **options)
        assert [each.text for each in result.messages[len(parked.messages) :]] == ["a", "Done."]
        assert result.question is None
        assert_consistent(bench, result, model.requests + requests + more)

        spend = run_code("host('model/call', messages=[])")
        result, _ = await play(kernel, [spend, "Done."], token_budget=1)
        assert json_results(result) == ["the run's budget is exhausted"]
        steps = [
            run_code("host('agent/fork', call=call, task='T')"),
            ["x" * 8000, spend],
            "One.",
            "Done.",
        ]
        _, requests = await play(kernel, steps, token_budget=1000)
        assert "budget is exhausted" in requests[2].messages[-1].text


async def test_a_durable_child_is_resumed_where_it_stopped(bench):
    bench.configure(x=scripted_extension(bench, powers=POWERS))
    made = []

    async def stop(*arguments):
        scope.cancel()
        await trio.sleep_forever()

    host = plugin(tools=[tool("t", lambda *_: made.append(1) or "1")])
    async with hosting(host) as kernel:
        # Its question parks the parent, and the answer is the child's.
        parked, _ = await play(kernel, [[FORK, CALL_T], CALL_T, "One.", PARK], can_park=True)
        assert (parked.stop_reason, parked.question.question, len(made)) == ("parked", "Which?", 2)
        result, requests = await play(kernel, ["Two.", "Done."], "a", resume=parked, can_park=True)
        assert (json_results(result), len(made)) == ([["One.", "Two."], 1], 2)
        assert requests[0].messages[-1].text == "a"
        assert "a" not in [each.text for each in result.messages]
        for id in (result.id, f"{result.id}/1"):
            check_log(log_path(bench, id))

        # A child whose parent has no log on disk can't park.
        result, requests = await play(
            kernel, [FORK, PARK, "One.", "Two.", "Done."], can_park=True, durable=False
        )
        assert "not available" in requests[2].messages[-1].text
        assert (json_results(result), len(requests[3].messages)) == ([["One.", "Two."]], 5)

        # Cancelling the parent ends the child, and a resume goes on with it.
        with trio.CancelScope() as scope:
            await play(kernel, [FORK, "One.", CALL_T, stop])
        id = DiskJournalStore(kernel.state).list()[0].id
        parent, child = log_path(bench, id), log_path(bench, f"{id}/1")
        assert records(child)[-1] == {"record": "end", "stop_reason": "interrupted"}
        log_texts = parent.read_text(), child.read_text()
        result, _ = await play(kernel, ["Two.", "Done."], None, resume=id)
        assert (json_results(result), len(made)) == ([["One.", "Two."]], 3)

        # As if both had been killed during the child's call.
        for path, text in zip((parent, child), log_texts, strict=True):
            path.write_text(text[: text.index('{"record":"done"')])
        for prompt in (None, "Else."):
            result, _ = await play(kernel, [], prompt, resume=id)
            assert result.stop_reason == "unknown_outcome"
            assert ("x__do" if prompt else "in a child run") in result.failure
        result, _ = await play(kernel, ["Two.", "Done."], None, resume=id, accept_unknown=True)
        assert (json_results(result), len(made)) == ([["One.", "Two."]], 3)
        check_log(parent)
        check_log(child)


async def test_the_answer_to_a_childs_question_is_never_lost(bench):
    bench.configure(x=scripted_extension(bench, powers=POWERS))
    fork = "host('agent/fork', call=call, task='T')['final']"

    async def stop(run):
        scope.cancel()
        await trio.sleep_forever()

    async with hosting(plugin(tools=[tool("t", "1")])) as kernel:
        for again, heard in ((None, "a"), ("b", "b")):
            parked, _ = await play(kernel, [run_code(fork), PARK], can_park=True)
            kernel.load(plugin("slow", begin=stop))
            with trio.CancelScope() as scope:
                await play(kernel, [], "a", resume=parked)
            kernel.unload("slow")
            asked, [request] = await play(kernel, [PARK], again, resume=parked, can_park=True)
            assert request.messages[-1].text == heard
            # As if killed before the parent had heard of the second question.
            path = log_path(bench, parked.id)
            path.write_text(path.read_text().rpartition('{"record":"parked"')[0])
            result, _ = await play(kernel, [], None, resume=parked, can_park=True)
            assert (result.stop_reason, result.question) == ("parked", asked.question)

        # This call is not made again, so its child is not there to be told.
        steps = [run_code(f"{fork}, host('tools/invoke', tool='t')"), PARK]
        parked, _ = await play(kernel, steps, can_park=True)
        _, [request] = await play(kernel, ["Done."], "a", resume=parked, accept_unknown=True)
        assert request.messages[-1].text == "a"


async def test_a_delegates_budget_binds_its_children(bench):
    bench.configure(x=scripted_extension(bench, powers=POWERS))
    spend = run_code("host('model/call', messages=[])")
    async with hosting() as kernel:
        for budget, heard in ((None, "Aside."), (1000, "budget is exhausted")):
            steps = [run_code("host('agent/fork', call=call, task='T')"), ["x" * 8000, spend]]
            model = ScriptedModel([*steps, "Aside.", "One.", "Two."])
            delegates = {"d": Agent(kernel, model, token_budget=budget)}
            steps = [run_code("host('agent/fork', call=call, task='T', agent='d')"), "Done."]
            await play(kernel, steps, delegates=delegates)
            assert heard in model.requests[-2].messages[-1].text


async def test_an_extension_that_is_down_keeps_its_saved_state(bench):
    keep = """
if params['phase'] == 'restore': hand_over(params['saved'])
else: answer = {'saved': state}
"""
    on = {"native_state_contributor": keep, "run_command_handler": "answer = {'reply': state}"}
    bench.configure(x=scripted_extension(bench, on, on))
    async with hosting() as kernel:
        steps = [run_code("hand_over(7)"), lambda _: kernel.eject("x") or "Done."]
        first, _ = await play(kernel, steps)
        # It comes back in the middle of the next run, having missed the restore.
        steps = [lambda _: kernel.restore("x") or run_code("0"), run_code("state"), "Done."]
        result, _ = await play(kernel, steps, "More.", resume=first)
        assert json_results(result)[-1] == 7
        run_options = {"resume": first, "commands": {"x": None}, "control_only": True}
        assert (await play(kernel, [], None, **run_options))[0].replies == {"x": 7}
    assert [each["state"] for each in records(log_path(bench, first.id), "saved")] == [7]


async def test_a_call_that_did_more_than_fork_is_not_made_again(bench):
    bench.configure(x=scripted_extension(bench, powers=POWERS))
    made = []
    invoke, fork = "host('tools/invoke', tool='t')", "host('agent/fork', call=call, task='T')"
    delegate = "host('agent/fork', call=call, task='T', agent='d')"

    async def stop(*arguments):
        scope.cancel()
        await trio.sleep_forever()

    async with hosting(plugin(tools=[tool("t", lambda *_: made.append(1) or "1")])) as kernel:
        delegates = {"d": Agent(kernel, ScriptedModel([CALL_T, "Done.", CALL_T, "Done."]))}
        for code, child in (
            (f"{invoke}, {fork}", [stop]),
            (f"{fork}, {invoke}, host('model/call', messages=[])", ["One.", stop]),
            (f"{delegate}, {fork}", [stop]),
        ):
            made.clear()
            with trio.CancelScope() as scope:
                await play(kernel, [run_code(code), *child], delegates=delegates)
            id = DiskJournalStore(kernel.state).list()[0].id
            result, _ = await play(kernel, lambda _: "Done.", None, resume=id, delegates=delegates)
            assert (made, "outcome is unknown" in tool_results(result)[0]) == ([1], True)
            check_log(log_path(bench, id))
        steps = [run_code(f"{invoke}, {fork}"), PARK, "One.", "Done."]
        result, requests = await play(kernel, steps, can_park=True)
        assert "not available" in requests[2].messages[-1].text


async def test_an_extension_cannot_fill_the_log_or_the_traces(bench):
    bench.configure(x=scripted_extension(bench, powers=POWERS))
    steps = [
        run_code("host('agent/fork', call=call, task='x' * 2**20)"),
        run_code("[host('goal/revise', goal=str(n)) for n in range(200)][-1]"),
        run_code("[host('tools/invoke', tool='t', arguments={'a': 1}) and 0 for _ in range(40)]"),
        "Done.",
    ]
    async with hosting() as kernel:
        result, _ = await play(kernel, steps)
    large, many, _ = json_results(result)
    assert ("over 1048576 bytes" in large, "too often" in many) == (True, True)
    assert 16 <= len(records(log_path(bench, result.id), "revised")) < 100
    assert 3 < len(result.traces) < 30


async def test_a_part_of_the_prompt_that_was_missed_is_asked_for_again(bench):
    code = "hand_over((state or 0) + 1); answer = {'text': params['goal']} if state else 'bad'"
    on = {"prompt_contributor": code}
    bench.configure(x=scripted_extension(bench, on, on, powers=POWERS))
    async with hosting() as kernel:
        _, requests = await play(kernel, [run_code("0"), run_code("0"), "Done."], goal="Win.")
    assert requests[-1].system.endswith("[x] Win.")
    assert len(bench.received("prompt_contributor", "x")) == 2
