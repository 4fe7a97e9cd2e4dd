"""Gives the model a tool that searches the run's own log.

It reads the log a page at a time, and keeps no state.
"""

import heapq
import unicodedata

from plugsup import Extension

MAX_HITS = 50
EXCERPT_BYTES = 600
# Characters shown before the first match. Even at four bytes each, they leave room for the match.
LEAD_CHARACTERS = 100
OWN_TOOL = "session_query"

ext = Extension(options={})


@ext.begin_run
def begin(run):
    if "log/read" not in run.info["services"]:
        run.decline()


@ext.tool(
    "Search this session's messages, including those that have left your context. "
    "Every word must occur. With no query, it lists the latest.",
    {
        "query": {"type": "string", "maxLength": 2000},
        "limit": {"type": "integer", "minimum": 1, "description": "By default 10; at most 50."},
    },
    self_gated=True,
    parallel=True,
    annotations={"readOnlyHint": True},
)
def session_query(run, query="", limit=10):
    words = set(fold(query).split())
    hits = heapq.nlargest(min(limit, MAX_HITS), scored(searchable(read_log(run)), words))
    texts = [f"[turn {turn}, {role}] {excerpt(text, words)}" for _, _, turn, role, text in hits]
    return "\n".join(texts) or "No message matches."


def read_log(run):
    offset = 0
    while page := run.ask("log/read", offset=offset)["messages"]:
        yield from page
        offset += len(page)


def searchable(messages):
    """Yield each message with its text and calls, leaving out searches: each would find itself."""
    search_ids = set()
    for message in messages:
        if message["role"] == "assistant":
            search_ids = {call["id"] for call in message["calls"] if is_search(call)}
        calls = [call for call in message["calls"] if call["id"] not in search_ids]
        parts = [message["text"], *(f"{call['tool']}({call['arguments']})" for call in calls)]
        text = " ".join(" ".join(parts).split())
        if text and message["call_id"] not in search_ids:
            yield message, text


def is_search(call):
    return call["tool"].split("__")[-1] == OWN_TOOL


def scored(messages, words):
    """Yield (score, position, turn, role, text) for each message that has all the words."""
    for position, (message, text) in enumerate(messages):
        folded = fold(text) if words else ""
        counts = [folded.count(word) for word in words]
        if all(counts):
            # In tenths, so that equal scores are equal: 1 for a word, and 0.1 for each repeat.
            score = sum(10 + count - 1 for count in counts)
            yield score, position, message["turn"], message["role"], text


def fold(text):
    """Drop case and accents, for matching."""
    if text.isascii():
        return text.lower()
    plain = unicodedata.normalize("NFKD", text).casefold()
    return "".join(char for char in plain if not unicodedata.combining(char))


def excerpt(text, words):
    """Cut a long text to the part around its first match."""
    if len(text.encode()) <= EXCERPT_BYTES:
        return text
    folded = fold(text)
    to_skip, start = min((folded.find(word) for word in words), default=0), 0
    # Folding changes lengths, so the match's place in the original has to be counted out.
    while to_skip > 0:
        to_skip -= len(fold(text[start]))
        start += 1
    if start > LEAD_CHARACTERS:
        text = "..." + text[start - LEAD_CHARACTERS :]
    rest = text.encode()
    if len(rest) > EXCERPT_BYTES:
        rest = rest[: EXCERPT_BYTES - 3] + b"..."
    return rest.decode(errors="ignore")


ext.serve()
