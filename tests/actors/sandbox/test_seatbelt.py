"""The text of the macOS profile. The profile itself is not run."""

import re

from shipfold.actors.network_addresses import Address
from shipfold.actors.sandbox import seatbelt
from shipfold.actors.sandbox.policy import Policy

NETSTAT_OUTPUT = """Active Internet connections (including servers)
Proto Recv-Q Send-Q  Local Address          Foreign Address        (state)
tcp4       0      0  192.0.2.5.50123        192.0.2.9.443          ESTABLISHED
tcp4       0      0  127.0.0.1.5432         *.*                    LISTEN
tcp6       0      0  ::1.6379               *.*                    LISTEN
tcp46      0      0  *.8080                 *.*                    LISTEN
udp4       0      0  *.5353                 *.*
"""


def test_profile_denies_host_servers_unless_granted(monkeypatch):
    monkeypatch.setattr(seatbelt, "_list_sockets", lambda: NETSTAT_OUTPUT)
    policy = Policy(
        network="restricted", allowed_addresses=(Address("localhost", 6379), Address("db.example", 5432))
    )
    profile = seatbelt.build_confinement(policy).command_prefix[-1]
    later_rules = profile.partition('(allow network-outbound (remote ip "localhost:*"))')[2]
    denied_ports = re.findall(r'\(deny network-outbound \(remote (\w+) "localhost:(\d+)"', later_rules)
    assert denied_ports == [("tcp", "5432"), ("tcp", "8080"), ("udp", "5353")]
    assert '"*:*"' not in profile and "mDNSResponder" not in profile


def test_profile_exposes_no_host_process():
    profile = seatbelt.build_confinement(Policy()).command_prefix[-1]
    (sysctl_rule,) = (line for line in profile.splitlines() if "sysctl-read" in line)
    assert sysctl_rule.startswith('(allow sysctl-read (sysctl-name "')
    prefixes = tuple(part.partition('"')[0] for part in sysctl_rule.split('(sysctl-name-prefix "')[1:])
    for name in ("kern.procargs", "kern.procargs2", "kern.proc.all"):
        assert not name.startswith(prefixes) and name not in sysctl_rule
    assert [line for line in profile.splitlines() if "process-info" in line] == [
        "(deny process-info*)",
        "(allow signal process-info* (target same-sandbox))",
    ]


def test_profile_puts_nested_rules_last_and_passes_paths_as_parameters(tmp_path, monkeypatch):
    monkeypatch.setattr(seatbelt, "_list_sockets", lambda: "")
    hidden_directory = tmp_path / '") (allow default)'
    writable_directory = hidden_directory / "writable"
    writable_directory.mkdir(parents=True)
    policy = Policy((tmp_path,), (writable_directory,), (hidden_directory,), network=False)
    *argv, profile = seatbelt.build_confinement(policy).command_prefix
    assert argv[2::2] == [f"P0={tmp_path}", f"P1={hidden_directory}", f"P2={writable_directory}"]
    assert [line.split()[0] for line in profile.splitlines()[-3:]] == ["(allow", "(deny", "(allow"]
    assert "(allow default)" not in profile and '"*:*"' not in profile


def test_developer_tool_caches_are_private(tmp_path):
    confinement = seatbelt.build_confinement(Policy(write_paths=(tmp_path,), temp_directory=tmp_path))
    assert confinement.env["xcrun_db"] == str(tmp_path / "xcrun_db")
    assert confinement.env["CLANG_MODULE_CACHE_PATH"].startswith(f"{tmp_path}/")
    assert "var/folders" not in confinement.command_prefix[-1]
