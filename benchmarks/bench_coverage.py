"""The share of compute-kernel time that has an op model, on every real trace with shapes."""

import tempfile
from pathlib import Path

from measure import SHARED_DATA, print_table

from leverbook import summarize
from leverbook.traces import Summary

TRACES = ("traces/*.gz", "traces/*/rank-0.*", "ranks/*/rank-0.*", "advice/*.gz")
PAIRS = "trace-pairs/*/before.*"


def with_capture(trace: Path) -> Summary:
    capture = SHARED_DATA / "advice" / trace.name.replace(".json", "_capture.json")
    with tempfile.TemporaryDirectory() as scratch:
        (link := Path(scratch, trace.name)).symlink_to(trace)
        if capture.exists():
            (folder := Path(scratch, "capture_traces")).mkdir()
            (folder / capture.name).symlink_to(capture)
        return summarize(link)


def main() -> None:
    rows = []
    for trace in sorted(path for glob in (*TRACES, PAIRS) for path in SHARED_DATA.glob(glob)):
        if "_capture" in trace.name:
            continue
        summary = with_capture(trace)
        work = summary.work[summary.work["kind"] == "compute"]
        if summary.modelled_share is not None and (work["shape"] != "").any():
            in_ops = work["kernel_ms"][work["family"] != ""].sum() / work["kernel_ms"].sum()
            name = str(trace.relative_to(SHARED_DATA))
            rows.append([name, f"{summary.modelled_share:.1%}", f"{in_ops:.1%}"])
    print_table(["Trace", "Modelled (target 85%)", "Without the repeats"], rows)


if __name__ == "__main__":
    main()
