"""Hypothesis strategies that damage a sample, for the tests of every reader."""

import copy

from hypothesis import strategies as st

_MARKS = [b"", b"\0", b"\n", b"\t", b" ", b",", b":", b'"', b"'", b"-", b"[", b"]", b"{", b"}"]
_WORDS = [b"null", b"nan", b"-1", b"0", b"1e999", b"9" * 30, b"\xff\xfe", "é²".encode()]
_VALUES = [None, True, 0, -1, 0.5, 10**30, 1e300, "", "text", [], {}, [None], [[]], {"a": None}]


@st.composite
def mutated_bytes(draw, sample):
    """`sample` with up to three stretches replaced, repeated or cut off."""
    data = sample.encode() if isinstance(sample, str) else sample
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        end = start + draw(st.sampled_from([0, 1, 1, 2, 5, 40, len(data)]))
        repeated = st.just(data[start:end] * 2)
        put = draw(st.sampled_from(_MARKS + _WORDS) | st.binary(max_size=4) | repeated)
        data = data[:start] + put + data[end:]
    return data


@st.composite
def mutated_json(draw, sample):
    """`sample`, still valid JSON, with one field removed or given a value of another kind."""
    root = copy.deepcopy(sample)
    holder, key = draw(st.sampled_from(list(_fields(root))))
    if draw(st.integers(0, 3)):
        holder[key] = draw(st.sampled_from(_VALUES))
    else:
        del holder[key]
    return root


def _fields(value):
    keys = value if isinstance(value, dict) else range(len(value[:3]))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _fields(value[key])
