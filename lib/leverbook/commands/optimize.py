from __future__ import annotations

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from leverbook.commands.common import StageOptions, conclude, stage_options
from leverbook.errors import InputError
from leverbook.files import read_stored

_LOCK = ".command.lock"
# The keys of a workload file that have a flag, for a command that has no such file.
_COMMAND_KEYS = {"steps": int, "warmup_steps": int, "samples_per_step": float, "step": str}


class _TakesCommand(click.Command):
    """Keeps what follows `--` apart from the workload file, which click would not."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" in args:
            args, ctx.meta["words"] = args[: args.index("--")], args[args.index("--") + 1 :]
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


@click.command("optimize", cls=_TakesCommand)
@click.argument("workload", required=False)
@click.option("--steps", metavar="N", help="With a command, time N steps in a run [default: 30].")
@click.option("--warmup-steps", metavar="N", help="With a command, skip N first [default: 8].")
@click.option("--samples-per-step", metavar="N", help="With a command [default: counted].")
@click.option("--step", metavar="MODULE:NAME", help="With a command, the function that is a step.")
@click.option("--site", metavar="YAML", help="The cluster [default: this machine].")
@click.option("--levers", multiple=True, metavar="CATALOG", help="Also load this catalog.")
@click.option(
    "--metric",
    metavar="NAME",
    help="samples_per_s (the default), step_time_s or energy_per_sample_j.",
)
@click.option("--max-iterations", metavar="N", help="Try at most N levers [default: 20].")
@click.option("--max-node-hours", metavar="H", help="Stay within H node-hours.")
@click.option("--try-all", is_flag=True, help="Try also levers that the profile does not point at.")
@click.option("--exclude", multiple=True, metavar="NODES", help="A host list, or a file of one.")
@click.option("--allow-changes", is_flag=True, help="Let runs write in the workload's folder.")
@click.option("--adviser", metavar="MODEL", help="Let an LLM choose among the levers.")
@click.option("--mlflow", metavar="URI", help="Log the results to this MLflow tracking URI.")
@click.option("--fresh", is_flag=True, help="Start anew, even if a campaign is unfinished.")
@stage_options
def command(options: StageOptions, mlflow: str | None, **flags: Any) -> int:
    """Try changes to a job, keep only the real gains, and write the winner as a script.

    Give a WORKLOAD file, or the job's own command after --. The same line resumes a campaign that
    was stopped or killed. With neither, it runs a simulated campaign.
    """
    from leverbook import loop

    loop.check_mlflow(mlflow)
    command_flags = {name: flags.pop(name) for name in _COMMAND_KEYS}
    parameters = options.parameters("iter", **flags)
    _write_workload(parameters, command_flags)
    workload, site, out, fresh = map(parameters.get, ("workload", "site", "out", "fresh"))
    # An old campaign in --out is set aside by the notebook, once it has checked the input.
    folder = loop.campaign_folder(workload, site, out, bool(fresh and not out))
    # Each notebook locks the ledger; this keeps a second command out between two of them.
    lock = loop.lock_campaign(folder, _LOCK, wait_s=0)
    try:
        while _iterate(options, folder, parameters):
            parameters["fresh"] = False
        (folder / loop.UNREPORTED).touch()
        exit_code = conclude(folder, [options.execute("story", folder, {})])
        (folder / loop.UNREPORTED).unlink()
        if mlflow:
            click.echo(loop.log_to_mlflow(folder, mlflow), err=True)
        return exit_code
    except InputError:
        _remove_if_unused(folder)
        raise
    except KeyboardInterrupt:
        click.echo("Every finished run is kept; the same command resumes the campaign.", err=True)
        raise
    finally:
        lock.release()


def _write_workload(parameters: dict[str, Any], flags: dict[str, str | None]) -> None:
    """Replace a command by its workload file, which every copy of the notebooks can take."""
    from leverbook.loop import workload_file
    from leverbook.schema import convert

    words = click.get_current_context().meta.get("words")
    if words == []:
        raise InputError("There is no command; write it after --, as in `-- python train.py`.")
    if words and len(words) == 1 and words[0].endswith((".yaml", ".yml")):
        parameters["workload"], words = words[0], None
    stated = parameters.pop("command", None)
    keys = {name: parameters.pop(name, None) for name in _COMMAND_KEYS}
    for name, text in flags.items():
        if text is not None:
            keys[name] = convert(text, _COMMAND_KEYS[name], "the command line", name)
    typed = shlex.join(words) if words else stated
    if path := workload_file(parameters.get("workload"), typed, parameters.get("out"), **keys):
        parameters["workload"] = path


def _iterate(options: StageOptions, folder: Path, parameters: dict[str, Any]) -> bool:
    """Run one iteration and file its report. Return whether there is another."""
    from leverbook.stage import write_report

    executed = options.execute("iter", folder, parameters)
    result = read_stored(folder / "result.json")
    if result["iteration"]:
        home = folder / "iterations" / result["iteration"]
        write_report([executed], home / "report.html")
        executed.replace(home / executed.name)
    return result["stop_reason"] is None


def _remove_if_unused(folder: Path) -> None:
    leftovers = list(folder.iterdir())
    if all(path.name == "iter.ipynb" or path.suffix == ".lock" for path in leftovers):
        for path in leftovers:
            path.unlink()
        with suppress(OSError):
            folder.rmdir()
