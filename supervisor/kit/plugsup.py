"""The kit for plugsup's extensions: see docs/kit.md. Python 3.9 or later, and nothing else.

One thread reads the host's messages and runs each handler itself, holding the turn. A handler
that has to wait gives up the turn and leaves the reading to another thread. So handlers never
overlap except where they wait, and one that never waits costs no thread.
"""

from __future__ import annotations

import json
import os
import sys
import threading
from contextlib import contextmanager

TYPE_CHECKING = False  # Importing typing would slow the start of every extension.
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any, TypeVar

    Object = dict[str, Any]
    Handler = TypeVar("Handler", bound=Callable[..., Any])

__all__ = ["Cancelled", "Extension", "Refused", "Run"]

_PROTOCOL = 1
_MAX_STATE_BYTES = 256 * 1024
_FLAGS = ("self_gated", "bookkeeping", "parallel")


class Refused(Exception):
    """The host refused a service. Raise it yourself to fail with a message and no traceback."""


class Cancelled(BaseException):
    """Nobody waits for this handler's answer any more. It is raised once, where it waits."""


class Extension:
    """`options` has a JSON Schema for each option that the user may set. None takes any."""

    def __init__(self, options: dict[str, Object] | None = None) -> None:
        self.options: Object = {}
        self.powers: list[str] = []
        self._option_schemas = options
        self._setup: Callable[[Object], object] = lambda options: None
        self._begin: Callable[[Run], object] = lambda run: None
        self._points: dict[str, Callable[[Run, Object], Object | None]] = {}
        self._filters: dict[str, Object] = {}
        self._tools: dict[str, tuple[Callable[..., Any], Object]] = {}
        self._flagged: dict[str, set[str]] = {flag: set() for flag in _FLAGS}

    def setup(self, handler: Handler) -> Handler:
        """`handler(options)` runs once in each process. It may add tools and points."""
        self._setup = handler
        return handler

    def begin_run(self, handler: Handler) -> Handler:
        """`handler(run)` runs as a run begins, and again in the next process after a crash."""
        self._begin = handler
        return handler

    def on(self, point: str, **only: Any) -> Callable[[Handler], Handler]:
        """`handler(run, event)` answers at `point`, with a dict or None. `only` is the filter."""

        def add(handler: Handler) -> Handler:
            if point in self._points:
                raise ValueError(f"{point} has a handler already")
            self._points[point], self._filters[point] = handler, only
            return handler

        return add

    def tool(
        self,
        description: str,
        arguments: dict[str, Object] | None = None,
        *,
        self_gated: bool = False,
        bookkeeping: bool = False,
        parallel: bool = False,
        **definition: Any,
    ) -> Callable[[Handler], Handler]:
        """`handler(run, **arguments)` is a tool, and returns a text or a whole MCP result.

        `arguments` has a JSON Schema for each. `definition` adds to the MCP tool definition.
        """

        def add(handler: Handler) -> Handler:
            schema = _closed(arguments or {})
            if required := _required(handler, schema["properties"]):
                schema["required"] = required
            tool: Object = {"name": handler.__name__, "description": description}
            tool.update({"inputSchema": schema, **definition})
            if tool["name"] in self._tools:
                raise ValueError(f"there is a tool {tool['name']} already")
            self._tools[tool["name"]] = handler, tool
            flags = {"self_gated": self_gated, "bookkeeping": bookkeeping, "parallel": parallel}
            for flag in filter(flags.get, flags):
                self._flagged[flag].add(tool["name"])
            return handler

        return add

    def serve(self) -> None:
        """Answers the host until it closes stdin."""
        _Link(self).serve()

    def _initialize(self, hello: Object) -> Object:
        if _PROTOCOL not in hello["protocols"]:
            raise Refused(f"this kit speaks only protocol {_PROTOCOL}")
        self.powers, self.options = hello.get("powers", []), hello.get("options", {})
        if self._option_schemas is not None:
            self.options = _checked(self.options, _closed(self._option_schemas), "options")
        self._setup(self.options)
        return {"protocol": _PROTOCOL}

    def _interest(self, run: Run) -> Object:
        self._begin(run)
        if run._declined:
            return {"decline": True}
        flags = {flag: sorted(self._flagged[flag].intersection(run.tools)) for flag in _FLAGS}
        return {"wants": run.wants, "tools": run.tools, **flags}

    def _call(self, run: Run, call: Object) -> Object:
        if call["name"] not in run.tools:
            raise Refused(f"there is no tool {call['name']}")
        handler, tool = self._tools[call["name"]]
        arguments = _checked(call.get("arguments") or {}, tool["inputSchema"], "arguments")
        answer = handler(run, **arguments)
        if isinstance(answer, dict) and "content" in answer:
            return answer
        if not isinstance(answer, str):
            raise TypeError("a tool returns a text, or a dict with `content`")
        return {"content": [{"type": "text", "text": answer}]}


