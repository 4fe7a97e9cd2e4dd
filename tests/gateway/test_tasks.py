"""Tasks, for a child and a client of each era."""

import json

import psutil
import pytest

from tests.daemon.conftest import Daemon
from tests.support.client import MODERN, text_of
from tests.support.workbench import eventually

LEGACY = "2025-11-25"
TASKS, RELATED = "io.modelcontextprotocol/tasks", "io.modelcontextprotocol/related-task"
ABLE = {"elicitation": {}, "extensions": {TASKS: {}}}

# The child's one task. A call's code may change `job`.
JOB = """
job = {'status': 'working', 'text': 'done'}
FORM = {'message': 'Name?', 'requestedSchema': {'type': 'object'}}
MARK = {'io.modelcontextprotocol/related-task': {'taskId': 'own'}}
def state():
    return {'taskId': 'own', 'status': job['status'], 'statusMessage': job['text'],
            'pollInterval': 1, 'pollIntervalMs': 1}
def outcome():
    return {'content': [{'type': 'text', 'text': job['text']}], '_meta': MARK}
def ask_and_finish(request_id):
    send(id='q', method='elicitation/create', params={**FORM, '_meta': MARK})
    while 'q' not in answers: time.sleep(0.005)
    job['text'] = answers['q']['result']['content']['name']
    send(id=request_id, result=outcome())
"""
CHILDREN = {
    "legacy": {
        "capabilities": {"tools": {}, "tasks": {"requests": {"tools": {"call": {}}}}},
        "on": {
            "tools/call": "assert 'task' in params; result = {'task': state()}\n"
            "exec(params['arguments']['code'])",
            "tasks/get": "result = state()",
            "tasks/result": "result = outcome()\nif job['status'] == 'input_required':\n"
            "    result = None; _thread.start_new_thread(ask_and_finish, (id,))",
            "tasks/cancel": "result = state()",
        },
    },
    "modern": {
        "capabilities": {"tools": {}, "extensions": {TASKS: {}}},
        "on": {
            "tools/call": f"assert {TASKS!r} in str(params['_meta'])\n"
            "result = {**state(), 'resultType': 'task'}; exec(params['arguments']['code'])",
            "tasks/get": "question = {'method': 'elicitation/create', 'params': FORM}\n"
            "result = {**state(), 'result': outcome(), 'inputRequests': {'q': question}}",
            "tasks/update": "name = params['inputResponses']['q']['content']['name']\n"
            "job.update(status='completed', text=name); result = {}",
            "tasks/cancel": "result = {}",
        },
    },
}
FINISH, ASK = "job['status'] = 'completed'", "job['status'] = 'input_required'"
NAME = {"action": "accept", "content": {"name": "Ada"}}


def child(bench, era):
    tool = {"name": "run", "inputSchema": {}, "execution": {"taskSupport": "required"}}
    return bench.plugin(era=era, tools=[tool], before=JOB, **CHILDREN[era])


def begin(client, code=""):
    """Call the tool as a task, and return the task's id."""
    if client.version == MODERN:
        result = client.call(code)["result"]
        assert result["resultType"] == "task"
        return result["taskId"]
    return client.call(code, task={"ttl": 1000})["result"]["task"]["taskId"]


def once(client, id, status):
    """The task, once it has this status."""

    def poll():
        task = client.ask("tasks/get", taskId=id)["result"]
        return task["status"] == status and task

    return eventually(poll)


@pytest.mark.parametrize("era", CHILDREN)
@pytest.mark.parametrize("version", [LEGACY, MODERN])
def test_a_task_asks_finishes_and_is_cancelled(bench, version, era):
    client = bench.serve(child(bench, era), version=version, capabilities=ABLE)
    id = begin(client, ASK)
    task = once(client, id, "input_required")
    if version == MODERN:
        [(key, question)] = task["inputRequests"].items()
        assert "error" not in client.ask("tasks/update", taskId=id, inputResponses={key: NAME})
        result = once(client, id, "completed")["result"]
        assert "_meta" not in result
    else:
        waiting = client.send("tasks/result", taskId=id)
        question = client.notification("elicitation/create")
        client.write(json.dumps({"id": question["id"], "result": NAME}).encode() + b"\n")
        result = client.reply(waiting)["result"]
        assert result["_meta"] == question["params"]["_meta"] == {RELATED: {"taskId": id}}
    assert (question["params"]["message"], result["content"][0]["text"]) == ("[p] Name?", "Ada")

    id = begin(client, "job.update(status='working', text='halfway')")
    eventually(lambda: once(client, id, "working").get("statusMessage") == "halfway")
    assert "error" not in client.ask("tasks/cancel", taskId=id)
    once(client, id, "cancelled")
    assert eventually(lambda: bench.received("tasks/cancel"))[0]["params"]["taskId"] == "own"
    assert client.ask("tasks/get", taskId="own")["error"]["code"] == -32602
    client.close()
    assert [record["outcome"] for record in bench.audit("call")] == ["ok", "cancelled"]


