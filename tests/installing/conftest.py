"""Fixtures: a loopback server to install from."""

import pytest

from tests.installing.sources import serving


@pytest.fixture
def server(bench, monkeypatch):
    """Serves the bench's folder over https, on the loopback."""
    for name in ("SSL_CERT_FILE", "GIT_SSL_CAINFO"):
        monkeypatch.setenv(name, str(bench.folder / "ca.pem"))
    monkeypatch.setenv("GIT_TERMINAL_PROMPT", "0")
    with serving(bench.folder, bench.folder / "ca.pem") as running:
        yield running
