"""Read a person's message without a model: a collect node's resolvers, and yes or no."""

import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from supervisor.agent.flows.scope import MISSING, FlowScope
from supervisor.bundle.flows.expressions import unwrap_path
from supervisor.bundle.limits import WorkBudget

_MIN_PREFIX = 3

_PIECE = re.compile(r"\S{1,200}")
_WORD = re.compile(r"\w+(?:'\w+)?")
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)")
_MAX_DIGITS = 30

_NEGATIVE = re.compile(
    r"no|nope|nah|not|never|dont|cannot|\w+n't|cancel|wait|stop|hold|abort|decline|reject"
    r"|wrong|incorrect|change|instead"
)
_QUESTION_WORD = re.compile(
    r"(what|why|how|when|where|who|which)('s)?|is|are|can|could|will|would|should|does|did"
)
_AFFIRMATIVE = re.compile(r"yes|yeah|yep|yup|ok|okay|sure|confirm|confirmed|correct|proceed")


def confirm_branch(message: str) -> Literal["onConfirm", "onDecline", "onAmbiguous"]:
    """The branch that a confirm gate takes. A no beats a question, which beats a yes."""
    text = _normalise(message)
    words = _WORD.findall(text)
    if words == ["n"] or any(map(_NEGATIVE.fullmatch, words)):
        return "onDecline"
    if "?" in text or any(map(_QUESTION_WORD.fullmatch, words[:1])):
        return "onAmbiguous"
    is_yes = words == ["y"] or any(map(_AFFIRMATIVE.fullmatch, words[:3]))
    return "onConfirm" if is_yes else "onAmbiguous"


def run_resolver(resolver: Mapping[str, Any], message: str, scope: FlowScope) -> list[Any]:
    """The distinct values that a resolver finds for its field."""
    if resolver["kind"] == "jsonpath":
        is_allowed = unwrap_path(resolver["path"]).partition(".")[0] in ("input", "state")
        value = scope.get(resolver["path"]) if is_allowed else MISSING
        return [value] if is_present(value) else []
    scope.budget.spend(16 * len(message))
    if resolver["kind"] == "enum_check":
        return _enum_matches(resolver["values"], _normalise(message), scope.budget)
    lowest, highest = resolver.get("min", -math.inf), resolver.get("max", math.inf)
    return [number for number in dict.fromkeys(_numbers(message)) if lowest <= number <= highest]


def is_present(value: object) -> bool:
    """Whether a value fills a field. Null and blank text do not."""
    return bool(value.strip()) if isinstance(value, str) else value not in (None, MISSING)


def is_verbatim(value: object, message: str) -> bool:
    """Whether a string or number occurs in the message. Any other value passes."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return True
    text = value if isinstance(value, str) else str(value).removesuffix(".0")
    return _normalise(text) in _normalise(message)


def _enum_matches(values: Sequence[str], text: str, budget: WorkBudget) -> list[str]:
    """The enum values that the text names: as all of it, else as whole words, else by a prefix."""
    names = {_normalise(value): value for value in reversed(values)}
    # First, or "extra large" could never be chosen beside "large".
    if exact := names.get(text.strip()):
        return [exact]
    words = {word for word in _WORD.findall(text) if len(word) >= _MIN_PREFIX}
    budget.spend(len(names) * (len(words) + len(text) // 16))
    if named := [value for name, value in names.items() if _occurs_as_word(text, name, budget)]:
        return named
    return [value for name, value in names.items() if _shares_prefix(name, words)]


def _shares_prefix(name: str, words: set[str]) -> bool:
    is_long_enough = len(name) >= _MIN_PREFIX
    return is_long_enough and any(name.startswith(word) or word.startswith(name) for word in words)


def _occurs_as_word(text: str, name: str, budget: WorkBudget) -> bool:
    """Whether `name` occurs in the text with no letter or digit on either side."""
    start = -1
    while (start := text.find(name, start + 1)) >= 0:
        budget.spend(len(name))
        end = start + len(name)
        if not (text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()):
            return True
    return False


def _numbers(message: str) -> Iterator[int | float]:
    for written in _NUMBER.findall(message):
        if len(digits := written.replace(",", "")) <= _MAX_DIGITS:
            yield float(digits) if "." in digits else int(digits)


def _normalise(text: str) -> str:
    """The text in a form for comparing: NFKC, without case, and with plain apostrophes.

    It is normalised piece by piece. A long run of combining marks would take quadratic time,
    during which no other thread could run.
    """
    text = _PIECE.sub(lambda piece: unicodedata.normalize("NFKC", piece[0]), text)
    return text.casefold().replace("\u2019", "'")
