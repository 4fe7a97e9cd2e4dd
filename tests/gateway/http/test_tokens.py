"""`plugsup token`, and the file that it keeps."""

import json

import pytest

from supervisor.store.tokens import TokenStore


def test_a_token_is_shown_once_and_only_its_hash_is_kept(bench, token):
    value = token("laptop", "--workspace", bench.home)
    file = bench.state / "tokens.json"
    assert file.stat().st_mode & 0o777 == 0o600
    listing = bench.manage("token", "list", "--json").stdout
    assert value[8:] not in file.read_text() + listing + bench.manage("token", "list").stdout
    (listed,) = json.loads(listing)["tokens"]
    assert (listed["name"], listed["workspace"]) == ("laptop", str(bench.home))
    store = TokenStore(str(bench.state))
    assert store.find(value).name == "laptop"
    assert store.find(value[:-1]) is store.find(store.all()[0].sha256) is None
    assert bench.manage("token", "remove", "laptop").returncode == 0
    assert store.find(value) is None


@pytest.mark.parametrize(
    ("arguments", "given", "status", "complaint"),
    [
        (["create", "taken"], "", 1, "plugsup token remove taken"),
        (["create", "a\x1b[2J"], "", 2, "A name is"),
        (["create", "new", "--workspace", "/no/such"], "", 2, "does not exist"),
        (["create", "new", "--stdin"], "guessable\n", 1, "32 to 512"),
        (["create", "new", "--stdin"], "t" * 32, 1, "taken has this value"),
        (["remove", "absent"], "", 1, "plugsup token list"),
    ],
)
def test_a_mistake_changes_nothing(bench, arguments, given, status, complaint):
    assert bench.manage("token", "create", "taken", "--stdin", input="t" * 32).returncode == 0
    before = (bench.state / "tokens.json").read_bytes()
    done = bench.manage("token", *arguments, input=given)
    assert (done.returncode, done.stdout) == (status, "")
    assert complaint in done.stderr
    assert (bench.state / "tokens.json").read_bytes() == before


@pytest.mark.parametrize(
    ("content", "mode", "complaint"),
    [("{", 0o600, "damaged"), ('{"version":2}', 0o600, "newer"), ('{"version":1}', 0o666, "chmod")],
)
def test_a_file_that_cannot_be_trusted_is_explained(bench, token, content, mode, complaint):
    token("first")
    (bench.state / "tokens.json").write_text(content)
    (bench.state / "tokens.json").chmod(mode)
    assert complaint in bench.manage("token", "list").stderr
