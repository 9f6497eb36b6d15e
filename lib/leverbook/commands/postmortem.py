from __future__ import annotations

from typing import Any

import click

from leverbook.commands.common import StageOptions, stage_options


@click.command("postmortem")
@click.argument("path", required=False)
@stage_options
def command(options: StageOptions, **flags: Any) -> int:
    """Say why a job hung, ran out of memory or crashed, and on which rank.

    PATH is a run folder, a log, a flight-recorder dump, a memory snapshot, or a folder of them.
    Without one, a synthetic sample is examined.
    """
    return options.run("postmortem", options.parameters("postmortem", **flags))
