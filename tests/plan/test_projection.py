from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from leverbook import InputError, project
from leverbook.planning.collectives import all_gather, all_to_all, send
from leverbook.planning.constants import Constants
from leverbook.planning.memory import GIB, layer_activations, stage_memory
from leverbook.planning.run_arrays import Runs
from leverbook.planning.step_time import step_parts
from leverbook.planning.tables import complete
from support.plans import MIXTRAL, runs

pytestmark = pytest.mark.slow

TEXTBOOK = replace(
    Constants(),
    **dict.fromkeys(["activation_scale", "residual_scale", "link_efficiency", "nic_efficiency"], 1),
    **dict.fromkeys(["gathered_input_size", "latency_scale", "congestion"], 0),
    gradient_size=4,
    optimizer_size=12,
)


def arrays(*changes):
    table = complete(runs(*changes))
    assert not table.problem.any()
    return Runs(table)


def test_the_index_is_kept_and_other_columns_are_ignored():
    given = runs({}, {"tp": 2}, {"mbs": 8}).set_axis(["b", "a", "b"])
    before = given.copy()
    result = project(given)
    assert list(result.index) == ["b", "a", "b"]
    assert list(result.fits)[1:] == [True, False]
    assert (result.step_time_low_s < result.step_time_s).all()
    assert (result.memory_gb < result.memory_high_gb).all()
    assert not result.anchored.any()
    pd.testing.assert_frame_equal(given, before)
    pd.testing.assert_frame_equal(project(given.assign(step_time_s=1, model="x")), result)
    pd.testing.assert_frame_equal(project(given.astype(str)), result)
    pd.testing.assert_frame_equal(project(given.convert_dtypes()), result)
    assert list(project(given[:0]).columns) == list(result.columns)


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"tp": 3}, "must divide the GPUs"),
        ({"tp": 3, "gpus": 24}, "tp must divide the heads"),
        ({"dp": 4}, "dp must be"),
        ({"ep": 2}, "1 for a dense model"),
        (MIXTRAL | {"ep": 16}, "ep must divide the experts"),
        (MIXTRAL | {"tp": 2, "sp": 0}, "need sp"),
        ({"mbs": 3}, "global batch"),
        ({"cp": 2, "seq_len": 4098}, "sequence length"),
        ({"pp": 16, "vpp": 4}, "cannot exceed the layers"),
        ({"pp": 2, "vpp": 3, "schedule": "zbv"}, "2 for the V schedules"),
        ({"pp": 4, "vpp": 2, "gbs": 24}, "multiple of pp"),
        ({"pp": 2, "schedule": "zb1p", "recompute": "full"}, "cannot recompute"),
        ({"pp": 2, "first_layers": 9, "last_layers": 9}, "none over"),
        ({"gpu": "A100", "precision": "fp8"}, "fp8 needs"),
        ({"gpu": "TPU"}, "known peak figures"),
        ({"recompute": "some"}, "recompute must be one of none, selective"),
        ({"mbs": 0}, "mbs must be a whole number"),
        ({"hidden": None}, "hidden is empty"),
    ],
)
def test_an_illegal_row_is_null_with_its_rule_and_spares_the_others(change, rule):
    result = project(runs(change, {}))
    assert rule in result.note[0]
    assert list(result.step_time_s.isna()) == [True, False]
    assert not result.fits[0]


def test_a_table_with_nothing_to_project_is_refused():
    with pytest.raises(InputError, match="row 0: tp × pp × cp must divide"):
        project(runs({"tp": 3}))
    with pytest.raises(InputError, match="no column layers"):
        project(runs().drop(columns="layers"))


def test_what_is_assumed_is_said():
    assert project(runs({"vocab": None, "zero": None})).note[0] == "assumed vocab 51200, zero 1"


