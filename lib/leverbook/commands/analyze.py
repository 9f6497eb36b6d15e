from __future__ import annotations

from typing import Any

import click

from leverbook.commands.common import StageOptions, stage_options


@click.command("analyze")
@click.argument("path", required=False)
@stage_options
def command(options: StageOptions, **flags: Any) -> int:
    """Find where the time goes, and verify each finding.

    PATH is a profiler trace, a folder with one per rank, or a run folder.
    """
    return options.run("analyze", options.parameters("analyze", **flags), then="verify")
