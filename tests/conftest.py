import os
import shutil

import pytest
from hypothesis import settings

from tests.support.workbench import Workbench, need, tier_fault

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Makes plugins and runs plugsup on them, with a config and state folder of its own."""
    workbench = Workbench(tmp_path)
    for name, value in workbench.env.items():
        monkeypatch.setenv(name, value)
    for kind in ("CONFIG", "STATE", "DATA"):
        monkeypatch.delenv(f"XDG_{kind}_HOME", raising=False)
    yield workbench
    workbench.close()


@pytest.fixture(params=["namespace", "landlock"])
def tier(request):
    if request.param == "namespace":
        need(shutil.which("bwrap"), "bubblewrap is not installed")
    fault = tier_fault(request.param)
    need(fault is None, f"this host lacks the {request.param} tier: {fault}")
    return request.param


@pytest.fixture(params=["root", "user"])
def account(request, bench):
    """Who runs the `plugsup` command."""
    if request.param == "root" and os.geteuid() != 0:
        pytest.skip("the tests are not run by root")
    bench.drop_root = request.param == "user" and os.geteuid() == 0
    return request.param