@pytest.mark.parametrize(
    ("change", "bytes_per_parameter"),
    [
        ({"zero": 0}, 18),
        ({"zero": 0, "tp": 4}, 18 / 4),
        ({"zero": 1}, 6 + 12 / 16),
        ({"zero": 1, "tp": 2, "cp": 2}, (6 + 12 / 8) / 2),
        ({"zero": 3}, 18 / 16),
        ({"zero": 3, "tp": 2}, 18 / 16),
    ],
)
def test_static_memory_follows_megatrons_table(change, bytes_per_parameter):
    parts = stage_memory(arrays(change), TEXTBOOK)
    static = (parts["weights"] + parts["gradients"] + parts["optimizer"])[0] * GIB
    assert static == pytest.approx(8.03e9 * bytes_per_parameter, rel=1e-3)


def test_experts_are_divided_by_ep_and_their_optimizer_by_their_own_replicas():
    parts = stage_memory(arrays(MIXTRAL | {"ep": 8}), TEXTBOOK)
    experts = 32 * 8 * 3 * 4096 * 14336
    assert parts["weights"][0] * GIB == pytest.approx(2 * (46.70e9 - experts * 7 / 8), rel=1e-3)
    assert parts["optimizer"][0] * GIB == pytest.approx(12 * 46.70e9 / 16, rel=1e-3)


@pytest.mark.parametrize("sp", [0, 1])
def test_activations_follow_korthikanti_without_the_dropout_masks(sp):
    gpt = {"mlp": "plain", "ffn": 4 * 4096, "kv_heads": 32, "kernel": "fused_softmax+rms"}
    nbytes = layer_activations(arrays(gpt | {"tp": 8, "sp": sp}), TEXTBOOK, routed=False)
    assert nbytes[0] == 4096 * 4096 * (8 / (8 if sp else 1) + 24 / 8 + 5 * 32 / 8)


def test_memory_follows_the_schedule_and_uneven_stages():
    parts = stage_memory(arrays({"pp": 4}), TEXTBOOK)
    assert parts["activations"] / parts["activations"][3] == pytest.approx([4, 3, 2, 1])
    assert list(parts["logits"] > 0) == [False, False, False, True]
    uneven = arrays({"pp": 4, "layers": 30}, {"pp": 4, "first_layers": 5, "last_layers": 2})
    assert list(uneven.stages.dense) == [7, 8, 8, 7, 5, 12, 13, 2]
    v_shaped = stage_memory(arrays({"pp": 4, "schedule": "zbv"}), TEXTBOOK)
    assert list(v_shaped["logits"] > 0) == [True, False, False, False]


def test_each_saving_of_memory_has_its_price():
    plain, some, full, fp8, fused = (
        row
        for _, row in project(
            runs(
                {},
                {"recompute": "full:8"},
                {"recompute": "full"},
                {"precision": "fp8"},
                {"fused_loss": 1},
            )
        ).iterrows()
    )
    assert plain.memory_gb > some.memory_gb > full.memory_gb
    assert plain.step_time_s < some.step_time_s < full.step_time_s < 4 / 3 * plain.step_time_s
    assert plain.step_time_s / 2 < fp8.step_time_s < plain.step_time_s
    # Megatron's own fused loss still keeps 6 bytes of a logit's 12.
    assert plain.memory_gb - fused.memory_gb == pytest.approx(6 * 4096 * 128256 / 2**30, rel=0.05)


def test_a_pair_on_a_mesh_gets_one_link_and_a_pair_on_a_switch_gets_all():
    r = arrays({"gpu": "MI300X"}, {"gpu": "H100"})
    assert all_gather(r, TEXTBOOK, 1e9, 2) == pytest.approx([0.5 / 64, 0.5 / 450])
    assert all_gather(r, TEXTBOOK, 1e9, 8) == pytest.approx([7 / 8 / 448, 7 / 8 / 450])


