"""What is said of a start or a call that fails, and how often a start is tried."""

import json
import os
import shlex
import tempfile
from pathlib import Path

import pytest
import trio
from msgspec import Raw

from supervisor import open_kernel
from supervisor.kernel import Call, Caller
from supervisor.kernel.model.crash import last_words
from supervisor.kernel.model.start_failures import FailedStart
from tests.support.workbench import run, until, write

# The files are what these runtimes printed.
CRASHES = {
    "go": "panic: open /srv/app.yaml: no such file",
    "java": "Caused by: java.io.FileNotFoundException: /srv/app.properties",
    "node-caught": "Error: ENOENT: no such file or directory, mkdir",
    "node-cjs": "Error: Cannot find module './build/addon.node'",
    "node-esm": "Cannot find package 'nosuch'",
    "node-fetch": "Error: connect ECONNREFUSED 127.0.0.1:5999",
    "node-string": "no token",
    "php": "Uncaught RuntimeException: SplFileObject::__construct(/srv/app.ini)",
    "python-chained": "2 validation errors for Settings",
    "python-group": "FileNotFoundError: [Errno 2] No such file or directory: '/srv/notes",
    "rust": "No such file or directory",
    "sh": "nosuch: not found",
}
CONNECT = "import socket; socket.create_connection(('127.0.0.1', 5999))"


