"""What several test modules share."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SHARED_DATA = Path(os.environ.get("LEVERBOOK_TEST_DATA") or ROOT.parent / "shared" / "data")
LEVERBOOK = [sys.executable, "-m", "leverbook"]


def leverbook(*arguments, cwd=None, env=None, timeout=600):
    """Run the command line as a user would; `env` is added to the environment."""
    return subprocess.run(
        [*LEVERBOOK, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def read_result(folder):
    """Read a stage's result, insisting on strict JSON and the common fields."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    result = json.loads(Path(folder, "result.json").read_text(), parse_constant=refuse)
    assert result["format"] == 1
    assert all(isinstance(warning, str) for warning in result["warnings"])
    return result
