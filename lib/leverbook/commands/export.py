from __future__ import annotations

import click

from leverbook.errors import Exit
from leverbook.schema import convert


@click.command("export")
@click.argument("path")
@click.argument("target")
@click.option("--ranks", default="", metavar="N,N", help="Ranks to include [default: all].")
@click.option("--steps", default="", metavar="N,N", help="Profiler steps [default: all].")
@click.option("--python-frames", is_flag=True, help="Include the Python stacks.")
def command(path: str, target: str, ranks: str, steps: str, python_frames: bool) -> int:
    """Write ranks and steps as one trace on one clock, for Perfetto.

    PATH is a recording from any profiler, a folder of them or a run folder. TARGET is gzipped if
    it ends in .gz.
    """
    from leverbook.jobs import is_run, read_run
    from leverbook.traces import export_aligned, read_recording

    chosen_ranks, chosen_steps = (
        convert([part for part in text.split(",") if part], list[int], "the command line", flag)
        for flag, text in (("--ranks", ranks), ("--steps", steps))
    )
    recording = read_recording(read_run(path).traces or path if is_run(path) else path)
    for warning in export_aligned(recording, target, chosen_ranks, chosen_steps, python_frames):
        click.echo(f"warning: {warning}", err=True)
    click.echo(f"Wrote {target}; open it in Perfetto.")
    return Exit.DONE
