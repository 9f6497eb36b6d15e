"""Run HydraGNN's multi-dataset example without writing to its source. Other flags pass through.

Every rank runs this, in the process that then trains. Importing HydraGNN starts MPI, so a
separate check on one rank would leave the others waiting.
"""

import argparse
import json
import os
import runpy
import sys
from contextlib import suppress
from pathlib import Path

SCRIPT = "gfm_mlip_all_mpnn.py"
# HydraGNN's profiler waits 5 batches, warms up for 3 and records 3.
PROFILER_BATCHES = 11


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--example", type=Path, default="/opt/hydragnn/example")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--batches", type=int, required=True)
    parser.add_argument("--neighbours", type=float, default=0)
    parser.add_argument("--profile-epoch", type=int, default=1)
    parser.add_argument("--multi_model_list", required=True)
    arguments, rest = parser.parse_known_args()
    for name in arguments.multi_model_list.split(","):
        if not (arguments.data / f"{name}-v2.bp").exists():
            parser.error(f"{arguments.data} has no {name}-v2.bp")
    arguments.profiles = os.environ.get("LEVERBOOK_PROFILE") == "1"
    if arguments.profiles and arguments.batches < PROFILER_BATCHES:
        parser.error(f"a trace needs {PROFILER_BATCHES} batches in an epoch; raise `batches`")
    return arguments, rest


def link_example(arguments):
    """The script looks for `dataset/` beside itself, so both are linked into the run."""
    for name, target in ((SCRIPT, arguments.example / SCRIPT), ("dataset", arguments.data)):
        with suppress(FileExistsError):
            (arguments.work / name).symlink_to(target.absolute())


def write_config(arguments, rank):
    config = json.loads((arguments.example / "gfm_mlip.json").read_text())
    # HydraGNN ignores this block at the top level. A trace is 100 MB or more, so one rank takes it.
    config["NeuralNetwork"]["Profile"] = {
        "enable": int(arguments.profiles and rank == 0),
        "target_epoch": arguments.profile_epoch,
    }
    path = arguments.work / f"config-{rank}.json"
    path.write_text(json.dumps(config, indent=1))
    return path


def skip_neighbour_count(mean):
    """HydraGNN reads every graph to count neighbours, unless the dataset has this attribute."""
    from hydragnn.utils.datasets import adiosdataset

    for name in ("AdiosDataset", "AdiosMultiDataset"):
        if hasattr(adiosdataset, name):
            getattr(adiosdataset, name).avg_num_neighbors = mean


def main():
    arguments, rest = parse_arguments()
    link_example(arguments)
    config = write_config(arguments, int(os.environ.get("RANK", 0)))
    if arguments.neighbours:
        skip_neighbour_count(arguments.neighbours)
    samples = arguments.batch * arguments.batches
    script = str(arguments.work / SCRIPT)
    sys.argv = [
        script,
        f"--inputfile={config}",
        f"--multi_model_list={arguments.multi_model_list}",
        f"--batch_size={arguments.batch}",
        # The same number of batches on every rank, whatever the size of its dataset.
        f"--num_samples={samples}",
        "--oversampling",
        f"--oversampling_num_samples={samples}",
        "--log=gfm",
        *rest,
    ]
    sys.path[0] = str(arguments.example)
    os.chdir(arguments.work)
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
