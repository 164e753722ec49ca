"""Runs the CLI on a pseudo-terminal."""

import os
import pty
from contextlib import suppress

READ_SIZE_BYTES = 65536


def run_cli_on_terminal(environment, *arguments, responses=(), **popen_options):
    """Run the CLI with stdin and stderr on a terminal. Return its exit status and terminal output.

    `responses` are pairs of a prompt to wait for and the bytes to type then.
    """
    primary_fd, secondary_fd = pty.openpty()
    output = b""
    with environment.start_cli(*arguments, stdin=secondary_fd, stderr=secondary_fd, **popen_options) as process:
        os.close(secondary_fd)
        for prompt, keystrokes in responses:
            while not output.endswith(prompt):
                output += os.read(primary_fd, READ_SIZE_BYTES)
            os.write(primary_fd, keystrokes)
        with suppress(OSError):  # Linux raises EIO once the process has closed the terminal.
            while chunk := os.read(primary_fd, READ_SIZE_BYTES):
                output += chunk
        exit_status = process.wait(200)
    os.close(primary_fd)
    return exit_status, output.decode()
