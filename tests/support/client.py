"""An MCP client over stdio that returns messages as they are, and can send anything at all."""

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
    """Talks to `process` in the MCP `version`, or with None skips the handshake.

    `log` is the file with the process's stderr, which is shown if it fails to answer. Messages that
    have been read and that nobody has waited for yet are in `unclaimed`.
    """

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
            params = {
                "capabilities": self.capabilities,
                "clientInfo": {"name": "t", "version": "1"},
            }
            self.initialize_result = self.ask("initialize", protocolVersion=version, **params)[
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
        """Send a request, and return its id."""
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

    def expect(self, matches):
        """Wait for a message for which `matches` is true, and return it."""
        while True:
            with self._arrival:
                self._arrival.wait_for(
                    lambda: any(map(matches, self.unclaimed)) or not self._reading
                )
                if message := next(filter(matches, self.unclaimed), None):
                    self.unclaimed.remove(message)
                    return message
                self._reading = True
            try:
                self.unclaimed.append(json.loads(self.read_line()))
            finally:
                with self._arrival:
                    self._reading = False
                    self._arrival.notify_all()

    def reply(self, id):
        """Wait for the reply with this id. 1, 1.0, True and "1" are different ids."""
        return self.expect(lambda message: "id" in message and repr(message["id"]) == repr(id))

    def notification(self, method):
        return self.expect(lambda message: message.get("method") == method)

    def ask(self, method, **params):
        """Send a request, and wait for its reply."""
        return self.reply(self.send(method, **params))

    def begin(self, code="", tool="p__run", **params):
        """Send a call of a puppet's tool, and return its id without waiting."""
        return self.send("tools/call", name=tool, arguments={"code": code}, **params)

    def call(self, code="", tool="p__run", **params):
        """Call a puppet's tool, which executes `code`, and return the reply."""
        return self.reply(self.begin(code, tool, **params))

    def text(self, code="", tool="p__run"):
        return text_of(self.call(code, tool))

    def names(self):
        """The names of the tools that are listed."""
        return [tool["name"] for tool in self.ask("tools/list")["result"]["tools"]]

    def close(self):
        """Close the process's stdin, and return its exit status."""
        self.process.stdin.close()
        return self.process.wait(TIMEOUT)
