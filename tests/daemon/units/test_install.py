"""Units are written only into scratch folders. tests/systemd runs them."""

import os
import shutil
import subprocess
import sys

import pytest

from supervisor.daemon import units as service
from tests.support.workbench import write

ODD = "a b%h$HOME\"'\\\nExecStartPre=ü\x1b"
ESCAPED = "a b%%h$HOME\\\"'\\\\\\x0aExecStartPre=ü\\x1b"


@pytest.fixture
def units(bench):
    return bench.home / ".config/systemd/user"


def lines(path):
    return path.read_text().splitlines()


def test_a_user_service_has_the_shells_settings_but_no_login(bench, units, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    bench.env |= {"PATH": "/opt/bin:.::/usr/bin", "SSL_CERT_FILE": "/ca.pem", "A_TOKEN": "dummy"}
    bench.env |= {"http_proxy": "http://proxy:1", "https_proxy": "http://me:dummy@proxy:1"}
    done = bench.manage("service", "install", "--http", "127.0.0.1:8700")
    unit = lines(units / "plugsup.service")
    assert [line.removeprefix("Environment=") for line in unit if "Environment" in line] == [
        "PATH=/opt/bin:/usr/bin",
        f"PLUGSUP_HOME={bench.state}",
        "http_proxy=http://proxy:1",
        "SSL_CERT_FILE=/ca.pem",
    ]
    assert any("daemon --http 127.0.0.1:8700" in line for line in unit)
    assert "SocketMode=0600" in lines(units / "plugsup.socket")
    assert "https_proxy holds a login" in done.stderr
    assert "dummy" not in done.stderr
    assert "systemctl --user enable" in done.stdout
    assert "enable-linger" in done.stdout
    assert "PLUGSUP_SOCKET" in done.stdout


def test_the_system_service_has_its_own_account_and_folders(bench):
    etc = bench.folder / "root/etc"
    assert bench.manage("service", "install", "--system", "--root", etc.parent).returncode == 0
    unit = lines(etc / "systemd/system/plugsup.service")
    assert {"User=plugsup", "Environment=XDG_CONFIG_HOME=/etc"} <= set(unit)
    assert not any("PLUGSUP_HOME" in line for line in unit)
    assert "SocketGroup=plugsup-clients" in lines(etc / "systemd/system/plugsup.socket")
    assert "g plugsup-clients -" in lines(etc / "sysusers.d/plugsup.conf")
    bench.manage("service", "uninstall", "--system", "--root", etc.parent)
    assert not list(etc.rglob("plugsup*"))


def test_odd_paths_stay_text(bench, units, monkeypatch):
    folder = bench.plugin(folder=bench.folder / ODD)
    config = write(folder / "c.toml", "")
    (folder / "python").symlink_to(sys.executable)
    monkeypatch.setattr(sys, "executable", str(folder / "python"))
    monkeypatch.chdir(bench.folder)
    bench.env["PATH"] = str(folder)
    bench.manage("service", "install", ODD, "--config", config)
    unit, shown = lines(units / "plugsup.service"), f"{bench.folder}/{ESCAPED}"
    assert f'Environment="PATH={shown}"' in unit
    assert any(f'daemon "{shown}" --config "{shown}/c.toml"' in line for line in unit)
    assert not any(line.startswith("ExecStartPre") for line in unit)
    if shutil.which("systemd-analyze"):
        rate = ["systemd-analyze", "security", "--offline=true", units / "plugsup.service"]
        assert "plugsup.service:" not in subprocess.run(rate, capture_output=True, text=True).stderr


def test_bytes_that_are_not_utf8_are_escaped_or_refused():
    assert service.quote("/\udcff") == '"/\\xff"'
    with pytest.raises(service.ServiceError, match="PATH is not UTF-8"):
        service.assignment("PATH", "/\udcff")


@pytest.mark.parametrize("verb", ["install", "uninstall"])
@pytest.mark.parametrize("masked", [False, True])
def test_a_unit_that_is_not_ours_is_left_alone(bench, units, verb, masked):
    bench.manage("service", "install")
    assert bench.manage("service", verb).returncode == 0
    for path in units.iterdir():
        path.unlink()
    socket = units / "plugsup.socket"
    socket.symlink_to("/dev/null") if masked else write(socket, "[Socket]\n")
    refused = bench.manage("service", verb)
    assert (refused.returncode, list(units.iterdir())) == (1, [socket])
    assert "did not write" in refused.stderr
    assert socket.is_symlink() or lines(socket) == ["[Socket]"]


@pytest.mark.parametrize("verb", ["install", "uninstall"])
def test_a_unit_of_a_newer_format_is_left_alone(bench, units, verb):
    bench.manage("service", "install")
    unit = units / "plugsup.service"
    unit.write_text(newer := unit.read_text().replace("format 1.", "format 2."))
    refused = bench.manage("service", verb)
    assert (refused.returncode, unit.read_text()) == (1, newer)
    assert "newer plugsup" in refused.stderr


def test_uninstall_disables_and_keeps_drop_ins(bench, units):
    bench.manage("service", "install")
    own = write(units / "plugsup.service.d/override.conf", "")
    (wants := units / "default.target.wants").mkdir()
    (wants / "plugsup.service").symlink_to(units / "plugsup.service")
    assert "systemctl --user stop" in bench.manage("service", "uninstall").stdout
    assert [path for path in units.rglob("*") if not path.is_dir()] == [own]
    assert "No user service" in bench.manage("service", "uninstall").stdout


@pytest.mark.parametrize("allowed", [True, False])
def test_print_writes_nothing_and_asks_only_what_the_host_allows(bench, monkeypatch, allowed):
    monkeypatch.setattr(service, "can_unshare", lambda: allowed)
    shown = bench.manage("service", "install", "--print")
    assert "NoNewPrivileges=yes" in shown.stdout
    assert ("PrivateUsers=yes" in shown.stdout) == allowed
    assert ("less hardened" in shown.stderr) != allowed
    assert not list(bench.home.iterdir())


@pytest.mark.parametrize("words", [["absent"], ["--config", "absent"], ["--http", "absent"]])
def test_a_mistake_is_reported_at_once(bench, words):
    refused = bench.manage("service", "install", *words)
    assert (refused.returncode, list(bench.home.iterdir())) == (1 + ("--http" in words), [])
    assert "absent" in refused.stderr


def test_a_folder_that_holds_no_plugin_is_a_mistake(bench):
    refused = bench.manage("service", "install", "--print", bench.home)
    assert (refused.returncode, "no usable plugin" in refused.stderr) == (1, True)
