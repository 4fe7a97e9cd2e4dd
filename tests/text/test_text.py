"""The guards for untrusted text."""

import json

from hypothesis import given
from hypothesis import strategies as st

from supervisor.text import NestingMeter, printable

tricky = st.text('[]{}"\\a\né', max_size=8)
documents = st.recursive(
    tricky | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(tricky, inner, max_size=3),
)


def depth(value):
    if isinstance(value, dict | list):
        return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)
    return 0


@given(documents, st.integers(1, 9))
def test_nesting_is_the_true_depth_wherever_the_text_is_cut(document, size):
    text, nesting = json.dumps(document).encode(), NestingMeter()
    for start in range(0, len(text), size):
        nesting.feed(text[start : start + size])
    assert nesting.deepest == depth(document)


@given(st.text(st.characters()))
def test_any_text_becomes_printable(text):
    assert printable(text).isprintable()


def test_controls_are_spelled_out_and_accents_kept():
    assert printable("é\x1b[2J\n\u202e\udcff") == r"é\x1b[2J\n\u202e\udcff"
    assert printable("abcdef", 3) == "abc..."


def test_a_cut_after_a_backslash_hides_no_bracket():
    cut = NestingMeter()
    assert [cut.feed(piece) for piece in (b"[\\", b"", b"[")][-1] == NestingMeter().feed(b"[\\[")