class Run:
    """One run, as a handler gets it. `wants` and `tools` may be changed in `begin_run`."""

    def __init__(self, link: _Link, beginning: Object) -> None:
        extension = link.extension
        self.id: str = beginning["run"]
        self.info: Object = beginning["info"]
        self.options: Object = extension.options
        self.state: Any = {} if beginning.get("state") is None else beginning["state"]
        self.wants: dict[str, Object] = {p: dict(f) for p, f in extension._filters.items()}
        self.tools: list[str] = list(extension._tools)
        self._link = link
        self._declined = False
        self._handed_over = _encode(self.state)

    @property
    def call(self) -> str:
        """In a tool: the id of its call."""
        return str(self._link.task().params.get("call", ""))

    @property
    def meta(self) -> Object:
        """In a tool: the `_meta` of its call."""
        return self._link.task().params.get("_meta") or {}

    def decline(self) -> None:
        """In `begin_run`: sit this run out."""
        self._declined = True

    def ask(self, service: str, /, **params: Any) -> Object:
        """Asks for a host service, and lets other handlers run meanwhile. Raises Refused."""
        with self.blocking():
            return self._link.ask(service, {**params, "run": self.id})

    def progress(self, message: str = "") -> None:
        """In a tool: says that it is still at work, which extends the call's timeout."""
        token, task = self.meta.get("progressToken"), self._link.task()
        if token is not None:
            task.progress += 1
            news = {"progressToken": token, "progress": task.progress, "message": message}
            self._link.send({"method": "notifications/progress", "params": news})

    @contextmanager
    def blocking(self) -> Iterator[None]:
        """Lets other handlers run during slow work, which must leave `state` alone."""
        task = self._link.task()
        if not task.has_turn:
            yield
            return
        self._hand_over()
        self._link.give_up_turn(task)
        try:
            yield
        finally:
            self._link.take_turn(task)
        task.heed_cancel()

    def _hand_over(self) -> None:
        try:
            state = _encode(self.state)
            if len(state) > _MAX_STATE_BYTES:
                raise ValueError(f"it is over {_MAX_STATE_BYTES} bytes")
        except (TypeError, ValueError) as fault:
            # Or every later handler of this run would fail too.
            self.state = json.loads(self._handed_over)
            raise Refused(f"run.state can't be handed over, and was put back: {fault}") from None
        if state != self._handed_over:
            self._handed_over = state
            self._link.write(_STATE % (_encode(self.id), state))


_STATE = b'{"jsonrpc":"2.0","method":"state","params":{"run":%b,"state":%b}}\n'


class _Task:
    """One message of the host's, while it is being handled."""

    def __init__(self, params: Object) -> None:
        self.params = params
        self.has_turn = self.reads = self.cancelled = self._heeded = False
        self.progress = 0

    def must_stop(self) -> bool:
        return self.cancelled and not self._heeded

    def heed_cancel(self) -> None:
        if self.must_stop():
            self._heeded = True  # So that a `finally` can still ask for services.
            raise Cancelled


