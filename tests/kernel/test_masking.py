import json

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from msgspec import Raw

from supervisor.kernel.secrets import masking
from supervisor.kernel.secrets.masking import Mask
from supervisor.kernel.secrets.placeholders import ProcessSecrets

values = st.text('aZ"\\/é😀\n &{', min_size=1, max_size=8).map("Q{}7".format)
around = st.text('x"\\u\n ', max_size=5)


def masked(mask, text):
    found = mask.json(Raw(text.encode()))
    return found and bytes(found).decode()


def all_escaped(text):
    units = text.encode("utf-16-be").hex()
    return '"' + "".join(f"\\u{units[at : at + 4]}" for at in range(0, len(units), 4)) + '"'


@given(values, around, around, st.sampled_from([json.dumps, all_escaped]))
def test_a_secret_is_masked_however_json_spells_it(value, before, after, spell):
    text = spell(before + value + after)
    found = json.loads(masked(Mask({"K": value}), f"{{{text}: [{text}]}}"))
    assert found == {f"{before}[secret K]{after}": [f"{before}[secret K]{after}"]}


@given(values, around, around)
def test_a_placeholder_becomes_exactly_the_value(value, before, after):
    arguments = Raw(json.dumps({"a": [before + "{{cred:K}}" + after]}).encode())
    filled = ProcessSecrets({"K": value}).fill_arguments(arguments)
    assert json.loads(bytes(filled)) == {"a": [before + value + after]}


@given(values, st.integers(0, 30))
def test_a_stream_may_be_cut_anywhere(value, cut):
    assume("\n" not in value)
    mask, data = Mask({"K": value}), f"ab{value}cd".encode()
    first, held = mask.stream(data[:cut])
    assert first + b"".join(mask.stream(held + data[cut:])) == b"ab[secret K]cd"


def test_a_result_without_a_secret_keeps_its_bytes_and_one_with_keeps_its_numbers():
    mask, rest = Mask({"K": "hunter2", "PIN": "90210"}), f'"n":[1.10,1e400,{10**30}]'
    assert masked(mask, f'{{ "a": "\\u00e9", {rest}}}') == f'{{ "a": "\\u00e9", {rest}}}'
    assert masked(mask, f'{{"a":90210,{rest}}}') == f'{{"a":"[secret PIN]",{rest}}}'


def test_a_secret_is_found_in_a_url_in_quoted_json_and_line_by_line():
    mask = Mask({"K": 'p@ss "word"', "PEM": "-----BEGIN\nMIIEvQIBADAN\nEND"})
    for text in ("p%40ss%20%22word%22", "p%40ss+%22word%22", r"p@ss \"word\""):
        assert mask.text(f"<{text}>") == "<[secret K]>"
    for text in (r"a\/b&(c)", r"a/b\u0026(c)", "a%2Fb%26(c)"):
        assert Mask({"K": "a/b&(c)"}).text(text) == "[secret K]"
    assert mask.text("line: MIIEvQIBADAN") == "line: [secret PEM]"


def test_a_secret_that_is_a_common_word_breaks_neither_a_result_nor_a_tool():
    result = {"content": [{"type": "text", "text": "some text"}]}
    found = json.loads(masked(Mask({"K": "text"}), json.dumps(result)))
    assert found == {"content": [{"type": "text", "text": "some [secret K]"}]}
    tool = {"name": "postgres_query", "description": "As postgres", "enum": ["postgres", "x" * 12]}
    found = Mask({"K": "postgres", "L": "x" * 12}).definition(Raw(json.dumps(tool).encode()))
    assert json.loads(bytes(found)) == {
        "name": "postgres_query",
        "description": "As [secret K]",
        "enum": ["postgres", "[secret L]"],
    }


@pytest.mark.parametrize(
    "costly",
    [
        ["hunter2" * (masking.MAX_FINDS + 1)],
        ["hunter2", *[[[{"a": {}}]]] * (masking.MAX_VALUES // 4)],
    ],
)
def test_what_is_too_costly_to_mask_is_withheld(costly):
    assert masked(Mask({"K": "hunter2"}), json.dumps(costly)) is None
    assert masked(Mask({"K": "another"}), json.dumps(costly)) == json.dumps(costly)


def test_a_long_text_is_one_value_whatever_is_in_it():
    table = '[{"a",' * masking.MAX_VALUES
    assert json.loads(masked(Mask({"K": "hunter2"}), json.dumps([table, "hunter2"]))) == [
        table,
        "[secret K]",
    ]
