"""The macOS backend, which builds a Seatbelt profile for `sandbox-exec`. It has not been tested on a Mac."""

import os
import re
import subprocess

from shipfold.actors.sandbox.policy import Access, Confinement, Policy

SANDBOX_EXEC_PATH = "/usr/bin/sandbox-exec"
NETSTAT_PATH = "/usr/sbin/netstat"

# The keychain, the pasteboard and the launching of apps are services that remain denied.
# `(deny default)` does not cover `process-info*`, which exposes other processes' environment variables.
_BASE_PROFILE = """
(version 1)
(deny default)
(allow process-exec process-fork file-read-metadata ipc-posix-sem ipc-posix-shm pseudo-tty)
(deny process-info*)
(allow signal process-info* (target same-sandbox))
(allow file-read-data (literal "/"))
(allow file-read* file-write-data file-ioctl
  (regex #"^/dev/(null|zero|random|urandom|tty|ptmx|dtracehelper|fd(/.*)?)$"))
(allow mach-lookup
  (global-name "com.apple.system.opendirectoryd.libinfo") (global-name "com.apple.system.logger")
  (global-name "com.apple.system.notification_center") (global-name "com.apple.bsd.dirhelper")
  (global-name "com.apple.FSEvents"))
(allow system-socket)
(allow network-bind network-inbound (local ip "localhost:*"))
(allow network-outbound (remote ip "localhost:*"))
"""
_SHARED_NETWORK_RULES = """
(allow network-bind network-inbound (local ip "*:*"))
(allow network-outbound (remote ip "*:*") (literal "/private/var/run/mDNSResponder"))
(allow mach-lookup
  (global-name "com.apple.trustd.agent") (global-name "com.apple.networkd")
  (global-name "com.apple.SystemConfiguration.configd")
  (global-name "com.apple.SystemConfiguration.DNSConfiguration"))
"""
# Programs that use the system's TLS verification need this even through a proxy.
_CERTIFICATE_SERVICE_RULE = '(allow mach-lookup (global-name "com.apple.trustd.agent"))\n'
# A listening or unconnected socket in `netstat -an`: its local address ends in `.PORT`, and its peer is `*.*`.
_SERVER_SOCKET = re.compile(r"(?m)^(tcp|udp)\d*\s+\d+\s+\d+\s+\S+\.(\d+)\s+\*\.\*")
# Hardware, version and limit queries. kern.procargs2 returns any process's environment and kern.proc.all lists
# processes, so no prefix here may match them.
_SYSCTL_PREFIXES = ("hw.", "machdep.cpu.", "kern.os")
_SYSCTL_NAMES = (
    *("kern.argmax", "kern.boottime", "kern.clockrate", "kern.hostname", "kern.hv_vmm_present", "kern.version"),
    *("kern.ipc.maxsockbuf", "kern.ipc.somaxconn", "kern.maxfiles", "kern.maxfilesperproc", "kern.maxproc"),
    *("kern.maxprocperuid", "kern.ngroups", "kern.secure_kernel", "kern.sysv.semmns", "kern.usrstack64"),
    *("sysctl.proc_cputype", "sysctl.proc_native", "sysctl.proc_translated", "vm.loadavg", "vm.pagesize"),
)
_NETWORK_INTERFACES_PREFIX = "net.routetable."  # getifaddrs
_ACCESS_RULES = {
    Access.NONE: "deny file-read-data file-read-xattr file-write* network-bind network-outbound",
    Access.READ: "allow file-read* file-read-data file-read-xattr network-outbound",
    Access.WRITE: "allow file-read* file-read-data file-read-xattr file-write* network-bind network-outbound",
}


def probe_backend() -> str:
    """Return why `sandbox-exec` cannot be used, or an empty string."""
    return "" if os.path.exists(SANDBOX_EXEC_PATH) else f"{SANDBOX_EXEC_PATH} is missing"


def _build_sysctl_rule() -> str:
    filters = [f'(sysctl-name "{name}")' for name in _SYSCTL_NAMES]
    filters += [f'(sysctl-name-prefix "{prefix}")' for prefix in (*_SYSCTL_PREFIXES, _NETWORK_INTERFACES_PREFIX)]
    return f"(allow sysctl-read {' '.join(filters)})\n"


def _list_sockets() -> str:
    return subprocess.check_output([NETSTAT_PATH, "-an"], text=True, errors="replace")


def _build_network_rules(policy: Policy) -> str:
    """Return the profile's network rules for `policy`.

    macOS has no private loopback, so each port that already has a server is denied unless `policy` allows it.
    """
    if policy.shares_network:
        return _SHARED_NETWORK_RULES
    allowed = {("tcp", str(address.port)) for address in policy.allowed_addresses if address.host == "localhost"}
    servers = sorted(set(_SERVER_SOCKET.findall(_list_sockets())) - allowed)
    rules = [f'(deny network-outbound (remote {protocol} "localhost:{port}"))\n' for protocol, port in servers]
    if policy.network == "restricted":
        rules.append(_CERTIFICATE_SERVICE_RULE)
    return "".join(rules)


def build_confinement(policy: Policy) -> Confinement:
    """Return the confinement that runs each command under `sandbox-exec`.

    A later rule overrides an earlier one. Paths are passed as parameters, so that none is parsed as profile code.
    """
    argv = [SANDBOX_EXEC_PATH]
    profile = _BASE_PROFILE + _build_sysctl_rule() + _build_network_rules(policy)
    for index, (path, access) in enumerate(policy.build_rules().items()):
        argv += ["-D", f"P{index}={path}"]
        profile += f'({_ACCESS_RULES[access]} (subpath (param "P{index}")))\n'
    return Confinement(command_prefix=[*argv, "-p", profile], env=_build_cache_variables(policy))


def _build_cache_variables(policy: Policy) -> dict[str, str]:
    """Return the variables that move the caches of Apple's git, cc and make shims into the private TMPDIR.

    Their default is under /private/var/folders, which is not granted: `xcrun_db` maps tool names to executables,
    so a command that could write it would choose what the user's own `git` runs.
    """
    if not policy.temp_directory:
        return {}
    return {
        "xcrun_db": str(policy.temp_directory / "xcrun_db"),
        "CLANG_MODULE_CACHE_PATH": str(policy.temp_directory / "clang-modules"),
    }
