"""Runs shipfold commands as real processes, forked from a server that has already imported litellm."""

import multiprocessing
import os
import signal
import sys
from contextlib import suppress
from itertools import count

import anyio
import psutil

from shipfold.bus.log import EventLog
from shipfold.ops import cli

_forkserver_context = multiprocessing.get_context("forkserver")
_forkserver_context.set_forkserver_preload(
    ["pytest", "shipfold.ops.processes.foreground", "shipfold.actors.llm.litellm_provider"]
)
_log_numbers = count()


class ForkedCommand:
    """Starts `shipfold *arguments` in `directory`. As a context manager, it kills the process on exit.

    If they are nonzero, the process joins the network namespace of `network_namespace_pid`, and sends itself
    SIGKILL after `kill_after_appends` appends to the log.
    """

    def __init__(self, directory, *arguments, env=None, network_namespace_pid=0, kill_after_appends=0):
        self._log_path = directory / f"process{next(_log_numbers)}.log"
        self._log_path.touch()
        env = os.environ | (env or {})
        self._process = _forkserver_context.Process(
            target=_run_cli,
            args=(directory, arguments, env, self._log_path, network_namespace_pid, kill_after_appends),
        )
        self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_and_wait()

    @property
    def output(self):
        """The combined stdout and stderr so far."""
        return self._log_path.read_text()

    def send_signal(self, signal_number):
        """Send `signal_number` unless the process has exited."""
        if self._process.exitcode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def kill_and_wait(self):
        self.send_signal(signal.SIGKILL)
        self.wait_for_exit()

    def wait_for_exit(self, timeout_seconds=200):
        """Return the exit status, or None if the process is still running after `timeout_seconds`."""
        self._process.join(timeout_seconds)
        return self._process.exitcode


def _run_cli(directory, arguments, env, log_path, network_namespace_pid, kill_after_appends):
    """The entry point of the forked process."""
    os.setsid()
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(env)
    log_descriptor = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    os.dup2(log_descriptor, 1)
    os.dup2(log_descriptor, 2)
    if network_namespace_pid:
        os.setns(os.open(f"/proc/{network_namespace_pid}/ns/net", os.O_RDONLY), os.CLONE_NEWNET)
    original_append = EventLog.append_message
    append_numbers = count(1)

    async def append_and_crash(*append_arguments):
        sequence = await original_append(*append_arguments)
        if next(append_numbers) == kill_after_appends:
            os.kill(os.getpid(), signal.SIGKILL)
        return sequence

    EventLog.append_message = append_and_crash
    sys.argv = ["shipfold", *arguments]
    cli.main()


def find_orphaned_processes(directory, timeout_seconds=10):
    """Return the command lines of the processes that use `directory` and do not exit within `timeout_seconds`.

    This process and its direct children are excluded.
    """
    excluded_pids = {os.getpid(), *(child.pid for child in psutil.Process().children())}
    candidates = []
    for process in psutil.process_iter(["cwd", "cmdline"]):
        cwd_and_arguments = [process.info["cwd"] or "", *(process.info["cmdline"] or ())]
        if process.pid not in excluded_pids and any(str(directory) in text for text in cwd_and_arguments):
            candidates.append(process)
    _, surviving_processes = psutil.wait_procs(candidates, timeout_seconds)
    command_lines = []
    for process in surviving_processes:
        with suppress(psutil.NoSuchProcess):
            command_line = " ".join(process.cmdline())
            if process.status() != psutil.STATUS_ZOMBIE:
                command_lines.append(command_line)
    return command_lines


async def wait_until(predicate, timeout_seconds=120):
    """Poll `predicate` for a change that no event signals. Raise TimeoutError after `timeout_seconds`."""
    with anyio.fail_after(timeout_seconds):
        while not predicate():
            await anyio.sleep(0.02)
