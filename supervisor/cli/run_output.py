"""What `plugsup run` shows of a run. Only the model's answer goes to stdout."""

import re
import sys
from typing import TYPE_CHECKING

import click
import msgspec
from attrs import asdict

from supervisor.cli.printing import say, say_json
from supervisor.cli.prompts import is_yes, read_line, shorten
from supervisor.extproto.values import Usage
from supervisor.text import printable

if TYPE_CHECKING:
    from supervisor.agent.values import AgentEvent, ParkedQuestion, Result

SHOWN = 160
# Controls and the marks that reorder text. An answer keeps its joiners and its no-break spaces.
_ACTIVE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class RunPrinter:
    """Text can't be taken back, so what `streams` may hold more than the final answer."""

    def __init__(self, as_json: bool, streams: bool) -> None:
        self._as_json, self._streams = as_json, streams
        self.id = ""
        self._usage = Usage()
        self._turns = 0
        # What the model has said in this turn, and whether its last line is still open.
        self._said: list[str] = []
        self._is_mid_line = False
        self._asked: ParkedQuestion | None = None

    def hear(self, event: "AgentEvent") -> None:
        if not event.depth:
            self.id = event.text if event.kind == "start" else self.id
            self._turns += event.kind == "turn"
            if event.kind == "end":  # `conclude` says more.
                self._usage += event.usage
                return
        if self._as_json:
            told = {key: value for key, value in asdict(event).items() if value}
            say_json({"event": told.pop("kind"), **told})
        elif event.kind in ("call", "note") or (event.kind == "result" and event.is_error):
            if event.kind == "call" and not event.depth:
                self._set_aside()
            label = {"call": "> {}", "result": "! {}:", "note": "[{}]"}[event.kind]
            text = shorten(event.text, 1000 if event.kind == "note" else SHOWN)
            self._tell(f"{'  ' * event.depth}{label.format(shorten(event.source, SHOWN))} {text}")
        elif event.depth:
            return
        elif event.kind == "text":
            self._said.append(event.text)
            if self._streams:
                self._write(event.text)
        elif event.kind == "turn":
            self._set_aside()
        elif event.kind == "retract":
            self._said = []
            self._end_line()

    def conclude(self, result: "Result", again: str) -> None:
        """`again` is the command that resumes it."""
        if self._as_json:
            kept = "stop_reason", "final", "failure", "question", "replies", "goal"
            told = msgspec.to_builtins({key: getattr(result, key) for key in kept})
            totals = {"turns": self._turns, "usage": asdict(self._usage)}
            say_json({"event": "end", "id": result.id, **told, **totals})
            return
        if not (self._streams and self._turns):
            self._write(result.final)
        self._end_line()
        for name, reply in result.replies.items():
            say(f"{name}: {msgspec.json.encode(reply).decode()}", err=bool(self._turns))
        if result.failure:
            self._tell(f"plugsup: {printable(result.failure)}")
        if (
            result.stop_reason == "parked"
            and result.question
            and result.question is not self._asked
        ):
            self._show(result.question)
        if self._turns or self._usage.input_tokens:
            usage, turns = self._usage, self._turns
            self._tell(
                f"plugsup: {result.stop_reason} after {turns} turn{'s' * (turns != 1)}; "
                f"{usage.input_tokens} tokens in ({usage.cached_tokens} cached), "
                f"{usage.output_tokens} out{f'; run {result.id}' * bool(result.id)}"
            )
        elif not result.failure and result.stop_reason not in ("parked", "controlled"):
            self._tell(f"plugsup: {result.stop_reason}, with no new turn")
        if again:
            self._tell(f"plugsup: {again}")

    async def approve(self, question: str) -> bool:
        for line in question.split("\n"):
            self._tell(line)
        return is_yes(await read_line("[y/N] "))

    async def answer(self, question: "ParkedQuestion") -> str | None:
        """None if the person ends the input. Numbers stand for their options."""
        self._asked = question
        self._show(question)
        while (line := await read_line("? ")) == "":
            pass
        labels = {str(n): each.label for n, each in enumerate(question.options, 1)}
        picked = (line or "").replace(",", " ").split()
        if picked and set(picked) <= labels.keys() and (question.multi or len(picked) == 1):
            return ", ".join(labels[each] for each in picked).strip() or line
        return line

    def _show(self, question: "ParkedQuestion") -> None:
        """Each line is marked, so that none can pass for a question of plugsup's own."""
        for line in question.question.splitlines():
            self._tell(f"[question] {line.expandtabs()}")
        for number, each in enumerate(question.options, 1):
            more = f": {each.description}" * bool(each.description)
            self._tell(f"[question]   {number}. {each.label}{more}")

    def _set_aside(self) -> None:
        """What the model said was not its answer after all."""
        said, self._said = "".join(self._said), []
        self._end_line()
        for line in () if self._streams else said.strip().splitlines():
            self._tell(f"| {line.expandtabs()}")

    def _write(self, text: str) -> None:
        if text := _ACTIVE.sub(lambda found: printable(found[0]), text.replace("\r", "")):
            click.echo(text, nl=False)
            self._is_mid_line = not text.endswith("\n")

    def _end_line(self) -> None:
        if self._is_mid_line:
            self._write("\n")

    def _tell(self, line: str) -> None:
        if sys.stdout.isatty():
            self._end_line()
        say(line, err=True)