class _Link:
    def __init__(self, extension: Extension) -> None:
        self.extension = extension
        # Neither print nor a subprocess may touch the protocol's pipes.
        self._input, self._output = os.fdopen(os.dup(0), "rb"), os.dup(1)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        sys.stdout.flush()
        sys.stdout = sys.stderr
        self._turn, self._writing = threading.Lock(), threading.Lock()
        # Held by the thread that reads. The spare ones wait for it.
        self._reading, self._spares = threading.Lock(), 0
        self._news = threading.Condition()
        self._local = threading.local()
        self._runs: dict[str, Run] = {}
        self._tasks: dict[object, _Task] = {}
        self._replies: dict[int, Object | None] = {}
        self._last_id = 0
        self._ended = False

    def serve(self) -> None:
        while not self._ended:
            self._reading.acquire()
            self._read()

    def task(self) -> _Task:
        """A thread of the author's own has none, and gets one that nothing cancels."""
        return getattr(self._local, "task", None) or _Task({})

    def take_turn(self, task: _Task) -> None:
        self._turn.acquire()
        task.has_turn = True

    def give_up_turn(self, task: _Task) -> None:
        if task.reads:
            if self._spares:
                self._spares -= 1
            else:
                threading.Thread(target=self.serve, daemon=True).start()
            self._reading.release()
        task.reads = task.has_turn = False
        self._turn.release()

    def send(self, message: Object) -> None:
        self.write(_encode({"jsonrpc": "2.0", **message}) + b"\n")

    def write(self, line: bytes) -> None:
        rest = memoryview(line)
        with self._writing:
            try:
                while rest:
                    rest = rest[os.write(self._output, rest) :]
            except BrokenPipeError:
                pass  # The host is gone, so stdin is about to end.

    def ask(self, service: str, params: Object) -> Object:
        task = self.task()
        task.heed_cancel()
        with self._news:
            number = self._last_id = self._last_id + 1
            self._replies[number] = None
        try:
            self.send({"id": number, "method": service, "params": params})
            with self._news:
                self._news.wait_for(
                    lambda: self._replies[number] or task.must_stop() or self._ended
                )
        finally:
            with self._news:
                reply = self._replies.pop(number)
        if reply is None:
            self.send({"method": "notifications/cancelled", "params": {"requestId": number}})
            task.heed_cancel()
            raise Cancelled
        if "error" in reply:
            raise Refused(reply["error"].get("message", "refused"))
        return reply.get("result") or {}

    def _read(self) -> None:
        still_reading = True
        try:
            while still_reading and not self._ended and (line := self._input.readline()):
                still_reading = self._receive(_decode(line.decode()))
        finally:
            if still_reading:
                with self._news:
                    self._ended = True
                    self._news.notify_all()
                self._reading.release()

    def _receive(self, message: Object) -> bool:
        """Whether this thread is still the one that reads."""
        method, params = message.get("method"), message.get("params") or {}
        if method == "end_run":
            self._runs.pop(params["run"], None)
        elif method is None or method == "notifications/cancelled":
            with self._news:
                if method is None and message.get("id") in self._replies:
                    self._replies[message["id"]] = message
                elif task := self._tasks.get(params.get("requestId")):
                    task.cancelled = True
                self._news.notify_all()
        elif method in _METHODS or method in self.extension._points:
            return self._handle(message.get("id"), method, _Task(params))
        elif "id" in message:
            self.send({"id": message["id"], "error": {"code": -32601, "message": "unknown method"}})
        return True

    def _handle(self, number: object, method: str, task: _Task) -> bool:
        self._local.task, task.reads = task, True
        if number is not None:
            self._tasks[number] = task
        self.take_turn(task)
        try:
            try:
                result = self._answer(method, task.params)
                if number is not None and not task.cancelled:
                    self.send({"id": number, "result": result})
            except Exception as fault:
                failure = _failure(method, fault)
                if number is not None and not task.cancelled:
                    self.send({"id": number, **failure})
        except Cancelled:
            pass
        except SystemExit as leaving:
            # On any thread but the first it would end only that thread, and leave a call open.
            if not isinstance(leaving.code, (int, type(None))):
                print(leaving.code, flush=True)
                os._exit(1)
            os._exit(leaving.code or 0)
        finally:
            self._tasks.pop(number, None)
            self._spares += not task.reads
            self._turn.release()
        return task.reads

    def _answer(self, method: str, params: Object) -> Object | None:
        extension = self.extension
        if method == "initialize":
            return extension._initialize(params)
        if method == "tools/list":
            return {"tools": [tool for _, tool in extension._tools.values()]}
        if method == "begin_run":
            self._runs[params["run"]] = Run(self, params)
        run = self._runs.get(params["run"])
        if run is None:
            raise Refused("that run has ended")
        try:
            if method == "begin_run":
                return extension._interest(run)
            if method == "tools/call":
                return extension._call(run, params)
            return extension._points[method](run, params)
        finally:
            if run._declined:
                self._runs.pop(run.id, None)
            elif run.id in self._runs:
                run._hand_over()


