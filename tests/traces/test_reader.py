import gzip
import json
import zlib
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leverbook import InputError, gpu_timeline, read_trace, summarize
from leverbook.traces.raw import NO_TIME, Scan, durations_to_ns, scan, source, to_ns
from support.mutations import mutated_bytes, mutated_json
from support.ops import MI300X, Recorder
from support.traces import launched, span, write

AWKWARD = st.lists(
    st.sampled_from([*'{}[],:"\\ \né', '}, {"ph": "X"', '"traceEvents": [']), max_size=6
).map("".join)
ARGS = st.dictionaries(
    st.sampled_from(["name", "id", "list"]),
    AWKWARD | st.lists(st.fixed_dictionaries({"name": AWKWARD}), max_size=3),
    max_size=2,
)
EVENTS = st.lists(
    st.fixed_dictionaries({"ph": st.just("X"), "name": AWKWARD, "args": ARGS}), max_size=12
)
LAYOUTS = st.sampled_from(
    [{}, {"indent": 2}, {"separators": (",", ":")}, {"indent": "\t", "sort_keys": True}]
)
PIECES = st.integers(1, 400)
DEVICES = [{"id": 0, "name": "A"}, {"id": 1, "name": "B"}]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("reader") / "trace.json"


def scanned(path, piece_bytes):
    reader = Scan(path, dict, piece_bytes)
    return [event for batch in reader for event in batch], reader


@given(
    EVENTS,
    LAYOUTS,
    PIECES,
    st.booleans(),
    st.sampled_from(["plain", "gzip", "utf-16", "bom"]),
    AWKWARD,
)
def test_any_layout_and_piece_size_gives_the_same_events(
    file, events, layout, piece_bytes, header_first, packing, note
):
    header = {"note": note, "nested": {"traceEvents": []}, "deviceProperties": DEVICES}
    trace = {**header, "traceEvents": events} if header_first else {"traceEvents": events, **header}
    text = json.dumps(trace, ensure_ascii=False, **layout)
    data = text.encode({"utf-16": "utf-16", "bom": "utf-8-sig"}.get(packing, "utf-8"))
    file.write_bytes(gzip.compress(data) if packing == "gzip" else data)
    found, reader = scanned(file, piece_bytes)
    assert found == events
    assert reader.header["deviceProperties"] == DEVICES
    assert not +reader.damage


@given(EVENTS, LAYOUTS, PIECES, st.floats(0, 1))
def test_a_cut_anywhere_keeps_exactly_the_whole_events(file, events, layout, piece_bytes, fraction):
    head, parts = '{"traceEvents": [', [json.dumps(event, **layout) for event in events]
    body = ", ".join(parts)
    cut = round(fraction * len(body))
    file.write_text(head + body[:cut])
    whole = sum(len(", ".join(parts[: i + 1])) <= cut for i in range(len(parts)))
    found, reader = scanned(file, piece_bytes)
    assert found == events[:whole]
    assert +reader.damage == {"truncated": 1}


DAMAGE = {
    "backslash": (b'"k"', rb'"C:\work\utils\x.py(1): f"', "escape"),
    "last backslash": (b'"k"', b'"C:\\"', "escape"),
    "control byte": (b'"k"', b'"a\x01\x00b"', "escape"),
    "quotes": (b'"k"', b'"f("a", "b": {1}, {2})\n(1)"', "escape"),
    "lone quote": (b'"k"', b'"it"s"', "escape"),
    "lone surrogate": (b'"k"', rb'"\ud800"', "escape"),
    "not utf-8": (b'"k"', b'"\xff(\xc3"', "encoding"),
    "quote in args": (b'"x"', b'"say "hi" there"', "escape"),
    "empty value": (b'"x"', b"", "no_value"),
    "inf": (b'"x"', b"inf", "not_a_number"),
    "nan": (b'"x"', b"-nan", "not_a_number"),
    "quote in a list": (b'"x"', b'["a"b", 1]', "args"),
    "spare comma": (b'"x"', b"1,", "comma"),
}


