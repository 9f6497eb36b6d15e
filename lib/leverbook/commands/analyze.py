from __future__ import annotations

from typing import Any

import click

from leverbook.commands.common import StageOptions, stage_options


@click.command("analyze")
@click.argument("path", required=False)
@click.option(
    "--telemetry",
    metavar="SOURCE",
    help="A Prometheus or VictoriaMetrics address, an Omnistat database, an export or SMI logs.",
)
@click.option("--job", metavar="ID", help="The job to pick from the telemetry.")
@click.option(
    "--comm-kernel",
    "comm_kernels",
    multiple=True,
    metavar="TEXT",
    help="Count kernels whose name holds TEXT as communication. May be repeated.",
)
@click.option("--gpu", metavar="NAME", help="Use this GPU's peaks, such as MI300X.")
@click.option("--op-models", metavar="FILE", help="FLOP and byte models of your own ops.")
@click.option("--executor", metavar="WHERE", help="local, slurm or a Dask scheduler's address.")
@stage_options
def command(options: StageOptions, **flags: Any) -> int:
    """Say what to change in a job, and what that will save.

    PATH is a profiler trace, a folder with one per rank, or a run folder. Traces or telemetry
    alone are enough.
    """
    parameters = options.parameters("analyze", **flags)
    if "://" in (source := parameters.get("telemetry") or ""):
        from leverbook.telemetry.sources import refuse_credentials

        refuse_credentials(source)
    return options.run("analyze", parameters, then="verify")
