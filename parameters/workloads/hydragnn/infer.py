"""Run HydraGNN's inference example and print each batch's time. Other flags pass through."""

import argparse
import importlib
import itertools
import runpy
import sys
import time
from pathlib import Path

import torch


def print_batch_times():
    # As an attribute, `hydragnn.train.train_validate_test` is the function, not the module.
    module = importlib.import_module("hydragnn.train.train_validate_test")
    move, numbers, began = module.move_batch_to_device, itertools.count(1), None

    def timed_move(*args, **kwargs):
        # The example reads each batch's energies back, so the GPU is idle at this point.
        nonlocal began
        now = time.perf_counter()
        if began is not None:
            print(f"batch {next(numbers)} took {now - began:.6f} s")
        began = now
        return move(*args, **kwargs)

    module.move_batch_to_device = timed_move


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--example", type=Path, default="/opt/hydragnn/example")
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--batches", type=int, required=True)
    arguments, rest = parser.parse_known_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU; check the driver and LD_LIBRARY_PATH.")
    print_batch_times()
    script = str(arguments.example / "inference_random_structures.py")
    structures = arguments.batch * (arguments.batches + 1)
    sys.argv = [script, f"--batch_size={arguments.batch}", f"--num_structures={structures}", *rest]
    sys.path[0] = str(arguments.example)
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
