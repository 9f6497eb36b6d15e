"""Put command lines through Megatron's own parser and validation, in a Python that has it.

It reads a JSON list of {"words", "env"}, and writes for each the error, or the arguments as they
are printed and the layers that Megatron would build in each chunk. Only the questions that it asks
of the GPU and of Transformer Engine are answered here: an H100, with version 2.10.
"""

import contextlib
import io
import json
import os
import sys
import traceback
from argparse import ArgumentParser
from pathlib import Path
from types import SimpleNamespace

import torch
from megatron.core import parallel_state, utils
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.training import arguments
from packaging.version import Version

torch.cuda.get_device_capability = lambda *_: (9, 0)
torch.cuda.get_device_properties = lambda *_: SimpleNamespace(major=9, minor=0)
utils.get_te_version = lambda: Version("2.10.0")
# Building the parser takes far longer than checking a line.
PARSER = arguments.add_megatron_arguments(ArgumentParser(allow_abbrev=False))
arguments.add_megatron_arguments = lambda _: PARSER


def layers_built(config, chunk, stage):
    parallel_state.set_pipeline_model_parallel_rank(stage)
    chunks = config.virtual_pipeline_model_parallel_size
    parallel_state.set_virtual_pipeline_model_parallel_world_size(chunks)
    return get_num_layers_to_build(config, chunk, stage)


def check(words, env):
    os.environ.update(env)
    sys.argv[1:] = words
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            args = arguments.validate_args(arguments.parse_args())
            config = arguments.core_transformer_config_from_args(args)
    except SystemExit:
        return {"error": printed.getvalue()[-300:]}
    except Exception:
        return {"error": traceback.format_exc()[-600:]}
    chunks = config.virtual_pipeline_model_parallel_size
    layers = [
        layers_built(config, chunk, stage)
        for chunk in (range(chunks) if chunks else [None])
        for stage in range(config.pipeline_model_parallel_size)
    ]
    return {"error": None, "printed": printed.getvalue(), "layers": layers}


if __name__ == "__main__":
    given, out = map(Path, sys.argv[1:])
    out.write_text(json.dumps([check(**line) for line in json.loads(given.read_text())]))
