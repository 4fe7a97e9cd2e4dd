"""Sizes, which caps are hard, rlimits, and the accounting of the soft CPU cap."""

from resource import RLIM_INFINITY, RLIMIT_CORE, RLIMIT_NOFILE, RLIMIT_NPROC

import pytest

from supervisor.quota import format_size, parse_size, rules
from supervisor.quota.rules import HostAccount, Isolation
from supervisor.settings import Quota

ROOT, USER, OLD = HostAccount(True, (6, 1)), HostAccount(False, (6, 1)), HostAccount(False, (5, 13))
NAMESPACES = Isolation(has_tmpfs=True, has_user_namespace=True)


@pytest.mark.parametrize(
    ("text", "size", "shown"),
    [
        ("512M", 512 << 20, "512M"),
        ("1.5GiB", 3 << 29, "1.5G"),
        (" 64 mb ", 64 << 20, "64M"),
        ("2048k", 2 << 20, "2M"),
        ("100B", 100, "100B"),
    ],
)
def test_every_unit_is_a_power_of_1024(text, size, shown):
    assert parse_size(text) == size
    assert format_size(size) == shown


@pytest.mark.parametrize("text", ["", "512", "0M", "-1G", "1e3M", "G", "1 GG", "9" * 14 + "T"])
def test_a_bad_size_is_told_how_to_be_written(text):
    with pytest.raises(ValueError, match='like "512M"'):
        parse_size(text)


@pytest.mark.parametrize(
    ("isolation", "account", "by_cgroup", "hard"),
    [
        (NAMESPACES, USER, [], {"temp", "processes"}),
        (NAMESPACES, ROOT, [], {"temp"}),
        (NAMESPACES, OLD, [], {"temp"}),
        (Isolation(), USER, [], set()),
        (Isolation(), ROOT, ["memory", "cpu"], {"memory", "cpu"}),
    ],
)
def test_a_cap_is_hard_only_where_linux_enforces_it(
    isolation, account, by_cgroup, hard, monkeypatch
):
    monkeypatch.setattr(rules, "getrlimit", lambda _: (0, RLIM_INFINITY))
    strengths = account.strengths(isolation, by_cgroup)
    assert {key for key in strengths if strengths[key] == "hard"} == {"open_files", *hard}
    limits = account.rlimits(Quota(), isolation)
    assert (RLIMIT_NPROC in limits) == ("processes" in hard)
    assert (limits[RLIMIT_NOFILE], limits[RLIMIT_CORE]) == ((1024, 4096), (0, 0))


def test_no_rlimit_is_above_our_own(monkeypatch):
    monkeypatch.setattr(rules, "getrlimit", lambda _: (10, 300))
    limits = USER.rlimits(Quota(), NAMESPACES)
    assert limits[RLIMIT_NOFILE] == limits[RLIMIT_NPROC] == (300, 300)


def test_pauses_hold_a_busy_child_to_its_share():
    credit, ran = 0.0, 0.0
    for _ in range(1000):
        used = 0.2 if credit >= 0 else 0
        credit, ran = rules.cpu_credit(credit, 0.5, 0.1, used), ran + used
    assert ran == pytest.approx(50, abs=0.3)


def test_neither_savings_nor_debt_grow_for_ever():
    assert rules.cpu_credit(0, 2, 3600, 0) == 2 * rules.MAX_CREDIT
    assert rules.cpu_credit(0, 2, 0, 3600) == -2 * rules.MAX_DEBT
