"""Fixtures: a mock package registry."""

import shutil

import pytest

from tests.support.registries import Registry
from tests.support.workbench import need


@pytest.fixture
def registry(bench, monkeypatch):
    need(shutil.which("npm") and shutil.which("uv"), "npm and uv are not both installed")
    with Registry(bench, monkeypatch) as running:
        yield running
