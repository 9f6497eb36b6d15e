from __future__ import annotations

from typing import Any

import click

from leverbook.commands.common import StageOptions, stage_options


@click.command("scaling")
@click.argument("workload", required=False)
@click.option("--nodes", metavar="N,N,...", help="The node counts [default: 1,2,4].")
@click.option("--site", metavar="YAML", help="The cluster to run on [default: this machine].")
@click.option("--divide", metavar="SETTING", help="Shrink this setting as nodes are added.")
@click.option("--exclude", metavar="NODES", help="Nodes to avoid: a host list, or a file of them.")
@stage_options
def command(options: StageOptions, **flags: Any) -> int:
    """Run a workload at several node counts, and show how well it scales."""
    return options.run("scaling", options.parameters("scaling", **flags))
