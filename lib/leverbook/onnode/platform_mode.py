"""Refuse a run on GPUs in another partition mode: `platform_mode.py FOLDER MODE`.

It reads the start capture, and exits 2 before the job spends anything. It never sets a mode.
"""

from __future__ import annotations

import json
import os
import re
import sys

from .platform_capture import host_name

REFUSED = 2


def modes_in(capture_path: str) -> set[str]:
    with open(capture_path, encoding="utf-8") as file:
        capture = json.load(file)
    texts = [t for path, t in capture["files"].items() if path.endswith("_compute_partition")]
    return set(re.findall(r"\b[SDTQC]PX\b", " ".join(texts or capture["tools"].values())))


def main(folder: str, wanted: str) -> int:
    found = modes_in(os.path.join(folder, f"{host_name()}.start.json"))
    if found == {wanted.upper()}:
        return 0
    state = f"are in {' and '.join(sorted(found))}" if found else "report no partition mode"
    print(
        f"The GPUs of {host_name()} {state}, and the workload asks for {wanted.upper()}; "
        "have the mode set, or change 'partition_mode'."
    )
    return REFUSED


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
