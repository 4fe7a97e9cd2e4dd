"""An imported server keeps the Node that its entry chose."""

import pytest

from tests.support.workbench import write

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"


def node_in(prefix):
    for name in ("node", "npx"):
        write(prefix / "bin" / name, "", 0o755)
    return prefix / "bin"


@pytest.mark.parametrize("chosen_by", ["command", "PATH"])
def test_a_version_of_nvm_goes_first_on_the_servers_path(user, chosen_by):
    folder = node_in(user.home / ".nvm/versions/node/v22")
    entry = {"command": f"{folder}/npx"}
    if chosen_by == "PATH":
        entry = {"command": "npx", "env": {"PATH": f"{folder}:/bin"}}
    wrapper = user.wrapped(**entry, args=["-y", "notes"])
    assert (wrapper.runs, wrapper.proposed, wrapper.withheld) == ("npx -y notes", (), {})
    assert wrapper.entry["env"] == {"PATH": f"{folder}:{SYSTEM_PATH}"}
    assert wrapper.notes == ()


def test_any_other_node_is_run_by_its_path_and_its_npx_is_refused(user):
    folder = node_in(user.home / "node-22")
    wrapper = user.wrapped(command=f"{folder}/node", args=["-e", "1"])
    assert wrapper.runs.endswith("/node-22/bin/node' -e 1")
    assert [grant.entry for grant in wrapper.proposed] == [str(folder)]
    refusal = user.wrapped(command=f"{folder}/npx", args=["notes"])
    assert f"Put {folder} first on the PATH" in refusal


def test_a_shim_that_an_entry_names_is_not_asked(user):
    canary = user.home / "canary"
    mise = write(user.project / "mise", f'#!/bin/sh\n: > "{canary}"', 0o755)
    (shims := user.project / "shims").mkdir()
    (shims / "node").symlink_to(mise)
    assert "first on the PATH" in user.wrapped(command="node", env={"PATH": str(shims)})
    assert not canary.exists()
