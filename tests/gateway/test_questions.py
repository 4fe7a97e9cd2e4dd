"""A child's questions and logs, for a child and a client of each era."""

import json

import pytest
from msgspec import Raw

from supervisor.kernel.client.permissions import MAX_QUESTION_PARAMS, ROOTS, ClientPermissions
from supervisor.kernel.model.calls import Question
from tests.support.client import MODERN, text_of
from tests.support.workbench import eventually

LEGACY = "2025-11-25"
ABLE = {"elicitation": {}, "sampling": {}, "roots": {}}
YES = {"action": "accept", "content": {"allow": True}}
FORM = {"message": "Name?", "requestedSchema": {"type": "object"}, "invented": 1}
QUESTIONS = {
    "elicitation/create": FORM,
    "sampling/createMessage": {"messages": [], "maxTokens": 1, "includeContext": "allServers"},
    "roots/list": {},
}
ASKING = {
    "legacy": """
note('began', 1)
for n, (method, question) in enumerate(QUESTIONS.items()):
    send(id=f'{id}-{n}', method=method, params=question)
    while f'{id}-{n}' not in answers: time.sleep(0.005)
found = [answers[f'{id}-{n}'] for n in range(len(QUESTIONS))]
text = json.dumps([each.get('result') or each['error']['message'] for each in found])
""",
    "modern": """
if 'inputResponses' in params:
    assert params['requestState'] == 'mine'
    text = json.dumps([params['inputResponses'][key] for key in QUESTIONS])
else:
    note('began', 1)
    asked = {key: {'method': key, 'params': each} for key, each in QUESTIONS.items()}
    result = {'resultType': 'input_required', 'inputRequests': asked, 'requestState': 'mine'}
""",
}


def asking(era, *methods):
    return f"QUESTIONS = { {key: QUESTIONS[key] for key in methods or QUESTIONS} }{ASKING[era]}"


def converse(client, code):
    """Answer each question with its method. Return the final reply, and the questions."""
    heard, id = [], client.begin(code)
    while True:
        message = client.expect(lambda each: "id" in each)
        if "method" in message:
            heard.append(message)
            answer = {**YES, "to": message["method"]}
            client.write(
                json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": answer}).encode()
                + b"\n"
            )
        elif (result := message["result"]).get("resultType") == "input_required":
            heard += result["inputRequests"].values()
            given = {k: {**YES, "to": q["method"]} for k, q in result["inputRequests"].items()}
            id = client.begin(code, requestState=result["requestState"], inputResponses=given)
        else:
            assert message["id"] == id
            return message, heard


@pytest.fixture(
    params=[(v, era) for v in (LEGACY, MODERN) for era in ("legacy", "modern")], ids=str
)
def pairing(request):
    return request.param


@pytest.mark.parametrize("approved", [False, True])
def test_each_question_reaches_the_caller_and_the_work_is_done_once(bench, pairing, approved):
    version, era = pairing
    bench.plugin(era=era)
    bench.configure(p={"sampling": True, "tools": {"ask": ["run"] * approved}})
    reply, heard = converse(bench.serve(version=version, capabilities=ABLE), asking(era))
    assert [each["to"] for each in json.loads(text_of(reply))] == list(QUESTIONS)
    assert (len(heard), bench.lines("began")) == (3 + approved, ["1"])
    elicitation, sampling, _ = (each["params"] for each in heard[approved:])
    assert elicitation == {**FORM, "message": "[p] Name?"}
    assert "includeContext" not in sampling


def test_what_is_not_granted_or_not_there_is_refused_at_once(bench, pairing):
    version, era = pairing
    client = bench.serve(bench.plugin(era=era), version=version, capabilities={"sampling": {}})
    for method, cause in zip(QUESTIONS, ("has no elicitation", "not granted"), strict=False):
        reply, heard = converse(client, asking(era, method))
        assert (cause in text_of(reply), heard) == (True, [])
    assert '"sampling"' not in "".join(bench.lines("heard"))


