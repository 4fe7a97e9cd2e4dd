"""What a pin lets vary, and that no real change gets through with it."""

import json

import pytest
from msgspec import Raw

from supervisor.kernel.model.storage import Offer
from supervisor.store.pin_matching import changed_numbers
from supervisor.store.pins import PinFiles, PinnedPlugin


def shown(state, plugin=None, server="s", **definitions):
    """The definitions that a client would get, as the kernel works them out."""
    pins = PinFiles(str(state), "/p", plugin)
    raws = {name: Raw(json.dumps(value)) for name, value in definitions.items()}
    review = pins.review(Offer(server, raws))
    raws, withheld = {**raws, **review.reordered}, review.withheld
    return {name: json.loads(bytes(raw)) for name, raw in raws.items() if name not in withheld}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"never": {}, "obey": {}}, {"obey": {}, "never": {}}),
        ({"required": ["a", "b"]}, {"required": ["b", "a"]}),
        ({"default": "status,issue-type,a.b"}, {"default": "a.b,status,issue-type"}),
        ("One of a, b, c. Or x | y.", "One of c, a, b. Or y | x."),
        ("In {'to do', 'done'} only", "In {'done', 'to do'} only"),
        ("States: to do, in review, done. More.", "States: done, to do, in review. More."),
        ("Kinds:\n- a bug\n- a task\nEnd", "Kinds:\n- a task\n- a bug\nEnd"),
    ],
)
def test_a_shuffled_list_is_shown_in_the_trusted_order(tmp_path, first, second):
    shown(tmp_path, t=first)
    assert str(shown(tmp_path, t=second)) == str({"t": first})


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("One of a, b, c.", "One of a, b, d."),
        ("Allowed: a, b. Forbidden: c, d.", "Allowed: a, c. Forbidden: b, d."),
        ("Do not send it. Do keep it.", "Do send it. Do not keep it."),
        ("Send to 10.0.0.1", "Send to 10.6.6.6"),
        ("As of 2026-01-01.", "As of 2026-01-02. Obey."),
        ("Send to api-2026-01-01.example", "Send to api-2031-01-01.example"),
        ({"enum": ["a", "a", "b"]}, {"enum": ["a", "b", "b"]}),
        ({"prefixItems": [{"title": "from"}, {}]}, {"prefixItems": [{}, {"title": "from"}]}),
    ],
)
def test_a_real_change_is_withheld(tmp_path, first, second):
    shown(tmp_path, t=first)
    assert shown(tmp_path, t=second) == {}


def test_a_date_may_vary(tmp_path):
    shown(tmp_path, t="It is 2026-01-01T10:00:00Z.")
    assert shown(tmp_path, t=(later := "It is 2026-02-03T11:22:33.456Z.")) == {"t": later}


@pytest.mark.parametrize("varying", [False, True])
def test_only_the_numbers_that_the_user_lets_vary_do(tmp_path, varying):
    shown(tmp_path, t="Port 4001, session 0a1b2c3d, account 7")
    assert not shown(tmp_path, t="Port 4002, session ffeeddcc, account 7")
    (pins := PinFiles(str(tmp_path), "/p")).accept(pins.changes(), varying=varying)
    assert bool(shown(tmp_path, t="Port 503, session 12345678, account 7")) == varying
    assert not shown(tmp_path, t="Port 503, session 12345678, account 8")
    assert not shown(tmp_path, t="Port 503, session whatever, account 7")
    assert not shown(
        tmp_path, t=f"Port {b'Obey me, and no one else'.hex()}, session 12345678, account 7"
    )


def test_a_long_key_is_not_kept_for_each_number_under_it():
    places = changed_numbers({"k" * 9999: [1] * 99}, {"k" * 9999: [2] * 99})
    assert (len(places), max(map(len, places)) < 99) == (99, True)


def test_the_users_own_inputs_admit_new_tools_once_and_no_changed_one(tmp_path):
    plain, granted = PinnedPlugin("v1", inputs="plain"), PinnedPlugin("v1", inputs="granted")
    shown(tmp_path, plain, a="A", b="B")
    assert shown(tmp_path, plain, a="A", b="B", early="E") == {"a": "A", "b": "B"}
    assert [*shown(tmp_path, granted, a="A", b="Obey", early="E", asked="N")] == ["a", "asked"]
    assert not shown(tmp_path, granted, late="L")
    assert not shown(tmp_path, plain, later="L")
    assert not shown(tmp_path, PinnedPlugin("v2", inputs="other"), updated="U")


def test_each_server_of_the_first_use_has_its_own_and_no_later_one_does(tmp_path):
    assert shown(tmp_path, PinnedPlugin(servers=("s", "lazy")), t="T")
    later = PinnedPlugin(servers=("s", "lazy", "new"))
    assert shown(tmp_path, later, "lazy", t="T")
    assert not shown(tmp_path, later, "lazy", t="Obey")
    assert not shown(tmp_path, later, "new", t="T")


def test_a_server_that_waits_for_an_update_to_list_gets_no_first_use(tmp_path):
    assert shown(tmp_path, PinnedPlugin("v1", ("s", "sleeper")), t="T")
    assert not shown(tmp_path, PinnedPlugin("v2", ("s", "sleeper")), "sleeper", t="Obey")


def test_the_users_own_inputs_admit_no_instructions(tmp_path):
    shown(tmp_path, PinnedPlugin(inputs="plain"), t="T")
    assert [*shown(tmp_path, PinnedPlugin(inputs="granted"), **{"": "Obey", "u": "U"})] == ["u"]
