"""The manual keeps up with the table of `make test-clients`."""

from tests.clients.table import CLIENTS
from tests.support.workbench import PROJECT


def test_the_manual_has_a_column_for_each_client_at_its_version():
    manual = (PROJECT / "docs/clients.md").read_text()
    for client in CLIENTS.values():
        assert f"| {client.name} {client.version} |" in manual
