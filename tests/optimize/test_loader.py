"""The loader's own counts, from runs of ten steps on two ranks. The last five are timed."""

from types import SimpleNamespace

import pandas as pd
import pytest

from leverbook.loop.loader import batch_fill, prefetched_share


def run_of(batch, per_step=None, epoch_ends=(), **loader):
    return SimpleNamespace(
        observed={f"loader_{key}": n for key, n in {"batch_size": batch, **loader}.items()},
        world_size=2,
        samples_per_step=2 * (per_step or batch),
        window=(0, 1),
        timed_steps=5,
        steps=pd.DataFrame({"step": range(1, 11), "phase": ["warm-up"] * 5 + ["timed"] * 5}),
        journals=[SimpleNamespace(epoch_ends=epoch_ends)],
        manifest={"workload": {"warmup_steps": 5}},
    )


@pytest.mark.parametrize(
    ("run", "fill"),
    [
        pytest.param(run_of(48, samples=480), 1, id="even"),
        pytest.param(run_of(64, samples=480, epoch_ends=[8]), 0.9, id="a half batch"),
        pytest.param(run_of(960, samples=480, epoch_ends=range(1, 10)), 0.5, id="too large"),
        pytest.param(run_of(16, 64, samples=480, first_batches=4), 0.9, id="accumulated"),
        pytest.param(run_of(64, samples=480, first_batches=2), 0.9, id="fetching ahead"),
        pytest.param(run_of(100, samples=450, epoch_ends=[3, 6]), 1, id="epochs left early"),
        pytest.param(run_of(64, samples=4800), 1, id="a long epoch"),
        pytest.param(run_of(64, 64 * 512, samples=480), 1, id="tokens"),
        pytest.param(run_of(64), 1, id="a stream"),
    ],
)
def test_an_epochs_short_last_batch_counts_for_what_it_holds(run, fill):
    assert batch_fill(run) == pytest.approx(fill)


@pytest.mark.parametrize(("workers", "share"), [(0, 0), (2, 0), (4, 0.6), (16, 1)])
def test_batches_fetched_in_the_warm_up_can_feed_timed_steps(workers, share):
    assert prefetched_share(run_of(16, workers=workers, prefetch_factor=2)) == share
