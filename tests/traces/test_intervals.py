import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from leverbook.recheck.sweep import Sweep
from leverbook.traces.intervals import Intervals, innermost, uncovered_starts

SPANS = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 15)), max_size=20).map(
    lambda pairs: sorted(
        ((start, start + length) for start, length in pairs), key=lambda s: (s[0], -s[1])
    )
)


def columns(spans):
    return tuple(np.array(spans, np.int64).reshape(-1, 2).T)


def points(start, end):
    return [point for low, high in zip(start, end, strict=True) for point in range(low, high)]


@given(SPANS, SPANS)
def test_arithmetic_agrees_with_sets_of_points(first, second):
    a, b = (Intervals.covering(*columns(spans)) for spans in (first, second))
    x, y = (set(points(*columns(spans))) for spans in (first, second))
    for intervals, expected in ((a, x), (a | b, x | y), (a & b, x & y), (a - b, x - y)):
        assert points(intervals.start, intervals.end) == sorted(expected)
        assert intervals.total == len(expected)
    assert a.within(*columns(second)).tolist() == [len(x & set(range(*span))) for span in second]


@given(SPANS)
def test_first_claims_tile_the_union(spans):
    start, end = columns(spans)
    assert points(uncovered_starts(start, end), end) == sorted(set(points(start, end)))


@given(SPANS, SPANS)
def test_innermost_is_the_last_that_holds_the_query(spans, queries):
    expected = [
        max((i for i, (start, end) in enumerate(spans) if start <= low and high <= end), default=-1)
        for low, high in queries
    ]
    assert innermost(*columns(spans), *columns(queries)).tolist() == expected


@given(SPANS, SPANS, SPANS)
def test_sweep_gives_each_point_to_its_first_layer(window, first, second):
    layers = {"window": columns(window), "a": columns(first), "b": columns(second)}
    whole, a, b = (set(points(*spans)) for spans in layers.values())
    sweep = Sweep(layers)
    found = {
        name: points(*sweep.spans(s)) for name, s in sweep.first_fit(["a", "b"], "window").items()
    }
    assert found == {
        "a": sorted(whole & a),
        "b": sorted(whole & b - a),
        "rest": sorted(whole - a - b),
    }
