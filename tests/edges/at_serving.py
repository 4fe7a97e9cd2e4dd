"""The limits in config.md, secrets.md and mcp.md, tried with `plugsup serve` and a real sandbox."""

import json
import time

import trio

from supervisor import open_kernel
from tests.edges.edge import KIB, MIB, limit_test, nested, padded, patch_plugsup
from tests.support.client import MODERN, text_of

ANSWER = "result = None\nline = json.dumps(dict(jsonrpc='2.0', id=id, result=%s))\n"
ASK = {"method": "elicitation/create", "params": {"message": "?", "requestedSchema": {}}}
AWAIT = "while f'q{id}' not in answers: time.sleep(0.5)\ntext = answers[f'q{id}']"


def serve(bench, settings=None, version="2025-11-25", capabilities=None, **behaviour):
    bench.plugin(**behaviour)
    bench.configure(p=settings or {})
    return bench.serve(version=version, capabilities=capabilities)


def refusal(client, reply):
    """The reply's error, if any. In either case the next call must work."""
    assert client.text("text = 7") == "7"
    if "error" in reply:
        return reply["error"]["message"]
    return text_of(reply) if reply["result"].get("isError") else None


def missing_tools(client, count):
    if len(names := set(client.names()) - {"plugsup_status"}) == count:
        return None
    client.close()
    return f"{len(names)} tools. {client.log.read_text()}"


