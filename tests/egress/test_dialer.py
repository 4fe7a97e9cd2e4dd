"""The address rule. Names and connections are both made up: nothing here touches a network."""

import ipaddress
import threading

import pytest
import trio
import trio.testing

from supervisor.egress import Denial, DeniedError
from supervisor.egress.dialer import MAX_LOOKUPS, interface_addresses
from tests.egress.mocks import PUBLIC


@pytest.fixture
def dial(net):
    """Returns the addresses that would have been connected to, or the denial."""

    async def dial(hosts, host, port=443, **options):
        dialed = []

        async def pretend(address, port):
            dialed.append(address)
            return trio.testing.memory_stream_pair()[0]

        try:
            await net.dialer(*hosts, open_tcp=pretend, **options).connect(host, port)
        except DeniedError as error:
            denial = error.denial
        else:
            return dialed
        assert (dialed, net.denials[-1]) == ([], denial)
        return denial

    return dial


async def test_a_name_off_the_list_is_never_resolved(net, dial):
    denial = await dial(["other.test"], "api.test", 8443)
    assert denial == Denial("api.test", 8443, "it is not granted", ("api.test:8443",))
    assert net.resolved == []
    assert await dial(denial.grants, "API.test.", 8443) == [PUBLIC]
    assert net.resolved == ["api.test"]


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "127.9.9.9", "10.0.0.5", "172.16.0.1", "192.168.1.1", "169.254.7.7"),
        *("100.64.0.1", "192.0.0.100", "240.0.0.1", "::1", "fd00::1", "fe80::1", "fec0::1"),
        *("::ffff:10.0.0.5", "::ffff:127.0.0.1", "::10.0.0.5", "64:ff9b::10.0.0.5"),
        *("64:ff9b:1::1", "2002:a00:5::1", "2001::1"),
    ],
)
async def test_an_address_that_is_not_public_needs_a_grant_of_its_own(net, dial, address):
    net.names["api.test"] = [address]
    for host in ("api.test", address):
        denial = await dial(["*:*", "api.test"], host)
        (reached,) = await dial(["*", *denial.grants], host)
        assert denial.grants in ((f"{reached}:443",), (f"[{reached}]:443",))
        assert isinstance(await dial(["*", *denial.grants], host, 80), Denial)


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "::ffff:0.0.0.0", "224.0.0.1", "ff02::1"])
async def test_some_addresses_cannot_be_granted(net, dial, address):
    net.names["api.test"] = [address]
    for host in ("api.test", address):
        assert (await dial(["*", "localhost:443"], host)).grants == ()


async def test_odd_spellings_of_an_address_are_not_left_to_the_resolver(net, dial):
    hosts = ["*", "localhost:443", "[fe80::1]"]
    for host in ("0x7f.1", "2130706433", "127.1", "0177.0.0.1", "fe80::1%lo", "a.test\0.b", ""):
        assert (await dial(hosts, host)).reason == "it is not a well-formed host"
    assert await dial(hosts, "localhost.") == ["127.0.0.1"]
    assert await dial(hosts, "fe80::1") == ["fe80::1"]
    assert net.resolved == []


async def test_one_private_address_among_public_ones_refuses_the_name(net, dial):
    net.names["api.test"] = [PUBLIC, "10.0.0.5"]
    denial = await dial(["api.test"], "api.test")
    assert denial.reason == "it resolves to the private address 10.0.0.5"
    assert await dial(["api.test", "10.0.0.0/8"], "api.test") == [PUBLIC]


@pytest.mark.parametrize("host", ["api.test", PUBLIC, f"64:ff9b::{PUBLIC}"])
async def test_this_machines_own_public_address_is_not_public(net, dial, host):
    assert len(await dial(["*"], host)) == 1
    net.own = ["fe80::1%eth0", PUBLIC]
    denial = await dial(["*"], host)
    assert "this machine's own" in denial.reason
    assert len(await dial(["*", *denial.grants], host)) == 1


def test_the_real_interfaces_are_read():
    assert any(ipaddress.ip_address(text).is_loopback for text in interface_addresses())


async def test_the_address_checked_is_the_one_connected_to(dial):
    answers = iter([[PUBLIC], ["127.0.0.1"]])
    assert await dial(["*"], "api.test", resolve=lambda name: next(answers)) == [PUBLIC]
    assert isinstance(await dial(["*"], "api.test", resolve=lambda name: next(answers)), Denial)


async def test_a_silent_address_family_gives_way_to_the_other(net, mock_clock):
    net.names["api.test"] = [*(f"2606:2800::{n}" for n in range(1, 9)), PUBLIC]
    stream = trio.testing.memory_stream_pair()[0]

    async def only_ipv4(address, port):
        mock_clock.autojump_threshold = 0
        return stream if address == PUBLIC else await trio.sleep_forever()

    assert await net.dialer("*", open_tcp=only_ipv4).connect("api.test", 443) is stream


async def test_every_other_failure_is_an_oserror(net, mock_clock):
    async def silent(address, port):
        mock_clock.autojump_threshold = 0
        await trio.sleep_forever()

    with pytest.raises(OSError, match="unknown"):
        await net.dialer("*").connect("nowhere.test", 443)
    with pytest.raises(ConnectionRefusedError):
        await net.dialer("*").connect("api.test", 443)
    with pytest.raises(TimeoutError):
        await net.dialer("*", open_tcp=silent).connect("api.test", 443)
    assert net.denials == []


async def test_names_that_never_answer_hold_few_threads_and_none_of_trios(net, dial):
    release, waiting = threading.Event(), []

    def stuck(name):
        waiting.append(name)
        release.wait(10)
        return []

    dialer = net.dialer("*", resolve=stuck)
    try:
        for _ in range(2):
            async with trio.open_nursery() as nursery:
                for _ in range(50):
                    nursery.start_soon(dialer.connect, "api.test", 443)
                await trio.testing.wait_all_tasks_blocked(0.02)
                assert trio.to_thread.current_default_thread_limiter().borrowed_tokens == 0
                nursery.cancel_scope.cancel()
        assert await dial(["*"], "api.test") == [PUBLIC]
        assert 0 < len(waiting) <= MAX_LOOKUPS
    finally:
        release.set()
