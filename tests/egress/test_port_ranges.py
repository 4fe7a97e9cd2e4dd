"""Entries of `hosts` that end in a range of ports."""

import pytest

from supervisor.egress import Allowlist, DeniedError, check_host


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "[::1]", "api.test", "10.0.0.5"])
def test_a_range_opens_its_ports_and_no_other(host):
    allowlist = Allowlist([f"{host}:3000-9999"])
    for port in 3000, 5173, 9999:
        allowlist.admit(host, port)
    for port in 80, 2999, 10000:
        with pytest.raises(DeniedError):
            allowlist.admit(host, port)
    assert allowlist.loopback == ()


@pytest.mark.parametrize(
    ("written", "normal"),
    [
        ("API.test:080-90", "api.test:80-90"),
        ("localhost:80-80", "localhost:80"),
        ("*.test:1-65535", "*.test:*"),
        ("localhost:1-65535", "localhost:1-65535"),
    ],
)
def test_a_range_has_one_spelling(written, normal):
    assert check_host(written) == normal == check_host(normal)


@pytest.mark.parametrize("ports", ["0-5", "5-65536", "9-5", "5-", "-5", "1-2-3", "5-*"])
def test_a_bad_range_is_refused(ports):
    with pytest.raises(ValueError, match="is not a host entry"):
        check_host(f"api.test:{ports}")
