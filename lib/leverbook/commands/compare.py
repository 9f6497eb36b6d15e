from __future__ import annotations

from typing import Any

import click

from leverbook.commands.common import StageOptions, stage_options


@click.command("compare")
@click.argument("before", required=False)
@click.argument("after", required=False)
@stage_options
def command(options: StageOptions, **flags: Any) -> int:
    """Explain the change in step time between two runs.

    BEFORE and AFTER are each a trace, a folder of traces or a run folder.
    """
    parameters = options.parameters("compare", **flags)
    if not (parameters.get("before") and parameters.get("after")):
        raise click.UsageError("Name two runs: leverbook compare BEFORE AFTER.")
    return options.run("compare", parameters)
