"""What masking finds, and what it leaves whole."""

import base64
import json
import random
import re

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from msgspec import Raw

from supervisor.kernel.secrets import masking
from supervisor.kernel.secrets.masking import Mask
from supervisor.kernel.secrets.placeholders import ProcessSecrets

values = st.text('aZ"\\/é😀\n &{', min_size=1, max_size=8).map("Q{}7".format)
surrounding_text = st.text('x"\\u\n ', max_size=5)


def masked(mask, text):
    shown = mask.json(Raw(text.encode()))
    return shown and bytes(shown).decode()


def all_escaped(text):
    units = text.encode("utf-16-be").hex()
    return '"' + "".join(f"\\u{units[at : at + 4]}" for at in range(0, len(units), 4)) + '"'


@given(values, surrounding_text, surrounding_text, st.sampled_from([json.dumps, all_escaped]))
def test_a_secret_is_masked_however_json_spells_it(value, before, after, spell):
    text = spell(before + value + after)
    shown = json.loads(masked(Mask({"K": value}), f"{{{text}: [{text}]}}"))
    assert shown == {f"{before}[secret K]{after}": [f"{before}[secret K]{after}"]}


@given(values, surrounding_text, surrounding_text)
def test_a_placeholder_becomes_exactly_the_value(value, before, after):
    arguments = Raw(json.dumps({"a": [before + "{{cred:K}}" + after]}).encode())
    filled = ProcessSecrets({"K": value}).fill_arguments(arguments)
    assert json.loads(bytes(filled)) == {"a": [before + value + after]}


def streamed(mask, *pieces):
    shown = held_back = b""
    for piece in (*pieces, b"\n"):
        more, held_back = mask.stream(held_back + piece)
        shown += more
    return shown


@given(values, st.integers(0, 30))
def test_a_stream_may_be_cut_anywhere(value, cut):
    assume("\n" not in value)
    data = f"ab{value}cd".encode()
    assert streamed(Mask({"K": value}), data[:cut], data[cut:]) == b"ab[secret K]cd\n"


@pytest.mark.parametrize("other", ["bob:", "hunter2", "@db/prod", "see bob", "prod and"])
def test_a_stream_may_be_cut_within_secrets_that_overlap(other):
    mask = Mask({"URL": "bob:hunter2@db/prod", "OTHER": other})
    data = b"a long start, then see bob:hunter2@db/prod and a long end, with no secret"
    expected = data.replace(b"bob:hunter2@db/prod", b"[secret URL]") + b"\n"
    for cut in range(len(data)):
        assert streamed(mask, data[:cut], data[cut:]) == expected
    assert streamed(mask, *(bytes([byte]) for byte in data)) == expected


def test_little_is_held_back_of_a_secret_that_overlaps_itself_without_end():
    _, held_back = Mask({"K": "abab"}).stream(b"ab" * 10_000)
    assert len(held_back) < 100


def test_a_result_without_a_secret_keeps_its_bytes_and_one_with_keeps_its_numbers():
    mask, rest = Mask({"K": "hunter2", "PIN": "90210"}), f'"n":[1.10,1e400,{10**30}]'
    assert masked(mask, f'{{ "a": "\\u00e9", {rest}}}') == f'{{ "a": "\\u00e9", {rest}}}'
    assert masked(mask, f'{{"a":"90210",{rest}}}') == f'{{"a":"[secret PIN]",{rest}}}'


def test_a_secret_is_found_in_a_url_in_quoted_json_and_line_by_line():
    mask = Mask({"K": 'p@ss "word"', "PEM": "-----BEGIN\nMIIEvQIBADAN\nEND"})
    for text in ("p%40ss%20%22word%22", "p%40ss+%22word%22", r"p@ss \"word\""):
        assert mask.text(f"<{text}>") == "<[secret K]>"
    for text in (r"a\/b&(c)", r"a/b\u0026(c)", "a%2Fb%26(c)"):
        assert Mask({"K": "a/b&(c)"}).text(text) == "[secret K]"
    assert mask.text("line: MIIEvQIBADAN") == "line: [secret PEM]"


def test_a_secret_that_is_a_common_word_breaks_neither_a_result_nor_a_tool():
    result = {"content": [{"type": "text", "text": "some text"}]}
    shown = json.loads(masked(Mask({"K": "text"}), json.dumps(result)))
    assert shown == {"content": [{"type": "text", "text": "some [secret K]"}]}
    tool = {"name": "postgres_query", "description": "As postgres", "enum": ["postgres", "x" * 12]}
    shown = Mask({"K": "postgres", "L": "x" * 12}).json(Raw(json.dumps(tool)), is_prose=False)
    assert json.loads(bytes(shown)) == {
        "name": "postgres_query",
        "description": "As [secret K]",
        "enum": ["postgres", "[secret L]"],
    }