def test_logs_come_at_the_level_that_the_client_asked_for(bench, pairing):
    version, era = pairing
    client = bench.serve(bench.plugin(era=era), version=version)
    log = (
        "for level in ('debug', 'error', 'nonsense'):\n"
        "    send(method='notifications/message', params={'level': level, 'data': 'x'})"
    )
    client.call(log)
    assert client.unclaimed == []
    if version == LEGACY:
        assert client.ask("logging/setLevel", level="loud")["error"]["code"] == -32602
        client.ask("logging/setLevel", level="info")
        client.call(log)
    else:
        client.call(log, _meta={"io.modelcontextprotocol/logLevel": "info"})
    assert [each["params"] for each in client.unclaimed] == [{"level": "error", "data": "x"}]


def test_the_time_that_a_person_takes_does_not_count_against_a_call(bench):
    bench.plugin()
    bench.configure(p={"call_timeout": 0.3})
    client = bench.serve(capabilities=ABLE)
    client.names()
    waiting = client.begin(asking("legacy", "elicitation/create"))
    question = client.notification("elicitation/create")
    # This one begins later, and runs out first.
    assert "timed out" in client.text("time.sleep(30)")
    client.write(b'{"jsonrpc":"2.0","id":%d,"result":{"action":"cancel"}}\n' % question["id"])
    assert text_of(client.reply(waiting)) == '[{"action": "cancel"}]'


def test_a_modern_client_that_gives_up_cancels_the_parked_call(bench):
    client = bench.serve(bench.plugin(), version=MODERN, capabilities=ABLE)
    code = asking("legacy", "elicitation/create") + "note('answered', 1); time.sleep(30)"
    first = client.call(code)["result"]
    again = client.call(code, requestState=first["requestState"], inputResponses={})["result"]
    assert again["inputRequests"] == first["inputRequests"]
    given = dict.fromkeys(again["inputRequests"], {"action": "accept"})  # noqa: RUF024
    id = client.begin(code, requestState=again["requestState"], inputResponses=given)
    eventually(lambda: bench.lines("answered"))
    client.notify("notifications/cancelled", requestId=id)
    eventually(lambda: bench.received("notifications/cancelled"))
    assert bench.lines("began") == ["1"]


def test_a_child_that_never_stops_asking_is_cut_off(bench):
    client = bench.serve(bench.plugin(era="modern"))
    assert "32 times" in client.text(
        "result = {'resultType': 'input_required', 'requestState': 's'}"
    )
    assert len(bench.received("tools/call")) == 1 + 32


@pytest.mark.parametrize("count", [MAX_QUESTION_PARAMS, MAX_QUESTION_PARAMS + 1])
def test_a_question_is_held_in_pieces_and_so_may_have_only_few(count):
    params = Raw(json.dumps(dict.fromkeys(range(count))))
    question = ClientPermissions(False, "").check_request(ROOTS, params, {"roots": Raw(b"{}")})
    assert isinstance(question, Question) == (count == MAX_QUESTION_PARAMS)


@pytest.mark.parametrize(
    ("version", "modes"), [(LEGACY, {"url": {}}), (LEGACY, {}), (MODERN, {"url": {}})]
)
def test_the_page_that_an_error_asks_for_reaches_every_client(bench, version, modes):
    page = {"mode": "url", "elicitationId": "e", "url": "https://a.example/in", "message": "Log in"}
    error = {"code": -32042, "message": "More is needed", "data": {"elicitations": [page]}}
    client = bench.serve(bench.plugin(), version=version, capabilities={"elicitation": modes})
    reply = client.call(f"send(id=id, error={error}); result = None")
    if version == MODERN:
        assert "[p] Log in https://a.example/in" in text_of(reply)
    else:
        assert reply["error"]["data"] == {"elicitations": [{**page, "message": "[p] Log in"}]}
        assert (page["url"] in reply["error"]["message"]) == (not modes)
