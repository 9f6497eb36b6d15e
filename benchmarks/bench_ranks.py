"""Many ranks: 16 large ones, and up to 1,024 small ones."""

import tempfile
from pathlib import Path

from big_traces import JSON_LOAD, LEVERBOOK, cold, python, tiled
from measure import print_table

from leverbook.traces.synthetic import SyntheticJob, write_traces

LARGE_RANKS = 16


def large_ranks(folder: Path) -> list[list[str]]:
    first = tiled(folder, 350)
    load = sorted((cold(python(JSON_LOAD, first)) for _ in range(3)), key=lambda c: c.wall_s)[1]
    text = first.read_bytes()
    for rank in range(1, LARGE_RANKS):
        copy = text.replace(b'"rank": 0, "world_size": 8', b'"rank": %d, "world_size": 8' % rank, 1)
        first.with_name(f"rank-{rank}.json").write_bytes(copy)
    cost = cold([*LEVERBOOK, "analyze", first.parent, "--out", folder / "out"])
    figures = [f"{cost.wall_s:.1f}", f"{cost.wall_s / load.wall_s:.1f} x json.load"]
    return [
        ["json.load of one", f"{load.wall_s:.1f}", "", f"{load.together_mib:,.0f}", ""],
        ["16 ranks of 350 MB", *figures, f"{cost.together_mib:,.0f}", "16 x, 2 GiB"],
    ]


def small_ranks(folder: Path, ranks: int) -> list[str]:
    job = SyntheticJob(ranks=ranks, ranks_per_host=8, steps=3, logging_ms=0, late_ms={77: 15})
    write_traces(job, folder / f"ranks-{ranks}")
    cost = cold([*LEVERBOOK, "analyze", folder / f"ranks-{ranks}", "--out", folder / "out"])
    report_mb = (folder / "out" / "report.html").stat().st_size / 1e6
    figure = f"{cost.wall_s / ranks * 1e3:.0f} ms a rank, {report_mb:.1f} MB report"
    return [
        f"{ranks:,} small ranks",
        f"{cost.wall_s:.1f}",
        figure,
        f"{cost.together_mib:,.0f}",
        "linear, 10 MB",
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        rows = large_ranks(Path(scratch)) + [small_ranks(Path(scratch), n) for n in (256, 1024)]
    print_table(["leverbook analyze", "Wall s", "Result", "MiB together", "Target"], rows)


if __name__ == "__main__":
    main()
