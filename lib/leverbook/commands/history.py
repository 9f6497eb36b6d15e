from __future__ import annotations

from typing import Any

import click

from leverbook.commands.common import StageOptions, print_answer, stage_options
from leverbook.files import read_stored


@click.command("history")
@click.argument("path", metavar="[DIR]", required=False)
@click.option("--before", metavar="RESULT", help="With --after, compare two: a number or folder.")
@click.option("--after", metavar="RESULT", help="The later of the two.")
@stage_options
def command(options: StageOptions, **flags: Any) -> int:
    """List every result under DIR [default: outputs], with a trend chart."""
    from leverbook.reports.history import terminal_table
    from leverbook.stage import printable, run_stage

    folder = run_stage("history", options.parameters("history", **flags), options.notebooks)
    if rows := read_stored(folder / "result.json")["results"]:
        click.echo(printable(terminal_table(rows)))
    return print_answer(folder)
