"""Searches the run's own log, a page at a time. It keeps nothing."""

import heapq
import unicodedata

from plugsup import Extension

MAX_HITS = 50
EXCERPT_BYTES = 600
# Before the first match. At four bytes each, they leave room for it.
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
    hits = heapq.nlargest(min(limit, MAX_HITS), scored(searchable(log(run)), words))
    texts = [f"[turn {turn}, {role}] {excerpt(text, words)}" for _, _, turn, role, text in hits]
    return "\n".join(texts) or "No message matches."


def log(run):
    offset = 0
    while page := run.ask("log/read", offset=offset)["messages"]:
        yield from page
        offset += len(page)


def searchable(messages):
    """Each with its text and calls. Searches are left out, or each would find itself."""
    searches = set()
    for message in messages:
        if message["role"] == "assistant":
            searches = {c["id"] for c in message["calls"] if c["tool"].split("__")[-1] == OWN_TOOL}
        calls = [
            f"{c['tool']}({c['arguments']})" for c in message["calls"] if c["id"] not in searches
        ]
        text = " ".join(" ".join([message["text"], *calls]).split())
        if text and message["call_id"] not in searches:
            yield message, text


def scored(messages, words):
    for position, (message, text) in enumerate(messages):
        folded = fold(text) if words else ""
        counts = [folded.count(word) for word in words]
        if all(counts):
            # In tenths, so that equal scores are equal: 1 for a word, and 0.1 for each repeat.
            score = sum(10 + count - 1 for count in counts)
            yield score, position, message["turn"], message["role"], text


def fold(text):
    if text.isascii():
        return text.lower()
    plain = unicodedata.normalize("NFKD", text).casefold()
    return "".join(each for each in plain if not unicodedata.combining(each))


def excerpt(text, words):
    if len(text.encode()) <= EXCERPT_BYTES:
        return text
    folded = fold(text)
    left, start = min((folded.find(word) for word in words), default=0), 0
    # Folding changes lengths, so the match's place in the original has to be counted out.
    while left > 0:
        left -= len(fold(text[start]))
        start += 1
    start = max(0, start - LEAD_CHARACTERS)
    rest = ("..." * (start > 0) + text[start:]).encode()
    if len(rest) > EXCERPT_BYTES:
        rest = rest[: EXCERPT_BYTES - 3] + b"..."
    return rest.decode(errors="ignore")


ext.serve()
