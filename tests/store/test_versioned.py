"""The one reader of stored JSON tells damage from another version."""

import json
import os

import pytest
from msgspec import Raw, Struct

from supervisor.store.installed import InstallError, read_record
from supervisor.store.integrity import list_tree, save_listing, saved_listing
from supervisor.versioned import DamagedError, VersionError, decode_versioned, read_versioned


class Note(Struct):
    text: str


both_parsers = pytest.mark.parametrize("surrogates", [False, True])


def decode(content, surrogates):
    return decode_versioned(content, Note, 1, name="n", remedy="Mend it", surrogates=surrogates)


@both_parsers
def test_data_of_the_right_version_is_decoded_and_unknown_keys_are_ignored(surrogates):
    assert decode('{"text": "é", "later": 7, "version": 1}', surrogates) == Note("é")


@both_parsers
@pytest.mark.parametrize(("version", "writer"), [(2, "a newer"), (0, "an older")])
def test_another_version_is_not_called_damaged_whatever_its_shape(surrogates, version, writer):
    with pytest.raises(VersionError, match=f"^n has format {version}, from {writer} plugsup"):
        decode(json.dumps({"text": [], "version": version}), surrogates)


@both_parsers
@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"[]",
        b'{"text": "a"}',
        b'{"version": true, "text": "a"}',
        b'{"version": 1}',
        b'{"version": 1, "text": 7}',
        b'{"version": 1, "text": "hunter2',
        b'{"version": 1, "text": "\xff"}',
        pytest.param(b'{"version": 1, "text": ' + b"[" * 100_000, id="deep"),
    ],
)
def test_damage_is_reported_with_the_remedy_and_without_the_content(surrogates, content):
    with pytest.raises(DamagedError, match=r"^n is damaged \(.+\)\. Mend it$") as raised:
        decode(content, surrogates)
    assert "hunter2" not in str(raised.value)


def test_lone_surrogates_are_read_only_on_request():
    content = json.dumps({"version": 1, "text": "caf\udce9"})
    assert decode(content, surrogates=True) == Note("caf\udce9")
    with pytest.raises(DamagedError):
        decode(content, surrogates=False)


def test_a_listing_with_a_file_name_that_is_not_utf8_is_read_back(tmp_path):
    (root := tmp_path / "tree").mkdir()
    (root / os.fsdecode(b"caf\xe9")).symlink_to(os.fsdecode(b"\xff"))
    save_listing(str(root), list_tree(str(root)))
    assert saved_listing(str(root)) == {"caf\udce9": "link \udcff"}


def test_a_file_keeps_its_raw_parts_and_a_missing_one_is_no_damage(tmp_path):
    class Wrapper(Struct):
        inner: Raw

    path = tmp_path / "file.json"
    with pytest.raises(FileNotFoundError):
        read_versioned(path, Wrapper, 1)
    path.write_text('{"version": 1, "inner": [1,  2.0]}')
    assert bytes(read_versioned(path, Wrapper, 1).inner) == b"[1,  2.0]"


@pytest.mark.parametrize("tree", ["../elsewhere", "a/b", "a\n", ""])
def test_an_install_record_whose_tree_is_no_plain_name_is_damaged(bench, tree):
    assert bench.manage("install", bench.plugin(), "--yes").returncode == 0
    record = json.loads((path := bench.state / "installed/records/p.json").read_text())
    assert read_record("p").current.tree == record["current"]["tree"]
    record["current"]["tree"] = tree
    path.write_text(json.dumps(record))
    with pytest.raises(InstallError, match="is damaged"):
        read_record("p")
