"""The memory probe beside a compiled STREAM Copy, and what a capture adds to a job."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from measure import measure, print_table

from leverbook.onnode import platform_capture
from leverbook.onnode.probe_cpu import cores_by_numa_node, probe_memory

ROUNDS = 5
# McCalpin's Copy kernel under STREAM's rules: static arrays far beyond the cache, best of ten.
STREAM_COPY = r"""
#include <omp.h>
#include <stdio.h>
#define N (1L << 26)
double a[N], c[N];
int main(void) {
    double best = 1e9;
    #pragma omp parallel for
    for (long i = 0; i < N; i++) { a[i] = 1; c[i] = 0; }
    for (int round = 0; round < 10; round++) {
        double start = omp_get_wtime();
        #pragma omp parallel for
        for (long i = 0; i < N; i++) c[i] = a[i];
        double seconds = omp_get_wtime() - start;
        if (seconds < best) best = seconds;
    }
    printf("%f\n", 16.0 * N / best / 1e9);
    return c[N / 2] != 1;
}
"""


def compare_with_stream(folder: str) -> list[str]:
    program = Path(folder, "stream")
    flags = ["-O3", "-march=native", "-fopenmp", "-x", "c", "-"]
    subprocess.run(["gcc", *flags, "-o", program], input=STREAM_COPY, text=True, check=True)
    cpus = next(iter(cores_by_numa_node().values()))
    pinned = {"OMP_NUM_THREADS": str(len(cpus)), "GOMP_CPU_AFFINITY": ",".join(map(str, cpus))}
    pairs = []
    for _ in range(ROUNDS):
        compiled = float(subprocess.check_output([program], env=os.environ | pinned))
        pairs.append((max(next(probe_memory())["samples"]), compiled))
    ours, theirs = map(median, zip(*pairs, strict=True))
    ratios = [one / other for one, other in pairs]
    spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    return [f"Memory on {len(cpus)} cores", f"{ours:.1f} GB/s", f"STREAM {theirs:.1f} GB/s", spread]


def compare_with_bare_python(folder: str) -> list[str]:
    ours, bare = (
        median(measure([sys.executable, *arguments]).cpu_s for _ in range(ROUNDS))
        for arguments in ([platform_capture.__file__, folder, "start"], ["-c", "pass"])
    )
    return ["Capture, CPU time", f"{ours:.3f} s", f"bare Python {bare:.3f} s", f"{ours / bare:.1f}"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rows = [compare_with_bare_python(scratch)]
        if shutil.which("gcc"):
            rows.append(compare_with_stream(scratch))
    print_table(["Probe", "Ours", "Beside", "Ratio"], rows)