@pytest.mark.parametrize("era", CHILDREN)
def test_a_client_without_tasks_gets_the_result_and_a_crash_repeats_nothing(bench, era):
    client = bench.serve(child(bench, era), version=MODERN)
    [tool] = client.ask("tools/list")["result"]["tools"]
    assert tool["execution"] == {"taskSupport": "optional"}
    assert client.text(FINISH) == "done"
    assert client.ask("tasks/get", taskId="own")["error"]["code"] == -32021
    dying = "send(id=id, result=result); os._exit(1)"
    assert "outcome of this call is unknown" in client.text(dying)
    assert len(bench.received("tools/call")) == 2


def test_a_task_that_never_ends_meets_the_ceiling(bench):
    child(bench, "legacy")
    bench.configure(p={"call_timeout": 1, "max_call_time": 1})
    client = bench.serve()
    client.names()
    assert "timed out" in client.text()
    assert eventually(lambda: bench.received("tasks/cancel"))


def test_policy_and_masking_apply_to_a_task(bench):
    child(bench, "legacy")
    bench.manage("secret", "set", "KEY", input="a-canary-value\n")
    bench.configure(p={"secrets": ["KEY"], "tools": {"ask": ["run"]}})
    client = bench.serve(capabilities=ABLE)

    def result_if(allow):
        id = begin(client, f"job['text'] = '{{{{cred:KEY}}}}'; {FINISH}")
        waiting = client.send("tasks/result", taskId=id)
        answer = {"action": "accept", "content": {"allow": allow}}
        question = client.notification("elicitation/create")
        client.write(json.dumps({"id": question["id"], "result": answer}).encode() + b"\n")
        return text_of(client.reply(waiting))

    assert "declined" in result_if(allow=False)
    assert bench.received("tools/call") == []
    assert "KEY" in result_if(allow=True)
    assert "a-canary-value" in json.dumps(bench.received("tools/call"))
    tasks = client.ask("tasks/list")["result"]["tasks"]
    assert [task["status"] for task in tasks] == ["failed", "completed"]
    assert "a-canary-value" not in json.dumps([tasks, client.unclaimed])


def test_a_task_and_its_question_are_one_clients_alone(bench):
    daemon = Daemon(bench).start(child(bench, "legacy"))
    owner, other = (daemon.connect(capabilities=ABLE) for _ in range(2))
    id = begin(owner, "job['text'] = 'begun'")
    eventually(lambda: once(owner, id, "working").get("statusMessage"))
    assert [task["taskId"] for task in owner.ask("tasks/list")["result"]["tasks"]] == [id]
    assert other.ask("tasks/list")["result"] == {"tasks": []}
    for method in ("tasks/get", "tasks/result", "tasks/cancel"):
        assert other.ask(method, taskId=id)["error"]["code"] == -32602
    other.begin(f"result = None; {ASK}")  # It is the latest to call when the child asks.
    once(owner, id, "input_required")
    assert other.unclaimed == []


def test_an_ended_task_keeps_its_result_and_not_the_message_that_brought_it(bench):
    padded = "result = dict(state(), result={'resultType': 'complete'}, padding='x' * 4_000_000)"
    modern = CHILDREN["modern"]
    on = {**modern["on"], "tasks/get": padded}
    root = bench.plugin(era="modern", before=JOB, capabilities=modern["capabilities"], on=on)
    client = bench.serve(root, version=MODERN, capabilities=ABLE)
    sizes = []
    for _ in range(16):
        once(client, begin(client, FINISH), "completed")
        sizes.append(psutil.Process(client.process.pid).memory_info().rss)
    assert sizes[-1] - sizes[3] < 30_000_000
