from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from leverbook.commands.common import StageOptions, stage_options
from leverbook.errors import Exit


@click.command("launch")
@click.argument("workload", required=False)
@click.option("--site", metavar="YAML", help="The cluster to run on [default: this machine].")
@click.option("--exclude", metavar="NODES", help="Nodes to avoid: a host list, or a file of them.")
@click.option("--no-profile", is_flag=True, help="Time the steps and take no trace.")
@click.option("--dry-run", is_flag=True, help="Print the batch script and submit nothing.")
@click.option("--fresh", is_flag=True, help="Cancel an unfinished run instead of resuming it.")
@stage_options
def command(options: StageOptions, no_profile: bool, **flags: Any) -> int:
    """Run a training script, timed and profiled, without editing it.

    WORKLOAD is a YAML file with its command. Without one, a simulated loop runs.
    """
    from leverbook import jobs

    parameters = options.parameters("launch", **flags)
    if no_profile:
        parameters["profile"] = False
    workload = jobs.load_workload(parameters.get("workload") or jobs.example_workload("demo"))
    site = jobs.load_site(parameters.get("site"))
    if parameters.get("dry_run"):
        folder = Path(parameters.get("out") or "outputs/launch").expanduser()
        script = jobs.batch_script(workload, site, folder, exclude=parameters.get("exclude"))
        click.echo(script, nl=False)
        return Exit.DONE
    if not parameters.get("out") and (unfinished := jobs.unfinished_folder(workload)):
        parameters["out"] = str(unfinished)
    return options.run("launch", parameters)
