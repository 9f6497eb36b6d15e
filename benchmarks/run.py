"""Run every `bench_*.py` beside this file, or those named: `make bench ONLY="traces plan"`."""

import subprocess
import sys
from pathlib import Path


def main() -> int:
    folder = Path(__file__).parent
    scripts = [folder / f"bench_{name}.py" for name in sys.argv[1:]]
    failures = 0
    for script in scripts or sorted(folder.glob("bench_*.py")):
        print(f"\n== {script.stem.removeprefix('bench_')} ==", flush=True)
        failures += subprocess.run([sys.executable, script]).returncode != 0
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