_METHODS = frozenset(("initialize", "tools/list", "begin_run", "tools/call"))
_dumps = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def _integer(digits: str) -> float:
    """Python refuses a long one, and anyone's arguments or result may hold that."""
    return int(digits) if len(digits) <= 640 else float(digits)


_decode = json.JSONDecoder(parse_int=_integer).decode


def _encode(value: object) -> bytes:
    return _dumps(value).encode("utf-8", "replace")  # Half a surrogate pair is not UTF-8.


def _failure(method: str, fault: Exception) -> Object:
    message = str(fault)
    if not isinstance(fault, Refused):
        sys.excepthook(type(fault), fault, fault.__traceback__)
        message = f"{type(fault).__name__}: {fault}"
    if method == "tools/call":
        return {"result": {"content": [{"type": "text", "text": message}], "isError": True}}
    return {"error": {"code": -32603, "message": message}}


def _closed(properties: dict[str, Object]) -> Object:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _required(handler: Callable[..., Any], properties: dict[str, Object]) -> list[str]:
    """The arguments that have a default neither in Python nor in their schema."""
    handler = getattr(handler, "__wrapped__", handler)
    code = handler.__code__
    names = code.co_varnames[: code.co_argcount - len(handler.__defaults__ or ())]
    names += code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    bare = set(names).difference(handler.__kwdefaults__ or ())
    return [name for name, schema in properties.items() if name in bare and "default" not in schema]


_TYPES: dict[str, tuple[str, tuple[type, ...]]] = {
    "string": ("a string", (str,)),
    "integer": ("a whole number", (int,)),
    "number": ("a number", (int, float)),
    "boolean": ("true or false", (bool,)),
    "array": ("an array", (list,)),
    "object": ("an object", (dict,)),
    "null": ("null", (type(None),)),
}
_BOUNDS = {
    int: ("minimum", "maximum", "be {}"),
    float: ("minimum", "maximum", "be {}"),
    str: ("minLength", "maxLength", "have {} characters"),
    list: ("minItems", "maxItems", "have {} items"),
}


def _checked(value: Any, schema: object, where: str) -> Any:
    """`value`, with its defaults. Raises Refused if it breaks a simple part of the schema."""
    if not isinstance(schema, dict):
        return value
    types = schema.get("type", ())
    types = [types] if isinstance(types, str) else types
    if "integer" in types and type(value) is float and value.is_integer():
        value = int(value)
    if types and not any(type(value) in _TYPES[name][1] for name in types):
        raise Refused(f"{where} must be {' or '.join(_TYPES[name][0] for name in types)}")
    if "enum" in schema and value not in schema["enum"]:
        raise Refused(f"{where} must be one of {', '.join(map(_dumps, schema['enum']))}")
    if type(value) in _BOUNDS:
        least, most, demand = _BOUNDS[type(value)]
        size = len(value) if isinstance(value, (str, list)) else value
        if size < schema.get(least, size):
            raise Refused(f"{where} must {demand.format(f'at least {schema[least]}')}")
        if size > schema.get(most, size):
            raise Refused(f"{where} must {demand.format(f'at most {schema[most]}')}")
    if isinstance(value, list) and "items" in schema:
        return [_checked(item, schema["items"], f"{where}[{i}]") for i, item in enumerate(value)]
    return _members(value, schema, where) if isinstance(value, dict) else value


def _members(value: Object, schema: Object, where: str) -> Object:
    known, required = schema.get("properties", {}), schema.get("required", ())
    others = schema.get("additionalProperties")
    found = {
        name: json.loads(_dumps(each["default"]))  # A copy, which the handler may change.
        for name, each in known.items()
        if isinstance(each, dict) and "default" in each
    }
    for name, member in value.items():
        if name not in known and others is False:
            raise Refused(
                f"{where}.{name[:80]} is unknown; known are: {', '.join(known) or 'none'}"
            )
        # Some models write null for what they mean to leave out.
        if member is not None or name in required or name not in known:
            found[name] = _checked(member, known.get(name, others), f"{where}.{name[:80]}")
    for name in required:
        if name not in found:
            raise Refused(f"{where}.{name} is missing")
    return found
