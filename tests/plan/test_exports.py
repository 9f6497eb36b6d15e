"""What a plan exports must start, and must mean the layout that was planned."""

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from leverbook.loop.levers import read_catalog
from leverbook.planning import megatron, megatron_shape, write_exports
from leverbook.planning.exports import megatron_flags, primus_overrides, required_variables
from leverbook.planning.layouts import Layout, chunk_layers
from leverbook.planning.search import layout_of
from support import ROOT
from support.plans import job_of, search_of


@pytest.mark.parametrize(
    "layout",
    [
        Layout(tp=2, sp=True, cp=2, zero=3, recompute="full", fused_loss=True, mbs=2),
        Layout(ep=16, zero=3, recompute="selective"),
        Layout(pp=4, vpp=2, schedule="interleaved", ep=4, recompute="full:3", zero=0),
        Layout(pp=4, first_layers=7, last_layers=5),
        Layout(pp=2, vpp=2, schedule="v-half"),
        Layout(pp=2, vpp=2, schedule="v-half", first_layers=9, last_layers=5),
    ],
)
def test_exports_read_back_as_the_same_layout(tmp_path, layout):
    job = job_of("mixtral-8x7b", gpus=16, global_batch=64, precision="fp8")
    row = search_of(tmp_path, job).simulate([layout]).iloc[0]
    assert layout_of(row) == layout
    words = megatron_flags(job, row)
    assert (words is None) == (layout.schedule == "v-half")
    for values in filter(None, [primus_overrides(job, row), megatron.flag_values(words or [])]):
        arguments = megatron.Arguments(values, "exported")
        assert megatron.read_layout(arguments) == layout
        assert megatron.read_precision(arguments) == "fp8"


def test_exports_meet_what_megatron_and_primus_assert(tmp_path):
    search = search_of(tmp_path, job_of("qwen3-30b-a3b", gpus=16))

    def exported(layout):
        ranked = search.simulate([layout])
        texts = write_exports(search.job, ranked, tmp_path)
        (lever,) = read_catalog(tmp_path / "levers.yaml")
        return primus_overrides(search.job, ranked.iloc[0]), lever.env, texts["megatron.txt"]

    settings, env, flags = exported(Layout(ep=16, zero=3))
    assert (settings["moe_router_dtype"], settings["moe_shared_expert_overlap"]) == ("fp32", False)
    assert env["CUDA_DEVICE_MAX_CONNECTIONS"] != "1"
    assert "CUDA_DEVICE_MAX_CONNECTIONS" in flags
    settings, env, _ = exported(Layout(cp=2, pp=2, vpp=2, schedule="zbv", last_layers=9))
    assert env["CUDA_DEVICE_MAX_CONNECTIONS"] == "1"
    assert settings["num_layers_per_virtual_pipeline_stage"] is None
    # The V ends on the first stage, which takes the first and the third entry.
    chunks = settings["pipeline_model_parallel_layout"].split("|")
    assert [chunk.count("t") for chunk in chunks] == [13, 13, 9, 13]


def test_the_optimizer_reads_the_catalog_and_each_layout_replaces_the_last(tmp_path):
    search = search_of(tmp_path)
    unrunnable = Layout(pp=2, schedule="zb2p")
    ranked = search.simulate([Layout(tp=2), Layout(pp=4, last_layers=5), unrunnable])
    write_exports(search.job, ranked, tmp_path)
    levers = read_catalog(tmp_path / "levers.yaml")
    assert len(levers) == 2
    assert levers[0].replaces(levers[1])
    ends = "--decoder-first-pipeline-num-layers 9 --decoder-last-pipeline-num-layers 5"
    assert any(ends in lever.env["MEGATRON_FLAGS"] for lever in levers)


def test_exports_survive_the_parsers_of_megatron_and_primus(tmp_path, monkeypatch):
    search = search_of(tmp_path, job_of("qwen3-30b-a3b", gpus=32))
    layout = Layout(pp=2, vpp=2, schedule="interleaved", ep=16, last_layers=9, fused_loss=True)
    write_exports(search.job, search.simulate([layout]), tmp_path)
    (lever,) = read_catalog(tmp_path / "levers.yaml")
    assert "--cross-entropy-fusion-impl native" in lever.env["MEGATRON_FLAGS"]
    # Primus' launcher joins its arguments and evaluates them.
    script = 'set -- $PRIMUS_OVERRIDES; CMD="echo $*"; eval "$CMD"'
    done = subprocess.run(["/bin/sh", "-c", script], env=lever.env, capture_output=True, text=True)
    values = megatron.flag_values(done.stdout.split())
    assert values["pipeline_model_parallel_layout"].count("|") == 3
    assert "\\" not in done.stdout and "None" not in values.values()
    assert int(values["turbo_deepep_num_cu"]) <= 32
    # Only a file can turn off what the user's experiment turns on.
    theirs = "{fp8: hybrid, recompute_granularity: full, decoder_last_pipeline_num_layers: 4}"
    (tmp_path / "mine.yaml").write_text(f"modules: {{pre_trainer: {{overrides: {theirs}}}}}")
    monkeypatch.setenv("PRIMUS_EXPERIMENT", str(tmp_path / "mine.yaml"))
    merged = megatron.read_yaml_arguments(Path(lever.env["PRIMUS_CONFIG"]))
    assert megatron.read_precision(merged) == "bf16"
    assert megatron.read_layout(merged) == replace(layout, first_layers=13)


