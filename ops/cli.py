"""The `shipfold` entry point: discovers subcommands, and maps errors to one-line messages and exit statuses."""

import errno
import importlib
import io
import os
import pkgutil
import sys
from typing import NoReturn, override
lazy import json

import click

from shipfold.events.errors import InvalidInputError, ShipfoldError, WrongHostError
from shipfold.ops import commands
from shipfold.ops.exit_status import EXIT_FAILURE, EXIT_INTERRUPTED, EXIT_INVALID_INPUT, EXIT_SUCCESS
lazy from shipfold.ops.terminal import print_progress


class _LazyCommandGroup(click.Group):
    """Loads each subcommand on demand, from the attribute `command` of its module in `commands`."""

    @override
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(commands.__path__)]

    @override
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{commands.__name__}.{cmd_name}").command
        return command


@click.group(
    "shipfold",
    cls=_LazyCommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="shipfold")
def root_command() -> None:
    """Build a verified branch from a spec, or halt with a reason.

    Start with `shipfold demo`. RUN is a run id or a unique prefix of one. Where optional, it defaults to the
    latest run.
    """


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A spec may contain characters that the locale cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if sys.platform == "win32":
            raise InvalidInputError("Windows is supported only through WSL: run shipfold inside a WSL terminal")
        sys.exit(root_command.main(prog_name="shipfold", standalone_mode=False) or EXIT_SUCCESS)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(EXIT_INVALID_INPUT)
    except click.ClickException as error:
        _exit_with_error(f"{error.format_message()} See --help.", EXIT_INVALID_INPUT)
    except (InvalidInputError, WrongHostError) as error:
        _exit_with_error(str(error), EXIT_INVALID_INPUT)
    except ShipfoldError as error:
        _exit_with_error(str(error), EXIT_FAILURE)
    except click.Abort, KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
    except BrokenPipeError:
        os._exit(EXIT_SUCCESS)  # A normal exit would flush stdout and raise the error again.
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        message = f"the disk is full ({error}): free some space, then continue any run with `shipfold resume`"
        _exit_with_error(message, EXIT_FAILURE)


def _exit_with_error(message: str, exit_status: int) -> NoReturn:
    """Print `message` to stderr, and also as JSON to stdout if `--json` was passed, then exit."""
    print_progress(f"shipfold: {message}")
    if "--json" in sys.argv:
        print(json.dumps({"error": message}))
    sys.exit(exit_status)
