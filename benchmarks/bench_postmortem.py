"""A post-mortem of 1,024 synthetic dumps of 2,000 entries, and of a log of 1 GB."""

import json
import pickle
import sys
import tempfile
from pathlib import Path

from measure import measure, print_table

from leverbook.postmortem.sample import dump, entry, frame

RANKS, ENTRIES, LATE_RANK = 1024, 2000, 777
STACK = [frame(f"/job/layer{depth}.py", depth, "forward") for depth in range(30)]
# The fields that PyTorch writes and the post-mortem does not need.
UNUSED = {"thread_name": "python", "thread_id": "1", "p2p_seq_id": 0, "timeout_ms": 600_000}


def write_dumps(folder: Path) -> None:
    def pickled(count: int) -> bytes:
        entries = [
            entry(n, retired=n < ENTRIES)
            | UNUSED
            | {"frames": list(STACK), "record_id": n, "op_id": n}
            | {"output_sizes": [[1024]], "output_dtypes": ["Float"]}
            for n in range(1, count + 1)
        ]
        return pickle.dumps(dump(entries, {"0": range(RANKS)}))

    waiting = pickled(ENTRIES)
    for rank in range(RANKS):
        (folder / f"rank_{rank}").write_bytes(
            pickled(ENTRIES - 1) if rank == LATE_RANK else waiting
        )


def write_log(folder: Path) -> None:
    steps = "".join(
        f"{n % RANKS:4}: step {n} loss 2.{n} lr 3e-4 tokens/s 9{n}\n" for n in range(10**5)
    )
    with (folder / "slurm-1.out").open("w") as log:
        while log.tell() < 10**9:
            log.write(steps)
        log.write(
            f" {LATE_RANK}: Traceback (most recent call last):\n {LATE_RANK}: KeyError: 'x'\n"
        )


def main() -> None:
    rows = []
    for name, write in (("1,024 dumps of 2,000 entries", write_dumps), ("1 GB log", write_log)):
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch, "job")).mkdir()
            write(folder)
            command = [
                sys.executable,
                "-m",
                "leverbook",
                "postmortem",
                folder,
                "--out",
                f"{scratch}/out",
            ]
            # A job that failed gives exit code 1.
            cost = measure(["sh", "-c", '"$@"; test $? = 1', "sh", *command])
            result = json.loads(Path(scratch, "out/result.json").read_text())
            assert result["culprit_ranks"] == [LATE_RANK], result["summary"]
        figures = [f"{cost.cpu_s:.1f}", f"{cost.wall_s:.1f}", f"{cost.together_mib:,.0f}"]
        rows.append([name, *figures, "60 s, 1 GiB"])
    print_table(["leverbook postmortem", "CPU s", "Wall s", "MiB together", "Target"], rows)


if __name__ == "__main__":
    main()
