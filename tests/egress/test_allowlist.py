"""How entries are written, and which hosts they admit before any look-up."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from supervisor.egress import Allowlist, DeniedError, check_host

PIECES = "* . : / [ ] - % 0 1 8 127 443 0x7f a B é ß localhost :: ::1 ffff 10.0.0.0 $( ' \x1b"
HOSTLIKE = st.lists(st.sampled_from([*PIECES.split(), " ", "\n"]), max_size=6).map("".join)


def denial(hosts, host, port):
    try:
        Allowlist(hosts).admit(host, port)
    except DeniedError as error:
        return error.denial
    return None


@pytest.mark.parametrize(
    ("text", "normal"),
    [
        ("API.Example.com.", "api.example.com"),
        ("*.Example.org:08443", "*.example.org:8443"),
        ("*.Bücher.example", "*.xn--bcher-kva.example"),
        ("faß.example", "xn--fa-hia.example"),
        ("*:*", "*:*"),
        ("[FD00:0::1]:22", "[fd00::1]:22"),
        ("[::ffff:10.0.0.5]", "10.0.0.5"),
        ("10.0.0.0/8:*", "10.0.0.0/8:*"),
        ("10.0.0.1/32", "10.0.0.1"),
        ("[fd00::]/8:5432", "[fd00::]/8:5432"),
    ],
)
def test_an_entry_has_one_normal_form(text, normal):
    assert check_host(text) == normal


@pytest.mark.parametrize(
    ("texts", "advice"),
    [
        ("https://a.com/x a.com/x a.com/8 u@a.com a..com a.com: -a.com", "no scheme or path"),
        ("*a.com a.*.com *.*.com *. */8 *.10.0.0.1", r"\*\.suffix"),
        ("::1 [a.com] [fe80::1%eth0] 0x7f.1 127.1 2130706433 010.0.0.1", r"\[IPv6\]"),
        ("a.com:0 a.com:65536", "1 to 65535"),
        ("localhost:* 127.0.0.2:* [::1]:* [::ffff:127.0.0.1]:*", "port by port"),
        ("127.0.0.0/8:80 0.0.0.0/0 0.0.0.0/8 [::]/0", "can't hold loopback"),
        ("10.0.0.5/8 10.0.0.0/33", "first address"),
        ("0.0.0.0:80 [::]:80 224.0.0.1 app.localhost *.localhost", "localhost:PORT"),
    ],
)
def test_a_bad_entry_is_told_how_to_be_written(texts, advice):
    for text in texts.split():
        with pytest.raises(ValueError, match=advice):
            check_host(text)


@pytest.mark.parametrize(
    ("entry", "admitted", "refused"),
    [
        ("a.com", "a.com:80 A.COM.:443", "a.com:22 b.a.com:443 xa.com:443 a.com.b.org:443"),
        ("*.a.com:8443", "b.a.com:8443 c.b.a.com:8443", "a.com:8443 xa.com:8443 b.a.com:443"),
        ("a.com:*", "a.com:1 a.com:65535", "a.com:0 a.com:65536"),
        ("*", "a.com:443 8.8.8.8:80", "a.com:22 10.0.0.1:80 localhost:80 a.localhost:80"),
        ("10.0.0.0/8:22", "10.1.2.3:22 [::ffff:10.0.0.1]:22", "11.0.0.1:22 10.0.0.1:80 a.com:22"),
        ("localhost:81", "localhost:81 a.localhost:81 [::1]:81", "127.0.0.2:81 0.0.0.0:81"),
        ("127.0.0.1:81", "127.0.0.1:81 localhost:81", "[::1]:81 127.1:81 localhost:82"),
    ],
)
def test_an_entry_admits_only_what_it_names(entry, admitted, refused):
    for authority in f"{admitted} {refused}".split():
        host, _, port = authority.rpartition(":")
        assert (denial([entry], host, int(port)) is None) == (authority in admitted.split())


def test_loopback_entries_become_forwards():
    hosts = ["localhost:5432", "127.0.0.1:5432", "127.0.0.2", "a.com:22", "10.0.0.1:22", "*"]
    expected = (("127.0.0.1", 5432), ("127.0.0.2", 80), ("127.0.0.2", 443), ("::1", 5432))
    assert Allowlist(hosts).loopback == expected


def test_forwards_are_bounded():
    hosts = [f"localhost:{port}" for port in range(1, 33)]
    assert len(Allowlist(hosts).loopback) == 64
    with pytest.raises(ValueError, match="at most 64"):
        Allowlist([*hosts, "127.0.0.1:33"])


@given(HOSTLIKE)
def test_any_text_is_refused_printably_or_has_a_stable_form(text):
    try:
        normal = check_host(text)
    except ValueError as error:
        normal, message = None, str(error)
    assert check_host(normal) == normal if normal else message.isprintable()


@given(HOSTLIKE, st.sampled_from([0, 80, 443, 5432]))
def test_a_denial_is_safe_to_show_and_its_grants_lift_it(host, port):
    refused = denial([], host, port)
    assert re.fullmatch(r"(?!-)[\w.:%?\[\]-]+", refused.host, re.ASCII)
    assert tuple(map(check_host, refused.grants)) == refused.grants
    assert (denial(refused.grants, host, port) is None) == bool(refused.grants)
