"""Workload and site files as people type them."""

import contextlib
import json
import re
import shutil
import subprocess

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from leverbook import InputError, jobs
from leverbook.files import shipped
from leverbook.jobs.requests import run_request, schedule
from leverbook.jobs.sidecars import RunPlan
from leverbook.jobs.workload import ProfilerSettings
from leverbook.schema import MAX_YAML_BYTES
from leverbook.text.durations import seconds
from support.mutations import mutated_bytes, mutated_json
from support.workloads import write_workload

HYDRAGNN = shipped("parameters", "workloads", "hydragnn")


def typed(folder, text, name="file.yaml"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


def request_for(tmp_path, workload, site="{}"):
    workload = jobs.load_workload(typed(tmp_path, workload))
    site = jobs.load_site(typed(tmp_path, site, "site.yaml"))
    return run_request(RunPlan(workload, site, tmp_path / "run", tmp_path / "run/code", True), [])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_workload_from_windows_is_read_as_meant(tmp_path, encoding):
    text = (
        "command: python café.py --lr {lr}\r\ntime: 12:30:00\r\nprofile: no\r\n"
        "settings: {lr: 1e-4, batch: 010}\r\nsamples_per_step: {batch}\r\n"
        "env:\r\n  THREADS: 8\r\n  COUNTRY: no\r\n  VERSION: 6.10\r\n"
    )
    workload = jobs.load_workload(typed(tmp_path, text.encode(encoding)))
    assert workload.words == ["python", "café.py", "--lr", "{lr}"]
    assert (seconds(workload.time), workload.profile) == (45000, False)
    assert workload.settings["lr"] == "1e-4"
    assert workload.env == {"THREADS": "8", "COUNTRY": "no", "VERSION": "6.10"}
    assert workload.amount("samples_per_step") == 10


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("comand: x", "unknown key 'comand'; did you mean 'command'?"),
        ("command: x\nranks-per-node: 2", "did you mean 'ranks_per_node'?"),
        ("command: x\npath: y", "unknown key 'path'"),
        ("nodes: 2", "'command' is missing"),
        ("command: x\nnodes: 0", "'nodes' must be at least 1"),
        ("command: x\ntime: soon", "'time' must be a duration"),
        ("command: x 'y", "check its quotes"),
        ("command: x && y", "no shell runs it"),
        ("command: A=1 x", "move A to `env`"),
        ("command: sbatch x", "returns before the job begins"),
        ("command: x\nenv: {A B: 1}", "not a variable's name"),
        ('command: x\nenv: {A: "\\0"}', "'env.A' holds a character"),
        ("command: x\nsettings: {batch: 1}\nsamples_per_step: '{bacth}'", "did you mean 'batch'?"),
        ("command: x\nsamples_per_step: lots", "positive number"),
        ("command: x\nlog_pattern: '(?P<los>.*)'", "did you mean 'loss'?"),
        ("command: x\nlog_pattern: 'loss (.*)'", "captures no figure"),
        ("command: x\nlog_pattern: '('", "not a regular expression"),
        ("command: x\nprofile: {step: 2}", "'profile.step'; did you mean 'steps'?"),
        ("format: 2\ncommand: x\nnew_key: 1", "upgrade Leverbook"),
    ],
)
def test_a_bad_workload_is_refused_by_file_and_key(tmp_path, text, words):
    with pytest.raises(InputError, match=r"file\.yaml.*" + re.escape(words)):
        jobs.load_workload(typed(tmp_path, text))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("partiton: a", "did you mean 'partition'?"),
        ('partition: "a\\n#SBATCH --uid=0"', "SLURM cannot take"),
        ("account: $(id)", "SLURM cannot take"),
        ("sbatch_flags: [--gpus-per-task=1]", "use `gpus_per_node`"),
        ("sbatch_flags: -N2", "use the workload's `nodes`"),
        ("sbatch_flags: [--export NONE]", "--export"),
        ("sbatch_flags: [exclusive]", "not a flag"),
        ("sbatch_flags: [\"--comment='a\\nb'\"]", "not a flag"),
        ("sbatch_flags: [--comment=a b]", "stray word"),
        ("container: {overlay: x}", "'container.image' is missing"),
    ],
)
def test_a_bad_site_is_refused_by_file_and_key(tmp_path, text, words):
    with pytest.raises(InputError, match=r"file\.yaml.*" + re.escape(words)):
        jobs.load_site(typed(tmp_path, text))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"command": "{python} train.py {wokers}", "settings": {"workers": 1}}, "mean 'workers'"),
        ({"env": {"N": "{wokers}"}, "settings": {"workers": 1}}, "mean 'workers'"),
        ({"command": "{python} trian.py"}, "runs trian.py, which is not in"),
        ({"command": "no-such-program"}, "no program here"),
        ({"command": "torchrun --nnodes={nodes} train.py", "nodes": 2}, "has --nnodes=2, and with"),
        ({"command": "{python} train.py {epoch}"}, "write {{epoch}}"),
        ({"hook": "gone.py"}, "gone.py does not exist"),
        ({"profile": {"ranks": [3]}, "ranks_per_node": 2}, "ranks are 0 to 1"),
    ],
)
def test_what_would_fail_in_the_job_is_refused_before_it(tmp_path, keys, words):
    workload = jobs.load_workload(write_workload(tmp_path, **keys))
    with pytest.raises(InputError, match=words):
        jobs.launch(workload, jobs.load_site(None), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("30", 1800),
        ("0:05", 5),
        ("12:30:00", 45000),
        ("1-12", 129600),
        ("1-00:30", 88200),
        ("2-01:02:03", 176523),
        ("90s", 90),
        ("1.5 h", 5400),
        ("Partition_Limit", None),
    ],
)
def test_durations(text, expected):
    assert seconds(text) == expected