@pytest.mark.parametrize(
    "costly",
    [
        ["hunter2" * (masking.MAX_MATCHES + 1)],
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


def masked_value(mask, value):
    return json.loads(masked(mask, json.dumps(value)))


@pytest.mark.parametrize("password", ["secret", "TOKEN", "API", "e", "]", "t A", "login"])
def test_a_label_is_never_masked_even_a_second_time(password):
    mask = Mask({"DB_PASSWORD": password, "API_TOKEN": "0123456789"})
    text, shown = f"0123456789,{password}", "[secret API_TOKEN],[secret DB_PASSWORD]"
    assert mask.text(text) == mask.text(shown) == mask.host(shown) == shown
    assert masked_value(mask, [text, shown]) == [shown, shown]
    assert mask.stream(f"{text}\n".encode()) == (f"{shown}\n".encode(), b"")
    assert mask.text("[secret login]") == "[secret login]"


def test_what_only_looks_like_a_label_hides_no_secret():
    mask = Mask({"WORD": "secret", "K": "hunter2"})
    assert mask.text("[secret OF_ANOTHER_PLUGIN]") == "[secret OF_ANOTHER_PLUGIN]"
    assert Mask({"K": "hunter2"}).text("[secret hunter2]") == "[secret [secret K]]"
    assert mask.text("[secret a b]") == "[[secret WORD] a b]"
    assert Mask({"K": "a[secret K]b"}).text("a[secret K]b") == "[secret K]"


def test_a_stream_is_not_cut_within_a_label():
    mask = Mask({"WORD": "secret", "K": "0123456789"})
    pieces = (bytes([byte]) for byte in b"a 0123456789 and a secret, and so on")
    assert streamed(mask, *pieces) == b"a [secret K] and a [secret WORD], and so on\n"


def binary_blocks(data):
    return [
        {"type": "image", "data": data, "mimeType": "image/png"},
        {"type": "audio", "data": data, "mimeType": "audio/wav"},
        {"type": "resource", "resource": {"uri": "file:///a", "blob": data}},
    ]


def test_a_short_secret_is_masked_in_text_but_not_in_numbers_or_base64():
    def result(port):
        numbers = {"port": 5432, "others": [154321, 0.5432, -5432]}
        binary = [*binary_blocks("AAAA5432AAA="), *binary_blocks("5432\nAA==\n")]
        return {"content": [{"type": "text", "text": port}, *binary], "structuredContent": numbers}

    assert masked_value(Mask({"PORT": "5432"}), result("5432")) == result("[secret PORT]")


@pytest.mark.parametrize(
    ("secret", "value"),
    [
        ("5432", binary_blocks("pin: 5432!!!")),
        ("5432", binary_blocks("pin5432")),
        ("5432", binary_blocks(["5432"])),
        ("5432", [{"type": "text", "data": "5432"}, {"blob": "5432"}, {"5432": 1}]),
        ("hunter22", binary_blocks("hunter22")),
        ("longPassword", binary_blocks("AAAAlongPasswordAAAA")),
        ("87654321", [87654321]),
        ("411111111111", [4111111111110, 0.411111111111]),
    ],
)
def test_a_secret_that_is_no_accident_is_masked_in_numbers_and_data_too(secret, value):
    assert secret in masked(Mask({}), json.dumps(value))
    assert secret not in masked(Mask({"K": secret}), json.dumps(value))


OPAQUE_STATE = "v1.eyJu5432IjoxfQ-_x9Qm.c2ln=="


def test_a_short_secret_is_masked_in_questions_but_not_by_chance_in_their_state():
    def result(port):
        asked = {"inputRequests": {"q": {"params": {"message": port}}}}
        return {"resultType": "input_required", "requestState": OPAQUE_STATE, **asked}

    mask = Mask({"PORT": "5432", "WORD": "input", "OTHER_WORD": "State"})
    assert masked_value(mask, result("5432")) == result("[secret PORT]")


@pytest.mark.parametrize(
    ("secret", "members"),
    [
        ("5432", {"requestState": "pin5432"}),
        ("5432", {"requestState": '{"pin": "x5432x", "round": 1}'}),
        ("5432", {"requestState": "round-1_pin_5432.c2lnbmF0dXJl"}),
        ("5432", {"requestState": [OPAQUE_STATE]}),
        ("5432", {"requestState": OPAQUE_STATE, "resultType": "complete"}),
        ("5432", {"_meta": {"requestState": OPAQUE_STATE, "resultType": "input_required"}}),
        ("Q-_x9", {"requestState": OPAQUE_STATE}),
        ("Ju5432Ij", {"requestState": OPAQUE_STATE}),
    ],
)
def test_a_secret_that_may_be_no_accident_is_masked_in_a_request_state(secret, members):
    result = json.dumps({"resultType": "input_required", **members})
    assert secret in masked(Mask({}), result)
    assert secret not in masked(Mask({"K": secret}), result)


def test_a_secret_under_a_repeated_key_does_not_get_by():
    assert masked(Mask({"K": "5432"}), '{"a": "5432", "a": 5432}') == '{"a":5432}'


@pytest.mark.parametrize("seed", range(5))
def test_masking_hides_all_text_keeps_all_data_and_is_idempotent(seed):
    chance = random.Random(seed)
    words = ["secret", "sec", "ret", "KEY", "K", "_", "e", "5432", "54", "7", "xyz", "é", " ", "/"]
    for _ in range(200):
        secrets = {
            name: "".join(chance.choices(words, k=chance.randint(1, 2)))[:7]
            for name in ("K", "KEY_7", "secret")
        }
        mask, labels = Mask(secrets), [f"[secret {name}]" for name in secrets]
        text = "".join(chance.choices([*words, *secrets.values(), *labels], k=12))
        shown = mask.text(text)
        between_labels = re.split("|".join(map(re.escape, labels)), shown)
        assert not any(value in piece for value in secrets.values() for piece in between_labels)
        assert not {"[", "]"} & set("".join(between_labels))
        assert mask.text(shown) == shown

        data = base64.b64encode(chance.randbytes(30)).decode() + "5432sec7"
        numbers = [chance.randrange(10**9), chance.random(), 5432, 7]
        blocks = [{"type": "image", "data": data}, {"uri": "", "blob": data}]
        assert masked_value(mask, [text, numbers, blocks]) == [shown, numbers, blocks]
