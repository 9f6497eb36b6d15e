import math
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from leverbook import InputError, decide
from leverbook.loop.decision import confirm, pairs_to_confirm
from support.simulated import campaign_rates, rule_rates

TRIALS = 4000
throughputs = st.floats(1e-9, 1e12)


@pytest.mark.parametrize("spread", [0.01, 0.03, 0.10])
def test_a_placebo_is_rarely_accepted(spread):
    accepted, _ = rule_rates(0, spread, TRIALS, seed=1)
    assert accepted <= 0.035


def test_a_large_gain_is_accepted_early():
    accepted, pairs = rule_rates(0.10, 0.03, TRIALS, seed=1)
    assert accepted >= 0.95
    assert pairs <= 5.5


def test_a_small_gain_is_found_on_a_quiet_machine():
    accepted, _ = rule_rates(0.03, 0.01, TRIALS, seed=1)
    assert accepted >= 0.90


def test_a_regression_is_settled_early():
    accepted, pairs = rule_rates(-0.10, 0.03, TRIALS, seed=1)
    assert accepted == 0
    assert pairs <= 4


@pytest.mark.slow
def test_campaigns_of_useless_levers_claim_no_gain():
    assert campaign_rates(None, 0.10, 300, seed=1).kept_useless <= 0.02


@pytest.mark.long
def test_a_placebo_does_not_ride_along_with_a_real_gain():
    rates = campaign_rates(2, 0.10, 300, seed=1)
    assert rates.kept_useless <= 0.05
    assert rates.found >= 0.95
    assert rates.covered >= 0.90


def test_a_longer_budget_does_not_buy_more_false_gains():
    noise = np.random.default_rng(2).lognormal(0, 0.2, (1500, 2, 20)).tolist()
    lucky = [
        any(decide(a[:n], b[:n], max_pairs=20).low > 1 for n in range(3, 21)) for a, b in noise
    ]
    assert 0.01 <= np.mean(lucky) <= 0.035


@given(st.lists(st.tuples(throughputs, throughputs), max_size=12))
def test_it_decides_between_the_third_pair_and_the_last(pairs):
    decision = decide([a for a, _ in pairs], [b for _, b in pairs])
    if len(pairs) < 3:
        assert decision.verdict == "continue"
        assert decision.low is None
    else:
        assert decision.low <= decision.estimate <= decision.high
        assert decision.verdict != "continue" or len(pairs) < 8


def test_a_real_gain_that_is_not_worth_having_is_rejected():
    assert decide([75.0] * 3, [76.0] * 3).verdict == "reject"
    assert decide([75.0] * 3, [76.0] * 3, min_gain=0.01).verdict == "accept"


def test_an_inconclusive_result_says_what_could_have_been_seen():
    decision = decide([100] * 8, [90, 111] * 4)
    assert decision.verdict == "inconclusive"
    accepted, _ = rule_rates(decision.detectable - 1, decision.spread, 1000, seed=1)
    assert 0.75 <= accepted <= 0.92


def test_arrays_and_series_are_taken():
    assert decide(np.array([1, 1, 1]), pd.Series([3, 3.1, 2.9], [7, 8, 9])).verdict == "accept"


@pytest.mark.parametrize("bad", [[1], [1, 0], [1, -2], [1, math.nan], [1, None], [1, "2"], 3])
def test_what_is_no_throughput_is_refused(bad):
    with pytest.raises(InputError, match="candidate"):
        decide([1, 1], bad)


def test_the_confirmation_is_a_plain_paired_t_interval():
    before, after = [10, 11, 9.5, 10.2], [12, 12.5, 12.2, 11.9]
    expected = stats.ttest_rel(np.log(after), np.log(before)).confidence_interval(0.95)
    decision = confirm(before, after, 4, 4)
    assert (decision.low, decision.high) == pytest.approx(np.exp(expected))
    assert confirm(before, after, 5, 8).verdict == "continue"


def test_a_confirmation_spoilt_by_an_outlier_gets_one_more_look():
    after = [2.0, 2.1, 0.9, 1.9, 2.0, 2.2, 2.1, 2.0]
    verdicts = [confirm([1] * pairs, after[:pairs], 4, 8).verdict for pairs in range(4, 9)]
    assert verdicts == ["continue"] * 4 + ["accept"]


def test_a_weaker_gain_gets_more_pairs_to_confirm_it():
    assert [pairs_to_confirm(gain, 0.03, 8) for gain in (2, 1.1, 1.01)] == [4, 6, 8]


def test_importing_it_leaves_the_heavy_libraries_alone():
    code = (
        "import sys; from leverbook import decide;"
        "assert not {'pandas', 'altair', 'papermill', 'scipy.stats'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