def test_placeholders_are_filled_once_and_other_braces_are_text(tmp_path):
    request = request_for(
        tmp_path,
        """
        command: >-
          x {a} {flag} --data={data}/b '{"k": 1}' {{a}} ${HOME} {ranks} {out}
        nodes: 3
        settings: {a: "{b} $x", b: never, flag: , out: "{run_dir}/o"}
        env: {FORMAT: "{message}"}
        """,
        "paths: {data: /d}",
    )
    out = f"{tmp_path}/run/work/o"
    assert request.argv == ["x", "{b} $x", "--data=/d/b", '{"k": 1}', "{a}", "${HOME}", "3", out]
    assert request.env == {"FORMAT": "{message}"}


def test_doubled_braces_and_no_break_spaces_in_a_command(tmp_path):
    request = request_for(tmp_path, "command: x\xa0{{epoch}}.ckpt 'a\xa0b' c#d")
    assert request.argv == ["x", "{epoch}.ckpt", "a\xa0b", "c#d"]


def test_empty_variables_are_unset_but_an_empty_device_mask_stays(tmp_path):
    workload = "command: x\nsettings: {n: ''}\nenv: {A: '', B: , C: '{n}', HIP_VISIBLE_DEVICES: ''}"
    env = request_for(tmp_path, workload, "env: {A: 1}").env
    assert env == {"A": None, "B": None, "C": None, "HIP_VISIBLE_DEVICES": ""}


def test_network_settings_apply_only_between_nodes_and_yield_to_the_workload(tmp_path):
    site = "network: {interface: eno0, hcas: [a, b], env: {NCCL_DEBUG: WARN}}"
    assert request_for(tmp_path, "command: x", site).env == {}
    env = request_for(tmp_path, "command: x\nnodes: 2\nenv: {NCCL_DEBUG: INFO}", site).env
    assert (env["NCCL_IB_HCA"], env["NCCL_SOCKET_IFNAME"]) == ("a,b", "eno0")
    assert env["NCCL_DEBUG"] == "INFO"


def test_torchrun_gets_one_task_with_all_the_cpus_of_its_ranks(tmp_path):
    request = request_for(tmp_path, "command: torchrun x.py\nranks_per_node: 4", "cpus_per_rank: 3")
    assert request.tasks_per_node == 1
    assert "--cpus-per-task=12" in request.rank_flags


@pytest.mark.parametrize("steps", [None, 1, 20])
@pytest.mark.parametrize("warmup", [0, 5])
@pytest.mark.parametrize("first_step", [None, 3, 10, 27, 100])
def test_no_step_is_both_timed_and_warm_up_or_profiled(steps, warmup, first_step):
    profile = ProfilerSettings(first_step=first_step)
    plan = schedule(jobs.Workload("x", steps=steps, warmup_steps=warmup, profile=profile), True)
    timed = set(range(plan.timed_after + 1, (plan.timed_last or 500) + 1))
    profiled = set(range(plan.profile.first - 1, plan.profile.last + 1))
    assert not timed & profiled
    assert min(timed) > max(1, warmup)
    if steps:
        assert (len(timed), plan.stop_after) == (steps, max(timed | profiled))


