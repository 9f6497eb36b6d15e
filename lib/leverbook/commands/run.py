from __future__ import annotations

import os
import shlex
from typing import Any

import click

from leverbook.commands.common import StageOptions, stage_options
from leverbook.errors import InputError


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.argument("words", metavar="-- COMMAND...", nargs=-1, type=click.UNPROCESSED)
@click.option("--steps", metavar="N", help="Time N steps, then stop [default: run to the end].")
@click.option("--warmup-steps", metavar="N", help="Leave out the first N steps [default: 5].")
@click.option("--samples-per-step", metavar="N", help="For one replica [default: counted].")
@click.option("--step", metavar="MODULE:NAME", help="Take each call of this function as a step.")
@click.option("--log-pattern", metavar="REGEX", help="Read the figures from the output instead.")
@click.option("--no-profile", is_flag=True, help="The same as --profiler none.")
@click.option("--profiler", metavar="TOOL", help="torch, rocprofv3, nsys or none [default: torch].")
@click.option("--memory-history", is_flag=True, help="Record what allocates the GPU's memory.")
@click.option("--stall-time", metavar="TIME", help="End a job that is this long without progress.")
@stage_options
def command(options: StageOptions, words: tuple[str, ...], no_profile: bool, **flags: Any) -> int:
    """Run a command as it is, time and profile it, and say what to change.

    COMMAND may be python, torchrun, accelerate launch, deepspeed, srun or a shell script. If the
    job fails, the report says why.
    """
    if words and os.environ.get("LEVERBOOK_RUN"):
        # This is a line of a script that Leverbook is measuring already.
        os.execvp(words[0], words)
    from leverbook import jobs
    from leverbook.stage import lock_folder, progress, stage_folder

    if no_profile:
        flags["profiler"] = "none"
    parameters = options.parameters("run", command=shlex.join(words) or None, **flags)
    if parameters.get("reuse"):
        return options.run("run", parameters)
    if not parameters.get("command"):
        raise InputError("There is no command; write it after --, as in `-- python train.py`.")
    chosen = {name: parameters.get(name) for name in [*flags, "directory"]}
    workload = jobs.command_workload(words or parameters["command"], **chosen)
    folder = stage_folder("run", parameters.get("out"))
    # Here and not in the notebook's kernel, so that the command has this terminal and its signals.
    lock = lock_folder(folder)
    try:
        jobs.run_command(workload, folder, has_terminal=True, tell=progress)
        progress("leverbook: the command has ended; writing the report.")
        return options.run("run", parameters | {"out": str(folder), "reuse": True})
    finally:
        lock.release()
