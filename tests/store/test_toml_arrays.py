"""Editing a TOML array's text changes one entry, and keeps the comments."""

import re
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from supervisor.store.toml_arrays import append_entry, remove_entry

gaps = st.lists(st.sampled_from([" ", "\n", "\n  ", ' # note, "x"\n']), max_size=2).map("".join)
literals = st.sampled_from(['"a"', r'"#,\"]"', "'b\\'", '"""c\n"d""""', "'''e,'f'''", '""'])


@st.composite
def arrays(draw):
    entries = [draw(gaps) + text + draw(gaps) for text in draw(st.lists(literals, max_size=4))]
    return f"[{','.join(entries)}{',' * (bool(entries) and draw(st.booleans()))}{draw(gaps)}]"


def read(array):
    return tomllib.loads(f"a = {array}")["a"], len(re.findall("# note", array))


@given(arrays(), st.integers(0, 3))
def test_an_edit_changes_one_entry_and_keeps_every_comment(array, position):
    entries, comments = read(array)
    assert read(append_entry(array, '"new"')) == ([*entries, "new"], comments)
    if position < len(entries):
        del entries[position]
        assert read(remove_entry(array, position)) == (entries, comments)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("[]", '["n"]'),
        ('["a"]', '["a", "n"]'),
        ('[\n  "a",  # why\n]', '[\n  "a",  # why\n  "n",\n]'),
    ],
)
def test_an_entry_is_added_in_the_arrays_style_and_leaves_no_trace(before, after):
    assert append_entry(before, '"n"') == after
    assert remove_entry(after, len(read(before)[0])) == before
