"""Fixtures for the importer's tests."""

from tests.importer.samples import user  # noqa: F401
