"""One headless run of a client, in which the test plays the model.

The client's request for a turn stays open until the test makes its next call. So a check reads
from top to bottom, and may change the machine between two calls.
"""

import json
import queue
import re
import subprocess
from contextlib import contextmanager, suppress
from secrets import token_hex

from tests.clients.servers import SERVERS
from tests.servers.machine import PROJECT, SCRATCH
from tests.support.endpoints import Endpoint, ErrorStatus, RawResponse

SECONDS_PER_TURN = 240


class CheckError(Exception):
    """Something is not as it should be."""


def plain_name(name):
    """`server_tool`, whichever way a client spells a tool, bare or through plugsup."""
    return re.sub(r"[\W_]+", "_", name).removeprefix("mcp_").removeprefix("plugsup_")


class Model(Endpoint):
    """An endpoint that hands each turn's request to the test, and waits for its step."""

    def __init__(self, api):
        super().__init__("anthropic")
        self.api, self.turns, self.steps = api, queue.Queue(), queue.Queue()

    def step_for(self, path, headers, raw):
        if self.api.path not in path:
            return ErrorStatus(404)
        body, step = json.loads(raw), "Done."
        # A request without tools is the client's own, such as for the session's title.
        if body.get("tools"):
            self.turns.put(body)
            step = self.steps.get()
        return RawResponse(self.api.events(step, f"call_{token_hex(8)}"))


class Session:
    """A running client. `first_request` and `request`, its last, are what it sent to the model."""

    def __init__(self, model, process, log):
        self._model, self._process, self._log = model, process, log
        self.first_request = self.request = self._next_request()
        if search := model.api.search(SERVERS):
            self._take(search)

    @property
    def tools(self):
        """The client's names for the servers' tools that the model knows of, by plain name."""
        names = {plain_name(name): name for name in self._model.api.tools(self.request)}
        return {plain: name for plain, name in names.items() if plain.split("_")[0] in SERVERS}

    def call(self, server, tool, arguments):
        """Call a tool as the model, and return the text that the model gets back."""
        self.begin(server, tool, arguments)
        return self.finish()

    def begin(self, server, tool, arguments):
        if not (name := self.tools.get(plain_name(f"{server}_{tool}"))):
            raise CheckError(f"the model was not told of {server}'s tool {tool}")
        if load := self._model.api.load(name):
            self._take(load)
        print(f"call: {name} {json.dumps(arguments)}", file=self._log, flush=True)
        self._model.steps.put((name, arguments))

    def finish(self):
        self.request = self._next_request()
        result = self._model.api.result(self.request)
        print(f"result: {result[:2000]}", file=self._log, flush=True)
        return result

    def _take(self, step):
        self._model.steps.put(step)
        self.request = self._next_request()

    def _next_request(self):
        for _ in range(SECONDS_PER_TURN):
            with suppress(queue.Empty):
                return self._model.turns.get(timeout=1)
            if self._process.poll() is not None:
                raise CheckError(f"the client ended with status {self._process.returncode}")
        raise CheckError(f"the client sent the model nothing for {SECONDS_PER_TURN} s")


@contextmanager
def open_session(client, *, waits=False):
    """Start a client in the project. With `waits` it is told to wait for slow servers."""
    with Model(client.api) as model, open(SCRATCH / f"{client.key}.log", "a") as log:
        script = f"URL={model.url}; {client.waiting if waits else ''}\n{client.headless}"
        print(f"$ {script}", file=log, flush=True)
        process = subprocess.Popen(
            ["bash", "-c", script], cwd=PROJECT, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        try:
            yield Session(model, process, log)
        finally:
            model.steps.put("Done.")
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()
            process.wait()
