"""The loader's own counts, from runs of ten steps on two ranks. The last five are timed."""

from types import SimpleNamespace

import pandas as pd
import pytest

from leverbook.loop.loader import batch_fill, epoch_samples, prefetched_share


def run_of(batch, epoch_ends=(), was_stopped=False, **loader):
    return SimpleNamespace(
        observed={f"loader_{key}": n for key, n in {"batch_size": batch, **loader}.items()},
        world_size=2,
        samples_per_step=2 * batch,
        was_stopped=was_stopped,
        steps_done=10,
        window=(0, 1),
        timed_steps=5,
        steps=pd.DataFrame({"step": range(1, 11), "phase": ["warm-up"] * 5 + ["timed"] * 5}),
        journals=[SimpleNamespace(epoch_ends=epoch_ends)],
        manifest={"workload": {"warmup_steps": 5}},
    )


@pytest.mark.parametrize(
    ("run", "fill"),
    [
        pytest.param(run_of(48), 1, id="even"),
        pytest.param(run_of(50), 0.92, id="one epoch"),
        pytest.param(run_of(64, [8]), 0.9, id="a half batch"),
        pytest.param(run_of(960, range(1, 10)), 0.5, id="larger than the data"),
        pytest.param(run_of(64, [7]), 1, id="the remainder dropped"),
        pytest.param(run_of(96), 1, id="a set number of steps"),
        pytest.param(run_of(50, was_stopped=True), 1, id="stopped in its first epoch"),
    ],
)
def test_an_epochs_short_last_batch_counts_for_what_it_holds(run, fill):
    assert batch_fill(run, epoch_samples(run_of(48))) == pytest.approx(fill)


@pytest.mark.parametrize(("workers", "share"), [(0, 0), (2, 0), (4, 0.6), (16, 1)])
def test_batches_fetched_in_the_warm_up_can_feed_timed_steps(workers, share):
    assert prefetched_share(run_of(16, workers=workers)) == share
