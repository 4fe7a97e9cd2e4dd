"""Fixtures: a mock network, and a certificate authority for its servers."""

from types import SimpleNamespace

import pytest

from tests.egress.mocks import MockNetwork
from tests.support.certificates import make_tls_context


@pytest.fixture
async def net(nursery, caplog):
    network = MockNetwork(nursery)
    yield network
    nursery.cancel_scope.cancel()
    for sock in network.sockets:
        sock.close()
    # The proxy survives its own bugs by logging them.
    assert not caplog.get_records("call")


@pytest.fixture(scope="session")
def ca(tmp_path_factory):
    """A private CA's `file`, and a `server` context for api.test and proxy.test."""
    file = tmp_path_factory.mktemp("ca") / "ca.pem"
    return SimpleNamespace(file=str(file), server=make_tls_context(file, "api.test", "proxy.test"))