@pytest.mark.parametrize("fault", DAMAGE)
@given(st.sets(st.integers(0, 39), min_size=1, max_size=5), st.integers(20, 9000), LAYOUTS)
def test_damage_is_mended_wherever_it_sits(file, fault, places, piece_bytes, layout):
    old, new, kind = DAMAGE[fault]
    events = [span("kernel", "k", 10 * i + 5, 7, correlation=i + 1, note="x") for i in range(40)]
    parts = [json.dumps(event, **layout).encode() for event in events]
    parts = [part.replace(old, new) if i in places else part for i, part in enumerate(parts)]
    file.write_bytes(b'{"traceEvents": [%b\n], "host_name": "n1"}' % b",\n".join(parts))
    found, reader = scanned(file, piece_bytes)
    assert [(e["ts"], e["dur"], e["args"]["correlation"]) for e in found] == [
        (10 * i + 5, 7, i + 1) for i in range(40)
    ]
    assert +reader.damage == {kind: len(places)}
    assert reader.header["host_name"] == "n1"


@given(
    st.integers(20, 4000),
    st.sampled_from([b"\0" * 150, b"}]", b"oops\n", b'"', b"{{{", b"]", b"[[", b'"a": [']),
    st.integers(20, 9000),
)
def test_rubbish_costs_only_the_events_that_it_hits(file, at, rubbish, piece_bytes):
    events = [span("kernel", "k", 10 * i + 5, 7) for i in range(60)]
    text = json.dumps({"traceEvents": events}).encode()
    file.write_bytes(text[:at] + rubbish + text[at + len(rubbish) :])
    found, reader = scanned(file, piece_bytes)
    assert sum(event in found for event in events) >= 57
    assert not reader.damage["truncated"]


@given(
    st.lists(
        st.tuples(
            st.integers(0, 2 * 10**15),
            st.sampled_from(["", ".5", ".25", ".001", ".999", ".00049", "e0"]),
        ),
        max_size=8,
    )
)
def test_timestamps_are_exact(numbers):
    texts = [f"{whole}{fraction}" for whole, fraction in numbers]
    assert to_ns([t.encode() for t in texts]).tolist() == [round(Decimal(t) * 1000) for t in texts]


def test_timestamps_in_columns_are_exact():
    texts = [b"1712191898123456.789", b"1712191898123456.001"]
    assert to_ns(texts).tolist() == [1712191898123456789, 1712191898123456001]
    assert to_ns([b"1.5", b"125", b"2.5"]).tolist() == [1500, 125000, 2500]
    assert to_ns([b"125", b"1.5"]).tolist() == [125000, 1500]


def test_unusable_times_are_marked():
    assert to_ns([b"null", b'"12.5"', b"1e30", b"[]"]).tolist() == [
        NO_TIME,
        12500,
        NO_TIME,
        NO_TIME,
    ]
    assert durations_to_ns([None, 0.001, 1e300]).tolist() == [NO_TIME, 1, NO_TIME]
    assert durations_to_ns(["x", "2.5"]).tolist() == [NO_TIME, 2500]


KERNELS = [event for i in range(3000) for event in launched("k", 10 * i + 1, 10 * i + 5, 7, i + 1)]


