import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leverbook.planning.constants import Constants
from leverbook.planning.layouts import SCHEDULES, SPLIT_SCHEDULES, V_SCHEDULES
from leverbook.planning.memory import in_flight
from leverbook.planning.pipelines import simulated_parts
from leverbook.planning.run_arrays import Runs
from leverbook.planning.simulation import most_held, simulate_pipeline
from leverbook.planning.step_time import step_time
from leverbook.planning.tables import complete
from support.plans import runs

pytestmark = pytest.mark.slow


def usual_vpp(schedule):
    return 2 if schedule in ("interleaved", *V_SCHEDULES) else 1


def even(schedule, pp, microbatches, times=(1, 1, 1), send=0, vpp=None):
    vpp = vpp or usual_vpp(schedule)
    passes = np.tile(np.array(times) / vpp, (pp * vpp, 1))
    return simulate_pipeline(schedule, pp, microbatches, passes, send)


@pytest.mark.parametrize(("p", "m"), [(4, 16), (8, 24)])
def test_bubbles_match_the_closed_forms(p, m):
    def idle(schedule, **options):
        return even(schedule, p, m, **options).seconds - 3 * m

    assert idle("1f1b") == pytest.approx(3 * (p - 1))
    assert idle("interleaved", vpp=4) == pytest.approx(3 * (p - 1) / 4)
    assert idle("zb1p") == pytest.approx(p - 1)
    assert idle("zbv") / (idle("zbv") + 3 * m) == pytest.approx((p - 1) / (6 * m + p - 1))
    # These two are limits for deep pipelines, which shallow ones beat.
    assert 0.25 < idle("v-half") / idle("1f1b") <= 1 / 2
    assert 0.55 < idle("v-min") / idle("1f1b") <= 2 / 3
    # Each stage is busy from its first pass to its last; only the wait for that pass remains.
    spans = [events[-1][2] - events[0][1] for events in even("zb2p", p, m).stages]
    assert spans == pytest.approx([3 * m] * p)


def test_bubbles_match_those_that_qi_et_al_work_out_from_profiled_times(data):
    table = pd.read_csv(data / "training-runs" / "zero_bubble_profiled_times.csv")
    # With the embedding and the head as a layer each, a chunk is one layer.
    chunks = dict(zip(table.model.unique(), [3, 4, 3, 2], strict=True))
    for row in table[table.microbatches < 100].itertuples():
        times = (row.t_f_ms, row.t_b_ms, row.t_w_ms)
        bubbles = {}
        for name, vpp in {
            "1f1b": 1,
            "interleaved": chunks[row.model],
            "zb1p": 1,
            "zb2p": 1,
        }.items():
            stages = even(name, row.pp, row.microbatches, times, row.t_comm_ms, vpp).stages
            longest = max(events[-1][2] - events[0][1] for events in stages)
            bubbles[name] = 1 - row.microbatches * sum(times) / longest
        assert bubbles["1f1b"] == pytest.approx(row.bubble_1f1b, abs=1e-4)
        assert bubbles["zb1p"] == pytest.approx(row.bubble_zb1p, abs=1e-4)
        assert bubbles["interleaved"] == pytest.approx(row.bubble_interleaved, abs=4e-3)
        assert row.bubble_zb2p <= bubbles["zb2p"] <= row.bubble_zbh2 + 1e-4


@settings(max_examples=35)
@given(st.sampled_from(SCHEDULES), st.integers(2, 6), st.integers(1, 9), st.integers(0, 99))
def test_every_pass_runs_once_after_its_input_and_within_the_planned_memory(schedule, pp, m, seed):
    vpp, m = usual_vpp(schedule), m * pp if schedule == "interleaved" else m
    passes = np.random.default_rng(seed).uniform(0.1, 2, (pp * vpp, 3))
    timeline = simulate_pipeline(schedule, pp, m, passes, 0.05)
    table = timeline.table()
    assert len(table) == pp * vpp * m * (3 if schedule in SPLIT_SCHEDULES else 2)
    assert not table.duplicated(["pass", "chunk", "microbatch"]).any()
    assert (table.start_s >= table.groupby("stage").end_s.shift(fill_value=0)).all()
    start, end = (
        table.pivot(index="microbatch", columns=["pass", "chunk"], values=name)
        for name in ("start_s", "end_s")
    )
    chunks = range(pp * vpp)
    path = [*(("forward", n) for n in chunks), *(("backward", n) for n in reversed(chunks))]
    assert (start[path[1:]].to_numpy() >= end[path[:-1]].to_numpy()).all()
    run = runs({"schedule": schedule, "pp": pp, "gpus": pp, "gbs": m})
    held = [most_held([event[0] for event in events]) / vpp for events in timeline.stages]
    assert (held <= in_flight(Runs(complete(run)))).all()


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_closed_form_is_near_the_simulation(schedule):
    for change in [{"pp": 4, "gbs": 64}, {"pp": 8, "gbs": 1024, "layers": 30}]:
        row = complete(runs(change | {"schedule": schedule}))
        simulated = sum(simulated_parts(row, Constants()).values())
        tolerance = 0.2 if schedule == "v-min" else 0.06
        assert step_time(Runs(row), Constants())[0] == pytest.approx(simulated, rel=tolerance)
