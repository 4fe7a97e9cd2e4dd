"""An MCP client that shows the messages as they are, and can send anything at all."""

import itertools
import json
import os
import select
import threading

TIMEOUT = 40
MODERN = "2026-07-28"


def text_of(reply):
    return "\n".join(block["text"] for block in reply["result"]["content"])


class Client:
    def __init__(self, process, log, version, capabilities=None):
        self.process = process
        self.log = log
        self.version = version
        self.capabilities = capabilities or {}
        self.unclaimed = []
        # Several threads may share one client.
        self._reading = False
        self._arrival = threading.Condition()
        self._unread = bytearray()
        self._ids = itertools.count(1000)
        if version not in (MODERN, None):
            hello = {"capabilities": self.capabilities, "clientInfo": {"name": "t", "version": "1"}}
            self.initialize_result = self.ask("initialize", protocolVersion=version, **hello)[
                "result"
            ]
            self.notify("notifications/initialized")

    def write(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def notify(self, method, **params):
        self.write(json.dumps({"jsonrpc": "2.0", "method": method, "params": params}).encode())
        self.write(b"\n")

    def send(self, method, id=None, **params):
        id = next(self._ids) if id is None else id
        if self.version == MODERN:
            params["_meta"] = {
                "io.modelcontextprotocol/protocolVersion": MODERN,
                "io.modelcontextprotocol/clientCapabilities": self.capabilities,
                **params.get("_meta", {}),
            }
        request = {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
        self.write(json.dumps(request).encode() + b"\n")
        return id

    def read_line(self):
        while b"\n" not in self._unread:
            assert select.select([self.process.stdout], [], [], TIMEOUT)[0], self.log.read_text()
            chunk = os.read(self.process.stdout.fileno(), 1 << 20)
            assert chunk, self.log.read_text()
            self._unread += chunk
        line, _, self._unread = self._unread.partition(b"\n")
        return bytes(line)

    def expect(self, wanted):
        while True:
            with self._arrival:
                self._arrival.wait_for(
                    lambda: any(map(wanted, self.unclaimed)) or not self._reading
                )
                if found := next(filter(wanted, self.unclaimed), None):
                    self.unclaimed.remove(found)
                    return found
                self._reading = True
            try:
                self.unclaimed.append(json.loads(self.read_line()))
            finally:
                with self._arrival:
                    self._reading = False
                    self._arrival.notify_all()

    def reply(self, id):
        return self.expect(lambda message: "id" in message and repr(message["id"]) == repr(id))

    def notification(self, method):
        return self.expect(lambda message: message.get("method") == method)

    def ask(self, method, **params):
        return self.reply(self.send(method, **params))

    def begin(self, code="", tool="p__run", **params):
        return self.send("tools/call", name=tool, arguments={"code": code}, **params)

    def call(self, code="", tool="p__run", **params):
        return self.reply(self.begin(code, tool, **params))

    def text(self, code="", tool="p__run"):
        return text_of(self.call(code, tool))

    def names(self):
        return [tool["name"] for tool in self.ask("tools/list")["result"]["tools"]]

    def close(self):
        self.process.stdin.close()
        return self.process.wait(TIMEOUT)