def request(method="ping", **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def call(**arguments):
    return request("tools/call", name="p__run", arguments=arguments)


@limit_test(32 * MIB, "limits.message_bytes")
def test_request_bytes(bench, size):
    (client := serve(bench)).write(padded(size, lambda x: call(x=x)) + b"\n")
    return refusal(client, client.reply(1))


@limit_test(32 * MIB, "limits.message_bytes")
def test_result_bytes(bench, size):
    code = ANSWER % "{'content': [{'type': 'text', 'text': '@'}]}"
    code += f"write(line.replace('@', 'x' * ({size} + 1 - len(line))).encode() + b'\\n')"
    return refusal(client := serve(bench), client.call(code))


@limit_test(200, "limits.nesting")
def test_request_nesting(bench, size):
    (client := serve(bench)).write(json.dumps(call(x=nested(size - 3))).encode() + b"\n")
    return refusal(client, client.reply(1))


@limit_test(200, "limits.nesting")
def test_result_nesting(bench, size):
    code = f"result = {{'content': [], 'x': json.loads('{nested(size - 2)}')}}"
    return refusal(client := serve(bench), client.call(code))


@limit_test(500, "500")
def test_the_most_nesting_that_can_be_set(bench, size):
    schema = {"type": "object", "default": nested(size - 5)}
    bench.plugin(tools=[{"name": "run", "inputSchema": schema}])
    bench.configure(f"[limits]\nnesting = {size}", p={})
    done = bench.run("call", "p__run", json.dumps({"x": nested(size - 3)}))
    return done.stderr if done.returncode else None


@limit_test(500, "500")
def test_the_most_nesting_in_a_pinned_tool_that_changes(bench, size):
    bench.configure(f"[limits]\nnesting = {size}", p={"pin": True})
    for order in ("ab", "ba"):
        deep = list(order)
        for _ in range(size - 6):
            deep = {"a": deep}
        bench.plugin(tools=[{"name": "run", "inputSchema": {"type": "object", "default": deep}}])
        done = bench.run("call", "p__run")
    return done.stderr if done.returncode else None


@limit_test(256 * KIB, "262144")
def test_batch_bytes(bench, size):
    client = serve(bench, version="2025-03-26")
    client.write(padded(size, lambda x: [request(x=x)]) + b"\n")
    return refusal(client, json.loads(client.read_line()))


@limit_test(1024, "limits.calls_in_flight")
def test_calls_in_flight(bench, size):
    client = serve(bench, serial=True)
    client.names()
    for _ in range(size - 1):
        client.begin("result = None")
    return client.call().get("error", {}).get("message")


@limit_test(2000, "limits.tools")
def test_tools(bench, size):
    return missing_tools(
        serve(bench, {"token_budget": 10**9}, tools=[f"t{n}" for n in range(size)]), size
    )


@limit_test(8 * MIB, "limits.tool_list_bytes")
def test_tool_list_bytes(bench, size):
    code = "result = {'tools': tools, 'x': ''}\n"
    code += f"result['x'] = 'x' * ({size} - len(json.dumps(result)))"
    return missing_tools(serve(bench, on={"tools/list": code}), 1)


@limit_test(MIB, "1048576")
def test_tool_definition_bytes(bench, size):
    code = "tool = dict(tools[0], description='')\nresult = {'tools': [tool]}\n"
    code += f"tool['description'] = 'x' * ({size} - len(json.dumps(tool)))"
    return missing_tools(serve(bench, {"token_budget": 10**9}, on={"tools/list": code}), 1)


@limit_test(MIB, "1048576")
def test_handshake_bytes(bench, size):
    code = "result = dict(protocolVersion='2025-11-25', capabilities=capabilities, x='')\n"
    code += f"result['x'] = 'x' * ({size} - len(json.dumps(result)))"
    return missing_tools(serve(bench, on={"initialize": code}), 1)


@limit_test(1000, "pages never end")
def test_pages(bench, size):
    code = "n = int(params.get('cursor', 1))\nresult = {'tools': [dict(tools[0], name=f't{n}')]}\n"
    code += f"if n < {size}: result['nextCursor'] = str(n + 1)"
    return missing_tools(serve(bench, {"token_budget": 10**9}, on={"tools/list": code}), size)


@limit_test(500_000, "500000 values")
def test_page_values(bench, size):
    # The page's own braces are not counted.
    return missing_tools(
        serve(bench, on={"tools/list": f"result = dict(tools=tools, x=[0] * {size - 6})"}), 1
    )


@limit_test(50_000, "too many parts")
def test_values_converted_for_an_older_client(bench, size):
    code = f"result = dict(content=[], structuredContent=[0] * {size - 4})"
    return refusal(client := serve(bench, era="modern"), client.call(code))


@limit_test(64 * KIB, "dropped")
def test_notification_bytes(bench, size):
    code = "note = dict(progressToken=params['_meta']['progressToken'], progress=1, message='')\n"
    code += f"progress(1, message='x' * ({size} - len(json.dumps(note))))"
    (client := serve(bench)).call(code, _meta={"progressToken": 1})
    return (
        None if any("progress" in message["method"] for message in client.unclaimed) else "dropped"
    )


# They are counted by the seconds of the clock, and a burst may lie across two.
@limit_test(1000, "passed", past=2001)
def test_notifications_a_second(bench, size):
    client = serve(bench)
    client.call(f"for n in range({size}): progress(n)", _meta={"progressToken": 1})
    count = sum("progress" in message["method"] for message in client.unclaimed)
    return None if count == size else f"{count} passed"


@limit_test(100, "over 100 lines a second")
def test_stderr_lines_a_second(bench, size):
    (client := serve(bench)).call(f"os.write(2, b'line\\n' * {size})")
    client.close()
    log = client.log.read_text()
    return None if log.count("line\n") == size else log[-200:]


@limit_test(1000, "cut to 1000")
def test_stderr_line_bytes(bench, size):
    (client := serve(bench)).call(f"os.write(2, b'~' * {size} + b'\\n')")
    client.close()
    return None if (count := client.log.read_text().count("~")) == size else f"cut to {count}"


@limit_test(32, "32")
def test_rounds_of_questions(bench, size):
    client = serve(bench, capabilities={"elicitation": {}}, era="modern")
    code = f"if (n := int(params.get('requestState', 0))) < {size}: result = dict("
    code += f"resultType='input_required', requestState=str(n + 1), inputRequests={{'q': {ASK}}})"
    client.begin(code)
    while "method" in (message := client.expect(lambda message: "id" in message)):
        answer = {"jsonrpc": "2.0", "id": message["id"], "result": {"action": "decline"}}
        client.write(json.dumps(answer).encode() + b"\n")
    return refusal(client, message)


@limit_test(128, "128")
def test_secret_name(bench, size):
    done = bench.manage("secret", "set", "x" * size, input="value")
    return done.stderr if done.returncode else None


@limit_test(64 * KIB, "65536")
def test_secret_bytes(bench, size):
    if (done := bench.manage("secret", "set", "S", input="x" * size + "\r\n")).returncode:
        return done.stderr
    client = serve(bench, {"secrets": ["S"]})
    assert client.text("text = os.environ['S']") == "[secret S]"
    return None


@limit_test(100, "100")
def test_placeholders(bench, size):
    bench.manage("secret", "set", "S", input="a-secret-value")
    return refusal(
        client := serve(bench, {"secrets": ["S"]}), client.call("#" + "{{cred:S}}" * size)
    )


@limit_test(50_000, "withheld")
def test_finds_of_a_secret(bench, size):
    bench.manage("secret", "set", "S", input="a-secret-value")
    client = serve(bench, {"secrets": ["S"]}, MODERN)
    return refusal(client, client.call(f"text = (os.environ['S'] + ' ') * {size}"))


@limit_test(64, "64")
def test_parked_calls(bench, size):
    client = serve(bench, version=MODERN, capabilities={"elicitation": {}})
    replies = [client.call(f"send(id=f'q{{id}}', **{ASK})\n{AWAIT}") for _ in range(size)]
    return None if "requestState" in replies[-1].get("result", {}) else str(replies[-1])


@limit_test(59, "60 s", past=61)
def test_call_seconds_of_an_embedder(bench, size):
    async def call():
        async with open_kernel(bench.plugin()) as kernel:
            return await kernel.call_tool("p__run", {"code": f"time.sleep({size})"})

    result = trio.run(call)
    return result.text if result.is_error else None


@limit_test(1, "did not answer", past=3)
def test_seconds_of_a_question_lowered_to_2(bench, size):
    patch_plugsup(bench, "kernel.client.server_requests", "ANSWER_TIMEOUT = 2")
    client = serve(bench, capabilities={"elicitation": {}})
    id = client.begin(f"send(id=f'q{{id}}', **{ASK})\n{AWAIT}")
    question = client.notification("elicitation/create")
    time.sleep(size)
    answer = {"jsonrpc": "2.0", "id": question["id"], "result": {"action": "decline"}}
    client.write(json.dumps(answer).encode() + b"\n")
    return None if "decline" in (text := text_of(client.reply(id))) else text


@limit_test(1, "requestState", past=3)
def test_seconds_of_a_parked_call_lowered_to_2(bench, size):
    patch_plugsup(bench, "gateway.parking", "ANSWER_TIMEOUT = 2")
    client = serve(bench, version=MODERN, capabilities={"elicitation": {}})
    parked = client.call(code := f"send(id=f'q{{id}}', **{ASK})\n{AWAIT}")["result"]
    time.sleep(size)
    answers = {key: {"action": "decline"} for key in parked["inputRequests"]}
    reply = client.call(code, requestState=parked["requestState"], inputResponses=answers)
    return refusal(client, reply)


@limit_test(4, "lost", past=6)
def test_seconds_to_finish_when_the_input_ends(bench, size):
    (client := serve(bench)).call()
    client.begin(f"time.sleep({size})\ntext = 'finished'")
    client.process.stdin.close()
    assert client.process.wait(15) == 0
    return None if b"finished" in client.process.stdout.read() else "lost"


@limit_test(1024, "1024 subscriptions")
def test_subscriptions(bench, size):
    on = {
        "resources/list": "result = {'resources': [{'uri': 'a://a', 'name': 'a'}]}",
        "resources/templates/list": "result = {'resourceTemplates': []}",
        "resources/subscribe": "result = {}",
    }
    bench.plugin(capabilities={"tools": {}, "resources": {"subscribe": True}}, on=on)
    client = bench.serve(bench.plugins / "p")
    *others, last = [client.ask("resources/subscribe", uri=f"a://{n}") for n in range(size)]
    assert all("result" in message for message in others), others[0]
    return refusal(client, last)


def approval(bench, arguments):
    client = serve(bench, {"tools": {"ask": ["*"]}}, capabilities={"elicitation": {}})
    client.send("tools/call", name="p__run", arguments=arguments)
    question = client.notification("elicitation/create")["params"]["message"]
    return question if " more " in question else None


@limit_test(30, "1 more arguments")
def test_arguments_of_an_approval(bench, size):
    return approval(bench, dict.fromkeys(map(str, range(size)), 0))


@limit_test(500, "1 more characters")
def test_characters_of_an_argument_of_an_approval(bench, size):
    return approval(bench, {"a": "x" * (size - 2)})


def with_secret(bench, value, **behaviour):
    bench.env["KEY"] = value
    return serve(bench, {"secrets": ["KEY"]}, **behaviour)


@limit_test(7, "[secret KEY]")
def test_line_of_a_secret_that_is_too_short_to_mask(bench, size):
    client = with_secret(bench, f"the first line\n{'z' * size}")
    return client.text(f"text = 'z' * {size}").strip("z")


@limit_test(11, "[secret KEY]")
def test_secret_that_may_be_a_word_of_a_schema(bench, size):
    tool = {"name": "run", "inputSchema": {"type": "object", "required": ["z" * size]}}
    (missing_tools,) = with_secret(bench, "z" * size, tools=[tool]).ask("tools/list")["result"][
        "tools"
    ]
    return missing_tools["inputSchema"]["required"][0].strip("z")


# The result's own members count too.
@limit_test(49_990, "withheld", past=50_001)
def test_values_of_a_result_with_a_secret(bench, size):
    client = with_secret(bench, "an invented value")
    code = f"result = {{'content': [], 'x': [os.environ['KEY']] + [0] * {size}}}"
    reply = client.call(code)
    assert "invented" not in str(reply)
    return refusal(client, reply)


@limit_test(20, "20 of 21")
def test_withheld_tools_in_a_record(bench, size):
    for tools in ([], [f"t{n}" for n in range(size)]):
        client = serve(bench, {"pin": True}, tools=["run", *tools])
        assert missing_tools(client, 1) is None
        client.close()
    (record,) = bench.audit("withheld")
    return None if len(record["tools"]) == size else f"{len(record['tools'])} of {record['count']}"


@limit_test(100, "100 parameters")
def test_parameters_of_a_question(bench, size):
    question = ASK | {"params": ASK["params"] | dict.fromkeys(map(str, range(size - 2)), 0)}
    client = serve(bench, capabilities={"elicitation": {}})
    id = client.begin(f"send(id=f'q{{id}}', **{question})\n{AWAIT}")
    first = client.expect(lambda message: "id" in message)
    if "method" not in first:
        return text_of(first)
    answer = {"jsonrpc": "2.0", "id": first["id"], "result": {"action": "decline"}}
    client.write(json.dumps(answer).encode() + b"\n")
    return None if "decline" in (text := text_of(client.reply(id))) else text