def model_flags(shape):
    """What the user's own command has beside the layout."""
    flags = f"""--num-layers {shape.layers} --hidden-size {shape.hidden} --swiglu --bf16
        --ffn-hidden-size {shape.ffn} --num-attention-heads {shape.heads} --group-query-attention
        --num-query-groups {shape.kv_heads} --kv-channels {shape.head_dim} --disable-bias-linear
        --vocab-size {shape.vocab} --max-position-embeddings 8192 --position-embedding-type rope
        --tokenizer-type NullTokenizer --mock-data --train-iters 10 --lr 1e-4 --no-rope-fusion"""
    if not shape.tied:
        flags += " --untie-embeddings-and-output-weights"
    if shape.experts:
        flags += f""" --num-experts {shape.experts} --moe-router-topk {shape.topk}
            --moe-ffn-hidden-size {shape.moe_ffn}"""
    return flags.split()


def varied_commands(folder, job):
    """Yield the fastest layouts, and one for each mix of the choices that change the flags."""
    search = search_of(folder, job, pins=["schedule=1f1b,interleaved", "mbs=1"])
    legal = search.first_pass()
    mixed = legal.sample(frac=1, random_state=0).assign(
        kind=legal.recompute.str[:5], uneven=legal.last_layers > 0, wide=legal.ep > 8
    )
    kinds = (["schedule", "zero", "uneven", "wide"], ["schedule", "zero", "kind"])
    chosen = pd.concat([legal.head(5), *map(mixed.drop_duplicates, kinds)])
    for _, row in search.simulate(layout_of(row) for _, row in chosen.iterrows()).iterrows():
        words = model_flags(job.model.shape) + megatron_flags(job, row)
        env = required_variables(row) | {"WORLD_SIZE": str(job.gpus)}
        yield job, row, {"words": words, "env": env}


@pytest.mark.long
def test_megatron_itself_accepts_the_flags_and_prints_the_same_model_and_layout(tmp_path):
    if not (python := os.environ.get("LEVERBOOK_TEST_MEGATRON_PYTHON")):
        pytest.skip("set LEVERBOOK_TEST_MEGATRON_PYTHON to a Python with megatron-core and triton")
    tied = "layers: 14\nhidden: 1024\nffn: 4096\nheads: 8\nvocab: 32000\ntied: true"
    (tmp_path / "tied.yaml").write_text(tied)
    jobs = [
        job_of("llama3-8b", "H100", 16, global_batch=32),
        job_of("qwen3-30b-a3b", "H100", 32, global_batch=32, precision="fp8"),
        job_of(tmp_path / "tied.yaml", "H100", 8, global_batch=16),
    ]
    cases = [case for job in jobs for case in varied_commands(tmp_path, job)]
    commands = [command for *_, command in cases]
    refused = ["--cross-entropy-loss-fusion", "--cross-entropy-fusion-impl", "te"]
    commands.append(commands[0] | {"words": commands[0]["words"] + refused})
    given, out = tmp_path / "given.json", tmp_path / "out.json"
    given.write_text(json.dumps(commands))
    subprocess.run([python, "-P", ROOT / "tests/support/megatron_check.py", given, out], check=True)
    *answers, control = json.loads(out.read_text())
    assert "fusion is disabled" in control["error"]
    assert {said["error"] for said in answers} == {None}
    for (job, row, _), said in zip(cases, answers, strict=True):
        ends = row.first_layers, row.last_layers
        assert said["layers"] == list(chunk_layers(row.layers, row.pp * row.vpp, *ends))
        # A run folder is read as an anchor from this table in its log.
        printed = megatron.Arguments(megatron.printed_values(said["printed"].splitlines()), "log")
        read = megatron.read_layout(printed)
        ends = read.first_layers, read.last_layers
        assert said["layers"] == list(chunk_layers(row.layers, read.pp * read.vpp, *ends))
        unsplit = {"first_layers": 0, "last_layers": 0}
        assert replace(read, **unsplit) == replace(layout_of(row), **unsplit)
        assert megatron.read_precision(printed) == job.precision
        assert megatron_shape.read_shape(printed, []).parameters == job.model.shape.parameters
