"""Fixtures for the tests of launches."""

from tests.daemon.conftest import daemon  # noqa: F401