@pytest.mark.parametrize("harm", ["cut", "corrupt"])
def test_damaged_gzip_keeps_what_came_before(tmp_path, harm):
    packer = zlib.compressobj(wbits=31)
    text = json.dumps({"traceEvents": KERNELS}).encode()
    packed = packer.compress(text[: len(text) // 2]) + packer.flush(zlib.Z_FULL_FLUSH)
    (tmp_path / "t.gz").write_bytes(packed + (b"\xff" * 64 if harm == "corrupt" else b""))
    trace = read_trace(tmp_path / "t.gz")
    assert 1490 < len(trace.gpu) < 1520
    assert "partial" in trace.warnings[0]


def test_gzip_members_are_joined(tmp_path):
    text = json.dumps({"traceEvents": KERNELS}).encode()
    (tmp_path / "t").write_bytes(gzip.compress(text[:999]) + gzip.compress(text[999:]) + b"\0" * 9)
    trace = read_trace(tmp_path / "t")
    assert (len(trace.gpu), trace.warnings) == (3000, [])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b" \n", "is empty"),
        (b"PK\x03\x04 rest", "zip archive"),
        (b"<html>", "not a PyTorch profiler trace"),
        (b'{"nodes": []}', "not a PyTorch profiler trace"),
        (b"[1, 2]", "not a PyTorch profiler trace"),
        (b'{"traceEvents": []}', "no timed events"),
        (b'{"traceEvents": [{"ph": "X", "na', "before any whole event"),
        (b"\x1f\x8b\x08\x00garbage garbage", "gzip data is damaged"),
        (b'{"traceEvents": [{"args": {"a": ' + b"[" * 200_000, "nested"),
        (b'{"a": ' + b"[" * 200_000 + b"]" * 200_000 + b', "traceEvents": []}', "nested"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_unusable_file_is_refused_by_name(tmp_path, content, cause):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(InputError, match=f"bad.json: .*{cause}"):
        read_trace(tmp_path / "bad.json")


def test_limits_on_size_are_enforced(tmp_path, monkeypatch):
    path = tmp_path / "big"
    monkeypatch.setattr(scan, "MAX_PART_BYTES", 2**20)
    path.write_bytes(b'{"traceEvents": [{"name": "' + b"x" * 2**22)
    with pytest.raises(InputError, match="an event takes over 1 MiB"):
        read_trace(path)
    monkeypatch.setattr("leverbook.text.gunzip.GZIP_RATIO_FROM_BYTES", 2**20)
    path.write_bytes(gzip.compress(b'{"traceEvents": [' + b'{"ph": "i"},' * 10**6))
    with pytest.raises(InputError, match="unpacks to over 200 times"):
        read_trace(path)
    monkeypatch.setattr(source, "MAX_TRACE_BYTES", 100)
    with pytest.raises(InputError, match="profile fewer steps"):
        read_trace(path)


def as_text(trace):
    return json.dumps(trace).encode()


def sample_events():
    """Two steps with shapes, frames, a copy, a collective, a graph and an allocation."""
    recorder = Recorder()
    for step in (1, 2):
        since_us = recorder.host_us
        recorder.op("aten::mm", (64, 32), (32, 16), kernel="gemm", **{"Sequence number": step})
        recorder.wrap("nn.Module: Linear_0", since_us + 1, "python_function")
        recorder.op("MmBackward0", tid=2, **{"Sequence number": step})
        recorder.op("aten::copy_", (8,), (8,), kernel="Memcpy DtoH (Device -> Pageable)")
        recorder.events[-1] |= {"cat": "gpu_memcpy"}
        recorder.op("record_param_comms", kernel="ncclDevKernel_AllReduce")
        account = {"Collective name": "allreduce", "In msg nelems": 8, "Out msg nelems": 8}
        recorder.events[-1]["args"] |= account | {"Group size": 2, "dtype": "Float"}
        recorder.op("Replay")
        recorder.events[-2]["name"] = "hipGraphLaunch"
        recorder.wrap(f"ProfilerStep#{step}", since_us)
    sizes = {"Bytes": 8, "Total Allocated": 8, "Total Reserved": 16, "Device Type": 1}
    return [*recorder.events, {"ph": "i", "name": "[memory]", "ts": 1100, "args": sizes}]


SAMPLE = {
    "traceEvents": sample_events(),
    "deviceProperties": MI300X,
    "distributedInfo": {"rank": 0},
}
SAMPLE_TEXT = as_text(SAMPLE)


@given(
    mutated_json(SAMPLE).map(as_text)
    | mutated_json(dict(enumerate(SAMPLE["traceEvents"]))).map(
        lambda events: as_text(SAMPLE | {"traceEvents": list(events.values())})
    )
    | mutated_bytes(SAMPLE_TEXT)
    | mutated_bytes(gzip.compress(SAMPLE_TEXT, mtime=0))
)
@pytest.mark.slow
def test_a_changed_trace_gives_a_summary_or_a_refusal(file, text):
    file.write_bytes(text)
    try:
        summary = summarize(file)
    except InputError as refusal:
        assert file.name in str(refusal)
    else:
        assert summary.window_ms > 0
        assert 0 <= (summary.modelled_share or 0) <= 1


def test_odd_but_valid_values_are_read(tmp_path):
    events = launched("k", 1, 5, 7, 2**64 + 5)
    events[1]["args"] |= {"Comms Id": 2**70, "stream": "0x0", "bytes": "n/a"}
    events += [span("cpu_op", "aten::mm", 0, 4, tid="1") | {"args": None}, {"ph": "M"}]
    trace = read_trace(write(tmp_path / "t.json", events, distributedInfo={"rank": "3"}))
    assert (trace.rank, trace.warnings, trace.gpu["op"].tolist()) == (3, [], [0])
    assert gpu_timeline(trace)["busy"] == 0.007