def test_each_gpu_has_one_nic_not_all_of_its_nodes():
    r = arrays({})
    assert all_gather(r, TEXTBOOK, 1e9, 2, stride=8) == pytest.approx(0.5 / 50)
    assert all_gather(r, TEXTBOOK, 1e9, 16) == pytest.approx(7 / 8 / 450 + 0.1 / 8 / 2 / 50)
    assert all_to_all(r, TEXTBOOK, 1e9, 16) == pytest.approx(0.5 / 50)
    assert send(r, TEXTBOOK, 1e9, 2, 8) == pytest.approx(1 / 50)
    assert send(r, TEXTBOOK, 1e9, 2, 4) == pytest.approx(1 / 450)


def test_each_kind_of_parallelism_pays_for_its_own_traffic():
    r = arrays({"tp": 2}, {"cp": 2}, MIXTRAL | {"ep": 8}, {"pp": 2})
    parts = step_parts(r, Constants())
    paid = [parts[f"{kind} traffic"] > 0 for kind in ("tensor", "context", "expert", "pipeline")]
    assert (np.array(paid) == np.eye(4)).all()


def test_anchors_move_the_projection_and_narrow_its_interval():
    known, unseen = runs({}, {"tp": 2}, {"pp": 2}), runs({"tp": 2, "pp": 2, "gpus": 32})
    before, base = project(unseen).iloc[0], project(known)
    anchors = known.assign(step_time_s=1.5 * base.step_time_s, peak_mem_gb=0.8 * base.memory_gb)
    after = project(unseen, anchors).iloc[0]
    assert after.anchored and after.memory_anchored
    assert after.step_time_s / before.step_time_s == pytest.approx(1.5, rel=0.1)
    assert after.memory_gb / before.memory_gb == pytest.approx(0.8, rel=0.1)
    assert after.step_time_high_s / after.step_time_s < before.step_time_high_s / before.step_time_s
    assert not project(unseen.assign(gpu="MI300X"), anchors).anchored[0]


def test_a_lone_slow_anchor_slows_other_layouts_alike():
    known, unseen = runs({"tp": 8}), runs({"mbs": 2, "recompute": "full"})
    anchors = known.assign(step_time_s=2 * project(known).step_time_s)
    ratio = project(unseen, anchors).step_time_s[0] / project(unseen).step_time_s[0]
    assert ratio == pytest.approx(2, rel=0.05)


def test_one_odd_anchor_and_crashes_do_not_drag_the_rest():
    known = runs(*({"tp": tp, "mbs": mbs} for tp in (2, 4, 8) for mbs in (1, 2)))
    seconds = project(known).step_time_s
    anchors = known.assign(status=["ok"] * 5 + ["failed"], step_time_s=seconds * [5, 1, 1, 1, 1, 9])
    assert list(project(known, anchors).step_time_s) == pytest.approx(list(seconds), rel=0.03)


def test_erratic_pipelines_do_not_spoil_runs_without_one():
    sizes = [{"mbs": mbs, "seq_len": 512 * n} for mbs in (1, 2) for n in range(3, 8)]
    steady = runs(*sizes)
    erratic = runs(*({"pp": pp, "tp": tp} | s for pp in (2, 4) for tp in (1, 2) for s in sizes))
    anchors = pd.concat([steady, erratic], ignore_index=True)
    slowdown = [*[1.2] * len(steady), *np.resize([2, 9, 4, 20, 6, 3, 12], len(erratic))]
    anchors["step_time_s"] = project(anchors).step_time_s * slowdown
    unseen = runs({"mbs": 4}, {"pp": 2})
    projected = project(unseen, anchors)
    assert projected.step_time_s[0] / project(unseen).step_time_s[0] == pytest.approx(1.2, rel=0.05)
    widths = projected.step_time_high_s / projected.step_time_low_s
    assert widths[0] < 1.5 < widths[1]


def test_a_run_that_ran_out_of_memory_is_no_longer_called_safe():
    run = runs({"tp": 2, "mbs": 2})
    assert project(run).fits[0]
    assert not project(run, run.assign(status="oom")).fits[0]
