"""A trace of 3.5 GB, against the same work on a tenth of it."""

import tempfile
from pathlib import Path

from big_traces import HEADER, SUMMARIZE, analyze, cold, python, row, tiled
from measure import print_table


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        small, huge = (tiled(Path(scratch), megabytes) for megabytes in (350, 3500))
        commands = {"summarize": lambda trace: python(SUMMARIZE, trace), "analyze": analyze}
        rows = [
            row(f"{name}, 3.5 GB", cold(command(huge)), cold(command(small)), "11, 2,560 MiB")
            for name, command in commands.items()
        ]
    print_table(HEADER, rows)


if __name__ == "__main__":
    main()
