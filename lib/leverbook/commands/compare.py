from __future__ import annotations

from typing import Any

import click

from leverbook.commands.common import StageOptions, stage_options


@click.command("compare")
@click.argument("before", required=False)
@click.argument("after", required=False)
@click.option(
    "--fail-above",
    metavar="PERCENT",
    help="Exit with 1 if a step is slower by more than this, beyond its noise.",
)
@stage_options
def command(options: StageOptions, **flags: Any) -> int:
    """Explain the change in step time between two runs.

    BEFORE and AFTER are each a recording from any profiler, a folder of them or a run folder.
    """
    flags["fail_above"] = flags["fail_above"] and flags["fail_above"].strip().removesuffix("%")
    parameters = options.parameters("compare", **flags)
    if not (parameters.get("before") and parameters.get("after")):
        raise click.UsageError("Name two runs: leverbook compare BEFORE AFTER.")
    return options.run("compare", parameters)
