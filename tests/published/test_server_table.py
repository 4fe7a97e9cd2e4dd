"""The table of `make test-servers` keeps up with the profiles, and the manual with the table."""

import tomllib

from tests.servers.table import SERVERS
from tests.support.workbench import PROJECT


def test_every_profile_is_tried_on_its_server():
    profiles = [tomllib.loads(path.read_text()) for path in PROJECT.glob("profiles/*.toml")]
    assert profiles
    tried = {server.release.package for server in SERVERS.values()}
    assert {profile["package"] for profile in profiles} - tried == set()


def test_the_manual_has_a_row_for_each_server_at_its_version():
    manual = (PROJECT / "docs/servers.md").read_text()
    for server in SERVERS.values():
        assert f"| `{server.release.package}` | {server.release.version} |" in manual
