"""What can be read from a person's message without a model. Pure."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from supervisor.agent.flows.scope import MISSING, FlowScope
from supervisor.bundle.flows.expressions import unwrap_path
from supervisor.bundle.limits import WorkBudget

SHORTEST_PREFIX = 3

_PIECE = re.compile(r"\S{1,200}")
_WORD = re.compile(r"\w+(?:'\w+)?")
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)")
_LONGEST_NUMBER = 30

_NEGATIVE = re.compile(
    r"no|nope|nah|not|never|dont|cannot|\w+n't|cancel|wait|stop|hold|abort|decline|reject"
    r"|wrong|incorrect|change|instead"
)
_ASKING = re.compile(
    r"(what|why|how|when|where|who|which)('s)?|is|are|can|could|will|would|should|does|did"
)
_AFFIRMATIVE = re.compile(r"yes|yeah|yep|yup|ok|okay|sure|confirm|confirmed|correct|proceed")


def classify_confirmation(message: str) -> Literal["onConfirm", "onDecline", "onAmbiguous"]:
    """The branch of a confirm gate."""
    text = _folded(message)
    words = _WORD.findall(text)
    if words == ["n"] or any(map(_NEGATIVE.fullmatch, words)):
        return "onDecline"
    if "?" in text or any(map(_ASKING.fullmatch, words[:1])):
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
        return _named(resolver["values"], _folded(message), scope.budget)
    return [
        number
        for number in dict.fromkeys(_numbers(message))
        if resolver.get("min", number) <= number <= resolver.get("max", number)
    ]


def is_present(value: object) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, MISSING)


def is_verbatim(value: object, message: str) -> bool:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return True
    text = value if isinstance(value, str) else str(value).removesuffix(".0")
    return _folded(text) in _folded(message)


def _named(values: Sequence[str], text: str, budget: WorkBudget) -> list[str]:
    names = {_folded(value): value for value in reversed(values)}
    # Or "extra large" could never be chosen beside "large".
    if whole := names.get(text.strip()):
        return [whole]
    words = {word for word in _WORD.findall(text) if len(word) >= SHORTEST_PREFIX}
    budget.spend(len(names) * (len(words) + len(text) // 16))
    return [value for name, value in names.items() if _has_whole(text, name, budget)] or [
        value
        for name, value in names.items()
        if len(name) >= SHORTEST_PREFIX
        and any(name.startswith(word) or word.startswith(name) for word in words)
    ]


def _has_whole(text: str, name: str, budget: WorkBudget) -> bool:
    at = -1
    while (at := text.find(name, at + 1)) >= 0:
        budget.spend(len(name))
        end = at + len(name)
        if not (text[at - 1 : at].isalnum() or text[end : end + 1].isalnum()):
            return True
    return False


def _numbers(message: str) -> list[int | float]:
    written = (each.replace(",", "") for each in _NUMBER.findall(message))
    return [
        (float if "." in each else int)(each) for each in written if len(each) <= _LONGEST_NUMBER
    ]


def _folded(text: str) -> str:
    # Piece by piece: a long run of combining marks takes quadratic time, with no thread switch.
    text = _PIECE.sub(lambda piece: unicodedata.normalize("NFKC", piece[0]), text)
    return text.casefold().replace("\u2019", "'")