def test_the_batch_script_holds_the_sites_choices_and_no_value_as_code(tmp_path):
    site = """
        partition: gpu
        account: a1
        qos: high
        reservation: r
        constraint: "mi300x&ib"
        gpus_per_node: 8
        cpus_per_rank: 16
        mem_bind: local
        exclude: ["n[01-02]"]
        sbatch_flags: [--exclusive, --mem 0, '--comment="a; $(b) #c"']
        setup: [module load rocm]
    """
    value = "x\ntouch pwned; $(id)\n#SBATCH --uid=0"
    keys = {"nodes": 2, "ranks_per_node": 8, "time": "1-00:00:00"}
    path = write_workload(tmp_path, env={"V": value, "HF_TOKEN": "hunter2hunter2"}, **keys)
    site = jobs.load_site(typed(tmp_path, site))
    script = jobs.batch_script(jobs.load_workload(path), site, tmp_path / "run", exclude="n07")
    assert re.findall("^#SBATCH (.*)", script, re.M) == [
        "--job-name=leverbook",
        "--nodes=2",
        "--ntasks-per-node=8",
        "--cpus-per-task=16",
        "--gpus-per-node=8",
        "--time=24:00:00",
        "--partition=gpu",
        "--account=a1",
        "--qos=high",
        "--reservation=r",
        "--constraint=mi300x&ib",
        "--exclude=n[01-02,07]",
        "--export=ALL",
        "--no-requeue",
        "--exclusive",
        "--mem=0",
        '--comment="a; $(b) #c"',
    ]
    assert "\nmodule load rocm\n" in script
    assert "--mem-bind=local" in script
    assert [line[0] for line in script.splitlines() if "pwned" in line] == ["#"]
    assert "hunter2" not in script
    assert subprocess.run(["bash", "-n"], input=script, text=True).returncode == 0
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("path", sorted(shipped("parameters", "sites").glob("*.yaml")), ids=str)
def test_a_shipped_site_gives_a_script(tmp_path, path):
    workload = jobs.load_workload(jobs.example_workload("ddp"))
    script = jobs.batch_script(workload, jobs.load_site(path), tmp_path)
    assert re.search("^#SBATCH --gpus-per-node=[48]$", script, re.M)


@pytest.mark.parametrize("path", [jobs.example_workload("ddp"), HYDRAGNN / "train.yaml"], ids=str)
@given(data=st.data())
@pytest.mark.slow
def test_a_damaged_workload_gives_a_script_or_is_refused(tmp_path, path, data):
    shutil.copytree(path.parent, tmp_path, dirs_exist_ok=True)
    sample = yaml.safe_load(path.read_text())
    as_json = mutated_json(sample).map(json.dumps)
    damaged = typed(tmp_path, data.draw(mutated_bytes(yaml.safe_dump(sample)) | as_json))
    site = jobs.load_site(shipped("parameters", "sites", "mi355x-ionic.yaml"))
    with contextlib.suppress(InputError):
        assert "#SBATCH" in jobs.batch_script(jobs.load_workload(damaged), site, tmp_path / "run")


@pytest.mark.parametrize("name", ["mi355x-ionic", "nvidia-pyxis"])
@given(data=st.data())
def test_a_damaged_site_gives_a_script_or_is_refused(tmp_path, name, data):
    sample = yaml.safe_load(shipped("parameters", "sites", f"{name}.yaml").read_text())
    as_json = mutated_json(sample).map(json.dumps)
    damaged = typed(tmp_path, data.draw(mutated_bytes(yaml.safe_dump(sample)) | as_json))
    workload = jobs.load_workload(jobs.example_workload("ddp"))
    with contextlib.suppress(InputError):
        assert "exec" in jobs.batch_script(workload, jobs.load_site(damaged), tmp_path / "run")


@pytest.mark.parametrize("load", [jobs.load_workload, jobs.load_site])
def test_a_large_file_given_by_mistake_is_refused_unread(tmp_path, load):
    with pytest.raises(InputError, match=r"trace\.json.*1 MiB"):
        load(typed(tmp_path, "[" * (MAX_YAML_BYTES + 1), "trace.json"))


def test_counts_beyond_any_cluster_are_refused(tmp_path):
    with pytest.raises(InputError, match="at most"):
        jobs.load_workload(typed(tmp_path, f"command: x\nnodes: {10**12}\nprofile: {{ranks: all}}"))
