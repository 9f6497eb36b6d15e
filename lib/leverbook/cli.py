"""The `leverbook` command: finds the subcommand, and turns how it ended into an exit code."""

from __future__ import annotations

import atexit
import gc
import io
import pkgutil
import signal
import sys
import traceback
from importlib import import_module
from types import FrameType
from typing import NoReturn

import click

from leverbook import commands
from leverbook.errors import Exit, InputError, storage_error
from leverbook.redaction import hide, learn_secrets


def command_names() -> list[str]:
    """Each subcommand is the `command` of the module with that name in `leverbook.commands`."""
    found = (module.name for module in pkgutil.iter_modules(commands.__path__))
    return [name for name in found if name != "common" and not name.startswith("_")]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return command_names()

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in command_names():
            return None
        return import_module(f"leverbook.commands.{cmd_name}").command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="leverbook")
def leverbook() -> None:
    """Find, verify and remove the bottlenecks of a GPU training job."""


def _interrupt(_signal: int, _frame: FrameType | None) -> NoReturn:
    raise KeyboardInterrupt


def main() -> NoReturn:
    # Importing makes many objects and no garbage, and the exit frees them all.
    gc.set_threshold(100_000, 20, 100)
    atexit.register(gc.freeze)
    # As an interrupt, these reach the notebook's `finally` blocks; otherwise they would not.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _interrupt)
    sys.exit(_run())


def _run() -> int:
    learn_secrets(sys.argv[1:])
    try:
        return int(leverbook.main(prog_name="leverbook", standalone_mode=False) or Exit.DONE)
    except click.ClickException as error:
        error.show(said := io.StringIO())
        click.echo(hide(said.getvalue()), err=True, nl=False)
        return Exit.REFUSED
    except InputError as error:
        click.echo(hide(f"leverbook: {error}"), err=True)
        return Exit.REFUSED
    except click.Abort:
        click.echo("leverbook: interrupted.", err=True)
        return Exit.BAD_ANSWER
    except Exception as error:
        if isinstance(error, OSError) and (
            accident := storage_error(error.errno, error.filename or "a file")
        ):
            click.echo(hide(f"leverbook: {accident}"), err=True)
            return Exit.REFUSED
        click.echo(hide(traceback.format_exc()), err=True, nl=False)
        click.echo("leverbook: this is a fault in Leverbook; please report it.", err=True)
        return Exit.OUR_FAULT