@pytest.fixture
def outside():
    """A folder that no child sees."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield Path(folder).resolve()


@pytest.mark.parametrize("runtime", CRASHES)
def test_the_errors_line_is_found_in_a_crash(runtime):
    output = (Path(__file__).parent / f"crashes/{runtime}.txt").read_text()
    words = last_words("Starting, with errors logged to stderr\n" + output)
    assert CRASHES[runtime] in words.error
    assert any(CRASHES[runtime] in line for line in words.lines)
    assert not any(
        line.lstrip().startswith(("at ", "File ", "#", "Node.js")) for line in words.lines
    )


def test_an_error_is_kept_when_much_follows_it():
    words = last_words("Error: no token\n" + "".join(f"  --option-{n}\n" for n in range(40)))
    assert (words.error, words.lines[0]) == ("Error: no token",) * 2
    assert words.lines[-1] == "  --option-39"


def test_starts_fail_alike_whatever_the_time_the_pid_and_the_temporary_file():
    def failed(line, status=1):
        return FailedStart.of_process(f"it ended with exit status {status}", line, False)

    first = failed("2026-01-02T03:04:05Z [41] Error: no /tmp/tmpab_cd/x at 0x7f3a")
    assert first.is_like(failed("2026-01-02T03:04:06Z [1042] Error: no /tmp/tmpzz/x at 0x55ef"))
    assert not first.is_like(failed("2026-01-02T03:04:05Z [41] Error: bad /tmp/tmpab/x at 0x7f3a"))
    assert not failed("no").is_like(failed("no", status=2))
    assert not first.may_pass
    assert failed("FATAL: the database system is starting up").may_pass
    assert FailedStart.of_connection("it answered HTTP 503").may_pass
    assert not FailedStart.of_connection("it answered HTTP 401. Run `plugsup login p`").may_pass


async def test_a_start_that_fails_alike_is_given_up_with_its_cause(bench, tier, outside):
    wanted = write(outside / "app.conf", "")
    bench.plugin(before=f"open('{wanted}')")
    bench.configure(p={"sandbox": tier})
    grant = f"plugsup grant p --read {wanted}"
    async with open_kernel() as kernel:
        with kernel.watch() as events:
            text = (await run(kernel)).text
        [status] = kernel.status()
        nested = await kernel.dispatch(Call("p__run", Raw(b"{}"), Caller(), chain=("other:main",)))
    assert text.startswith("Plugin p was ejected after 2 failed starts")
    assert f"Likely cause: it may not read {wanted}. The user can allow it: {grant}\n" in text
    assert len(bench.lines("starts")) == 3  # The first asked for a newer protocol.
    assert str(wanted) in status.error
    assert status.cause.endswith(grant)
    assert any([event.message.endswith(grant) async for event in events])
    assert "grant" not in nested.text


async def test_a_start_that_lacks_a_host_is_given_up_with_its_port(bench):
    bench.plugin(before="import socket; socket.create_connection(('db.example.test', 5432))")
    bench.configure(p={"sandbox": "namespace"})
    async with open_kernel() as kernel:
        text = (await run(kernel)).text
    assert "after 2 failed starts" in text
    assert "plugsup grant p --host db.example.test:5432\n" in text


async def test_a_caller_cannot_learn_whether_a_credential_exists(bench, outside):
    looks = f"os.path.exists('{write(outside / 'known', '')}'); os.path.exists('{outside}/id_rsa')"
    bench.plugin(before=f"{looks}; sys.exit('no id_rsa')")
    texts, causes = [], []
    for _ in range(2):
        async with open_kernel(bench.plugins / "p") as kernel:
            texts.append((await run(kernel)).text)
            assert kernel.status()[0].cause.endswith("/known")
            [report] = await kernel.report_on("p", Caller())
            causes.append([refused.note for refused in report.refused])
        write(outside / "id_rsa", "canary")
    assert texts[0] == texts[1]
    assert f"--read {outside}/known" in texts[0]
    assert causes == [[""], ["this may hold credentials", ""]]


async def test_a_child_cannot_learn_from_its_starts_whether_a_file_exists(bench, outside):
    root, texts = bench.plugin(before=f"open('{outside}/busy')"), []
    bench.configure("[restart]\nfirst_backoff = 0.001")
    for _ in range(2):
        async with open_kernel(root) as kernel:
            texts.append((await run(kernel)).text.partition(":")[0])
        write(outside / "busy", "canary")
    assert texts[0] == texts[1]


async def test_a_start_that_succeeds_under_watch_is_not_left_under_it(bench):
    filters = "[l for l in open('/proc/self/status') if 'Seccomp_filters' in l][0].split()[1]"
    before = f"note('filters', {filters})\nif starts < 3: sys.exit('not yet')"
    async with open_kernel(bench.plugin(before=before)) as kernel:
        assert (await run(kernel, "text = starts")).text == "4"
        assert kernel.status()[0].error is None
    _, usual, watched, serving = map(int, bench.lines("filters"))
    assert serving == usual < watched


async def test_an_error_that_was_printed_on_stdout_is_shown(bench):
    async with open_kernel(bench.plugin(before="print('Set API_KEY'); sys.exit(1)")) as kernel:
        assert "Last stdout lines:\nSet API_KEY" in (await run(kernel)).text


async def test_a_failed_call_names_the_connections_refused_during_it(bench):
    bench.plugin()
    bench.configure(p={"sandbox": "namespace"})
    tried = f"try: {CONNECT}\nexcept OSError: pass\n"
    failures = CONNECT, tried + "send(id=id, error={'code': 1, 'message': 'no'}); result = None"
    async with open_kernel() as kernel:
        results = [await run(kernel, code) for code in (*failures, tried + "os._exit(1)")]
        unrelated, fine = await run(kernel, "1 / 0"), await run(kernel, tried)
    for result in results:
        assert result.is_error
        assert result.text.endswith(":5999")
        assert "plugsup grant p --host " in result.text
    assert results[1].error.message.endswith(":5999")
    assert "plugsup" not in unrelated.text + fine.text


@pytest.mark.parametrize("scope", ["shared", "session"])
async def test_another_callers_connection_is_named_only_on_a_shared_child(bench, scope):
    bench.plugin()
    bench.configure(p={"sandbox": "namespace", "scope": scope})
    waits = "note('began', 1)\nwhile not os.path.exists(DATA + '/go'): time.sleep(0.01)\n1 / 0"
    async with open_kernel() as kernel, trio.open_nursery() as calls:

        async def other_call():
            await until(lambda: bench.lines("began"))
            assert ":5999" in (await run(kernel, CONNECT, caller=Caller("other"))).text
            write(bench.data() / "go", "")

        calls.start_soon(other_call)
        text = (await run(kernel, waits)).text
    assert (":5999" in text) == ("or another at about that time" in text) == (scope == "shared")


async def test_an_error_points_to_why_only_for_a_path_outside_the_grants(bench, outside):
    bench.plugin()
    bench.configure(p={"read": [outside]})
    async with open_kernel() as kernel:

        async def points_to_why(code, path):
            result = await kernel.call_tool("p__run", {"code": code, "path": path})
            assert result.is_error
            return "plugsup why p p__run" in result.text

        assert await points_to_why("1 / 0", f"{outside}-not/file")
        assert not await points_to_why("1 / 0", f"{outside}/file")
        assert not await points_to_why("1 / 0", "/repos/a/b")
        assert not await points_to_why(f"raise Exception('ENOENT: {outside}/no')", "")


def test_a_call_that_lacks_a_file_leads_to_the_grant(bench, outside):
    wanted = write(outside / "it's here", "canary")
    bench.plugin()
    bench.configure(p={})
    arguments = json.dumps({"code": f"text = open({os.fspath(wanted)!r}).read()"})
    output = bench.run("call", "p__run", arguments).stdout
    _, *words = shlex.split(output[output.index("plugsup why") :])
    [line] = [line for line in bench.run(*words).stdout.split("\n") if "plugsup grant" in line]
    _, *words = shlex.split(line)
    bench.manage(*words)
    assert bench.run("call", "p__run", arguments).stdout == "canary\n"
