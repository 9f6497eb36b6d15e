"""The HydraGNN recipe, against stand-ins for the few names of HydraGNN's that it touches."""

import json
import os
import shutil
import subprocess
from dataclasses import replace
from importlib.util import find_spec

import pytest

from leverbook import jobs
from leverbook.files import shipped

RECIPE = shipped("parameters", "workloads", "hydragnn")
STAND_INS = {
    "hydragnn/utils/datasets/adiosdataset.py": "class AdiosDataset: ...",
    "hydragnn/train/__init__.py": "from .train_validate_test import train_validate_test",
    "hydragnn/train/train_validate_test.py": "train_validate_test = move_batch_to_device = id",
    "has_gpu.py": "import torch; torch.cuda.is_available = lambda: True",
    "gfm_mlip.json": '{"NeuralNetwork": {"Training": {}}}',
    "gfm_mlip_all_mpnn.py": """if __name__ == "__main__":
    import json, os, sys
    from hydragnn.utils.datasets.adiosdataset import AdiosDataset
    flags = dict(word.partition("=")[::2] for word in sys.argv[1:])
    seen = {
        "flags": flags,
        "profile": json.load(open(flags["--inputfile"]))["NeuralNetwork"]["Profile"],
        "neighbours": AdiosDataset().avg_num_neighbors,
        "datasets": sorted(os.listdir(os.path.join(os.path.dirname(__file__), "dataset"))),
    }
    os.makedirs("logs/gfm", exist_ok=True)
    if seen["profile"]["enable"]:
        open("logs/gfm/node_1.2.pt.trace.json", "w").close()
    print(json.dumps(seen))
""",
    "inference_random_structures.py": """import sys
from hydragnn.train.train_validate_test import move_batch_to_device
flags = dict(word.partition("=")[::2] for word in sys.argv[1:])
for _ in range(0, int(flags["--num_structures"]), int(flags["--batch_size"])):
    move_batch_to_device(None)
""",
}


def run_recipe(tmp_path, name, profile, hook=None):
    example = tmp_path / "example"
    for path, text in STAND_INS.items():
        (example / path).parent.mkdir(parents=True, exist_ok=True)
        (example / path).write_text(text)
    for dataset in ("ANI1x", "Alexandria"):
        (tmp_path / "data" / f"{dataset}-v2.bp").mkdir(parents=True)
    workload = jobs.load_workload(RECIPE / name)
    workload = workload.changed(
        env={"PYTHONPATH": example},
        hook=hook and example / hook,
        command=f"{workload.command} --example {example}",
        nodes=1,
        ranks_per_node=2,
    )
    site = replace(jobs.load_site(None), paths={"datasets": str(tmp_path / "data")})
    return jobs.launch(workload, site, tmp_path / "run", profile=profile)


@pytest.mark.parametrize("profile", [True, False])
def test_training_gets_its_data_its_flags_and_one_ranks_profile_block(tmp_path, profile):
    run = run_recipe(tmp_path, "train.yaml", profile)
    assert run.failure is None
    first, second = (json.loads(log.read_text()) for log in run.logs)
    assert first["profile"] == {"enable": int(profile), "target_epoch": 2}
    assert (second["profile"]["enable"], len(run.traces)) == (0, int(profile))
    assert (first["neighbours"], first["datasets"]) == (
        13.7353,
        ["ANI1x-v2.bp", "Alexandria-v2.bp"],
    )
    flags = first["flags"]
    assert flags["--multi_model_list"] == "ANI1x,Alexandria"
    assert flags["--num_samples"] == flags["--oversampling_num_samples"] == "20000"
    assert {"--multi", "--everyone", "--oversampling"} <= flags.keys()


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("torch"), reason="PyTorch is not installed")
@pytest.mark.long
def test_inference_is_timed_from_its_log(tmp_path):
    run = run_recipe(tmp_path, "infer.yaml", False, hook="has_gpu.py")
    assert (run.failure, run.source, run.steps_done) == (None, "log", 40)
    assert run.foms["samples_per_s"] == pytest.approx(2 * 256 / run.foms["step_time_s"])


def test_the_recipe_and_the_mi355x_site_fit_together(tmp_path):
    site = jobs.load_site(shipped("parameters", "sites", "mi355x-ionic.yaml"))
    script = jobs.batch_script(jobs.load_workload(RECIPE / "train.yaml"), site, tmp_path)
    for words in ("--mpi=pmix", "overlay.img:ro", "OMPI_MCA_btl=tcp,self", "NUM_WORKERS=8"):
        assert words in script


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
@pytest.mark.parametrize("fits", [True, False])
def test_the_build_patches_the_pinned_commit_or_stops(tmp_path, fits):
    patch = (RECIPE / "patches/persistent_workers.patch").read_text().splitlines()
    context = "".join(line[1:] + "\n" for line in patch if line.startswith(" "))
    name, upstream = "hydragnn/preprocess/load_data.py", tmp_path / "upstream"
    (upstream / name).parent.mkdir(parents=True)

    def commit(text):
        (upstream / name).write_text(text)
        git = ["git", "-C", upstream, "-c", "user.name=test", "-c", "user.email=test@invalid"]
        for command in (
            ["init"],
            ["add", "."],
            ["commit", "-m", "A change"],
            ["rev-parse", "HEAD"],
        ):
            done = subprocess.run([*git, *command], check=True, capture_output=True, text=True)
        return done.stdout.strip()

    pinned, later = commit(f"# above\n{context}# below\n"), commit("# rewritten\n")
    env = {"HYDRAGNN_REPOSITORY": str(upstream), "HYDRAGNN_COMMIT": pinned if fits else later}
    command = ["bash", RECIPE / "build_overlay.sh", "source", tmp_path / "sources"]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    source = (tmp_path / "sources/HydraGNN" / name).read_text()
    assert (done.returncode, "PERSISTENT_WORKERS" in source) == (0 if fits else 2, fits)


def test_the_overlay_installs_only_pinned_packages():
    lines = (RECIPE / "requirements.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    assert {"torch-geometric", "mpi4py", "e3nn", "numpy"} <= pins.keys()
    assert not {"torch", "sympy", "triton"} & pins.keys()
    script = (RECIPE / "build_overlay.sh").read_text().splitlines()
    calls = [line for line in script if "pip install" in line or "pip download" in line]
    assert len(calls) == 2
    assert all("--no-deps" in call for call in calls)
