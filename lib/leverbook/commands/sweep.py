from __future__ import annotations

from typing import Any

import click

from leverbook.commands.common import StageOptions, stage_options
from leverbook.errors import Exit


@click.command("sweep")
@click.option("--gpu", metavar="N", help="The card, as `amd-smi list` numbers it now.")
@click.option("--modes", metavar="SPX,CPX", help="Modes to try [default: all the card offers].")
@click.option("--benchmark-command", metavar="CMD", help="What to run on each partition.")
@click.option("--repeats", metavar="N", help="Runs in each mode [default: 3].")
@click.option("--timeout", metavar="SECONDS", help="Limit on one run [default: 3600].")
@click.option("--streams-per-partition", metavar="N", help="Streams on a partition [default: 2].")
@click.option("--per-stream-gib", metavar="GIB", help="Skip modes that cannot hold the streams.")
@click.option("--max-latency-ms", metavar="MS", help="Choose among modes within this latency.")
@click.option("--throughput-pattern", metavar="REGEX", help="Read throughput from the log.")
@click.option("--latency-pattern", metavar="REGEX", help="Read latency, in ms, from the log.")
@click.option("--base-port", metavar="PORT", help="{port} of partition 0 [default: 8000].")
@click.option("--sudo", is_flag=True, help="Set modes through `sudo -n`.")
@click.option("--allow-busy", is_flag=True, help="Go on even if the card may be in use.")
@click.option("--dry-run", is_flag=True, help="Show the plan and change nothing.")
@click.option("--report-only", is_flag=True, help="Report again on the sweep in --out.")
@stage_options
def command(options: StageOptions, **flags: Any) -> int:
    """Find the partition mode that suits a workload on one AMD card.

    Sets each mode in turn, runs CMD on every partition at once, and puts the card back. CMD may
    use {output_dir}, {mode}, {partitions}, {partition_index}, {cu}, {device} and {port}.
    Without --gpu and CMD, it sweeps a simulated card.
    """
    from leverbook.hardware.partitions import Sweep, close_abandoned, sweep_id_in
    from leverbook.stage import stage_folder

    parameters = options.parameters("sweep", **flags)
    folder = stage_folder("sweep", parameters.get("out"))
    parameters["out"] = str(folder)
    earlier = sweep_id_in(folder)
    try:
        return options.run("sweep", parameters)
    except (Exception, KeyboardInterrupt) as error:
        if sweep_id_in(folder) in (None, earlier):
            raise
        was_interrupted = isinstance(error, KeyboardInterrupt)
    # The notebook died after taking the card. See the card back, then report what it measured.
    try:
        close_abandoned(folder, was_interrupted)
        return options.run("sweep", parameters | {"report_only": True})
    except (Exception, KeyboardInterrupt):
        if not (record := Sweep.stored(folder).open_record()):
            raise
        click.echo(f"leverbook: {record.advice()}", err=True)
        return Exit.MACHINE_CHANGED
