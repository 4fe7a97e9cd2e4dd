"""Tests that fail if they can see their user's home. test_isolation.py runs them."""

import os

import pytest

from supervisor.connect.address import default_socket
from supervisor.store import default_config_path, load_config, state_path


def what_is_visible():
    paths = default_config_path(), state_path(), default_socket(), os.path.expanduser("~")
    return [*paths, *load_config(None).plugins, *os.environ.values()]


AT_COLLECTION = what_is_visible()


def test_at_collection():
    assert not [text for text in AT_COLLECTION if "canary" in text]


def test_in_a_test():
    assert not [text for text in what_is_visible() if "canary" in text]


@pytest.mark.parametrize("turn", [1, 2])
def test_no_home_is_shared(turn):
    os.mkdir(os.path.expanduser("~/mark"))  # This fails if the other turn has made it.
