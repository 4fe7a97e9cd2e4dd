"""Pick, from the end of a dead process's output, the lines that say what went wrong. Pure.

Runtimes print an error and then much else: stack frames, the error's properties, a version, advice
on debugging. Those lines are dropped first. Of the rest, the *error line* is the last that reads
like an error, since a chain of causes ends with the one that explains most.
"""

import re
from collections.abc import Iterator

from msgspec import Struct

from supervisor.text import printable

LAST_LINES = 5
LINE_LENGTH = 300

# The frame that Python draws around the members of an exception group.
_GROUP_MARGIN = re.compile(r" +[|+](?: |$)")
_CLUTTER = re.compile(
    "|".join(
        (
            r"\s+at \S",  # A frame of JavaScript, Java, .NET or Rust.
            r"\s*\.\.\. \d+ (more|common frames|lines matching)",
            r"\s*[\^~]+$|\s*[\]})]+,?$|[\s+=-]+(\d+ -+)?$",  # Markers, brackets and rules.
            r"Node\.js v\d|Bun v\d|\(Use `node |Require stack:$|- /",
            r"\s+(errno|code|syscall|path|address|port|url|requireStack): ",
            r"npm (error|ERR!) (A complete log|Log files|You can rerun)|npm notice",
            r"(Exception Group )?Traceback \(most recent|(Base)?ExceptionGroup: unhandled errors",
            r"During handling of the above|The above exception was|\s+For further information",
            r"(PHP )?Stack trace:$|#\d+ (.*\(\d+\): |\{main\}|\[internal)|\s+thrown in ",
            r"stack backtrace:$|\s+\d+: +(0x|[\w<]\S*(::| as )|_|main$|rust_)",
            r"note: (run with `RUST_BACKTRACE|Some details are omitted)",
            r"\s+from \S+:\d+:in ",  # A frame of Ruby.
        )
    )
)
# A frame of Python, or a place in Node's own code. Its source follows, indented.
_FRAME = re.compile(r' +File ".*", line \d+|node:\S+:\d+$')
_GO_DUMP = re.compile(r"goroutine \d+ .*\]:$|runtime stack:$")
_ERROR = re.compile(
    r"(Error|Exception)(:| \[|$)|\b(?i:error|fatal|panic)(:|\])|\b(ERROR|FATAL|CRITICAL)\b"
    r"|^Caused by|panicked at|^npm (error|ERR!) |: (command )?not found$"
)
# After a line like this, the message itself comes on the next.
_INTRODUCTION = re.compile(r":$|validation errors? for \S+$")


class LastWords(Struct, frozen=True):
    """A process's last few `lines` that tell anything, and the `error` line, which is among them.

    If no line reads like an error, `error` is the last one. All are printable.
    """

    lines: list[str] = []
    error: str = ""
    has_error: bool = False
    stream: str = "stderr"


def last_words(output: str, stream: str = "stderr") -> LastWords:
    written = [line[: 4 * LINE_LENGTH].rstrip() for line in output.split("\n") if line.strip()]
    if not (lines := list(_without_clutter(written)) or written):
        return LastWords()
    shown, error = lines[-LAST_LINES:], lines[-1]
    errors = [number for number, line in enumerate(lines) if _ERROR.search(line)]
    if errors:
        error, *following = lines[errors[-1] :]
        if len(following) >= LAST_LINES:
            shown = [error, *following[:2], "...", *following[-2:]]
        if following and _INTRODUCTION.search(error):
            error += f" {following[0].strip()}"
    shown = [printable(line, LINE_LENGTH) for line in shown]
    return LastWords(shown, printable(error.strip(), LINE_LENGTH), bool(errors), stream)


def _without_clutter(lines: list[str]) -> Iterator[str]:
    in_frame = False
    for line in lines:
        if _GO_DUMP.match(line):
            return
        if margin := _GROUP_MARGIN.match(line):
            line = line[margin.end() :]
        in_frame = bool(_FRAME.match(line)) or (in_frame and line[:1] == " ")
        if line and not in_frame and not _CLUTTER.match(line):
            yield line
