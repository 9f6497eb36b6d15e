"""A million kernels in every profiler's format, beside the same job in a PyTorch trace.

`bench_profilers.py [KERNELS [FORMAT...]]` takes another size, or only some formats.
"""

import sys
import tempfile
from pathlib import Path

from measure import ROOT, Cost, measure, print_table

sys.path.insert(0, str(ROOT / "tests"))
from support.profilers import WRITERS, Job, pytorch

SUMMARIZE = "import sys, leverbook; assert leverbook.summarize(sys.argv[1]).step_ms"
LAYERS = 499


def summarizing(write, kernels: int) -> tuple[Cost, float]:
    """Each kernel has its launch. No step is marked, so all but PyTorch's must be inferred."""
    with tempfile.TemporaryDirectory() as folder:
        job = Job(kernels // (2 * LAYERS + 2), LAYERS, marks=False)
        path = write(Path(folder), job)
        size_mb = sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e6
        code = SUMMARIZE.removesuffix(".step_ms") if write is pytorch else SUMMARIZE
        env = {"XDG_CACHE_HOME": f"{folder}/cache", "OMP_NUM_THREADS": "1"}
        return measure([sys.executable, "-c", code, path], env), size_mb


def main() -> None:
    kernels = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    writers = {"pytorch": pytorch, **WRITERS}
    costs = {name: summarizing(writers[name], kernels) for name in sys.argv[2:] or writers}
    if not sys.argv[1:]:
        costs["nsight, ten times as many"] = summarizing(WRITERS["nsight"], 10 * kernels)
    first = next(iter(costs.values()))[0]
    print("Targets for a million: no slower than PyTorch, within 600 MiB. Then linear.")
    print_table(
        ["Format", "MB", "CPU s", "Against the first", "Peak MiB"],
        [
            [
                name,
                f"{size_mb:,.0f}",
                f"{cost.cpu_s:.1f}",
                f"{cost.cpu_s / first.cpu_s:.2f}",
                f"{cost.largest_process_mib:,.0f}",
            ]
            for name, (cost, size_mb) in costs.items()
        ],
    )


if __name__ == "__main__":
    main()
