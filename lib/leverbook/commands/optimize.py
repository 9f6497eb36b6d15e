from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from leverbook.commands.common import StageOptions, conclude, stage_options
from leverbook.errors import InputError
from leverbook.files import read_stored

_LOCK = ".command.lock"


@click.command("optimize")
@click.argument("workload", required=False)
@click.option("--site", metavar="YAML", help="The cluster [default: this machine].")
@click.option("--levers", multiple=True, metavar="CATALOG", help="Also load this catalog.")
@click.option(
    "--metric",
    metavar="NAME",
    help="samples_per_s (the default), step_time_s or energy_per_sample_j.",
)
@click.option("--max-iterations", metavar="N", help="Try at most N levers [default: 20].")
@click.option("--max-node-hours", metavar="H", help="Stay within H node-hours.")
@click.option("--exclude", multiple=True, metavar="NODES", help="A host list, or a file of one.")
@click.option("--allow-changes", is_flag=True, help="Let runs write in the workload's folder.")
@click.option("--adviser", metavar="MODEL", help="Let an LLM choose among the levers.")
@click.option("--fresh", is_flag=True, help="Start anew, even if a campaign is unfinished.")
@stage_options
def command(options: StageOptions, **flags: Any) -> int:
    """Try levers one at a time, and keep only the gains that are real.

    The same command resumes a campaign that was stopped or killed. Without a WORKLOAD file it runs
    a simulated one.
    """
    from leverbook.loop import UNREPORTED, campaign_folder, lock_campaign

    parameters = options.parameters("iter", **flags)
    workload, site, out, fresh = map(parameters.get, ("workload", "site", "out", "fresh"))
    # An old campaign in --out is set aside by the notebook, once it has checked the input.
    folder = campaign_folder(workload, site, out, bool(fresh and not out))
    if options.notebooks:
        os.environ["LEVERBOOK_NOTEBOOKS"] = os.path.abspath(options.notebooks)
    # Each notebook locks the ledger; this keeps a second command out between two of them.
    lock = lock_campaign(folder, _LOCK, wait_s=0)
    try:
        while _iterate(options, folder, parameters):
            parameters["fresh"] = False
        (folder / UNREPORTED).touch()
        exit_code = conclude(folder, [options.execute("story", folder, {})])
        (folder / UNREPORTED).unlink()
        return exit_code
    except InputError:
        _remove_if_unused(folder)
        raise
    except KeyboardInterrupt:
        click.echo("Every finished run is kept; the same command resumes the campaign.", err=True)
        raise
    finally:
        lock.release()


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
