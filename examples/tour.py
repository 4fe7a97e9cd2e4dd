"""What `make run` shows: an agent's view of `plugsup serve`, over the two example plugins."""

import json
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

HERE = Path(__file__).parent


def ask(server, method, **params):
    request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    print(json.dumps(request), file=server.stdin, flush=True)
    for line in server.stdout:
        if "id" in (message := json.loads(line)):
            return message["result"]
        print(f"   (notified: {message['method']})")
    sys.exit("plugsup stopped")


def call(server, tool, *, fails=False, lines=None, **arguments):
    print(f"   > {tool} {json.dumps(arguments) if arguments else ''}".rstrip())
    result = ask(server, "tools/call", name=tool, arguments=arguments)
    print(textwrap.indent("\n".join(result["content"][0]["text"].splitlines()[:lines]), "     "))
    if result.get("isError", False) != fails:
        sys.exit("That should not have happened. `plugsup doctor` may say why.")


def show_tools(server):
    print("   tools:", ", ".join(tool["name"] for tool in ask(server, "tools/list")["tools"]))


def tour(server, secret):
    print("1. Two plugins, each in a sandbox, behind one MCP server")
    client = {"name": "tour", "version": "1"}
    ask(server, "initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=client)
    print('{"jsonrpc": "2.0", "method": "notifications/initialized"}', file=server.stdin)
    show_tools(server)
    print("\n2. A tool call")
    call(server, "notes__add", text="buy milk")
    print("\n3. A read outside the sandbox, of a file that exists, is refused")
    call(server, "notes__read_file", path=str(secret), fails=True)
    print("\n4. A crash fails one call; the next finds a new process and the old data")
    call(server, "notes__crash", fails=True)
    call(server, "notes__add", text="still here")
    print("\n5. A crash loop is ejected, while its sibling answers")
    for _ in range(6):
        call(server, "flaky__work", fails=True, lines=1)
    show_tools(server)
    call(server, "notes__add", text="and still here")


with tempfile.TemporaryDirectory() as scratch:
    (secret := Path(scratch, "secret.txt")).write_text("not for plugins")
    command = [sys.executable, "-m", "supervisor", "serve", HERE / "notes", HERE / "flaky"]
    with (
        Path(scratch, "log").open("w+") as log,
        subprocess.Popen(
            [*command, "--data-dir", Path(scratch, "data")],
            env={**os.environ, "PLUGSUP_HOME": str(Path(scratch, "state"))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as server,
    ):
        try:
            tour(server, secret)
        finally:
            print("\nThe start of plugsup's log:")
            lines = Path(log.name).read_text().splitlines(keepends=True)
            print(textwrap.indent("".join(lines[:7]), "   "))
