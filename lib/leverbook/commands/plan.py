from __future__ import annotations

from typing import Any

import click

from leverbook.commands.common import StageOptions, stage_options


@click.command("plan")
@click.argument("model", required=False)
@click.option("--gpu", metavar="NAME", help="The GPU, such as MI355X or H100.")
@click.option("--gpus", metavar="N", help="How many of them [default: one node].")
@click.option("--cluster", metavar="YAML", help="Your nodes and network, in place of a preset.")
@click.option("--seq-len", metavar="N", help="Tokens in a sequence [default: the model file's].")
@click.option("--global-batch", metavar="N", help="Sequences in a step [default: 4M tokens].")
@click.option("--precision", metavar="bf16|fp8", help="Of the matrix products [default: bf16].")
@click.option("--pin", multiple=True, metavar="AXIS=A,B", help="Try only these, as in tp=1,2.")
@click.option("--anchors", multiple=True, metavar="PATH", help="Measurements to calibrate on.")
@click.option("--adviser", metavar="MODEL", help="Let this LiteLLM model propose layouts too.")
@stage_options
def command(options: StageOptions, **flags: Any) -> int:
    """Find the fastest parallel layout that fits.

    MODEL is a Hugging Face config.json, a Megatron or Primus YAML file, or a preset such as
    llama3-70b. An anchor is a CSV table of runs, a folder of run, launch or optimize, or a
    layer benchmark.
    """
    return options.run("plan", options.parameters("plan", **flags))
