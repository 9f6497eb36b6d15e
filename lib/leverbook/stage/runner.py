"""Run a notebook."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any


def run_notebook(source: Path, executed: Path, parameters: Mapping[str, Any]) -> None:
    """Execute `source` and keep it as `executed`, also when a cell fails."""
    # Importing papermill takes a second, which a notebook's own kernel need not pay.
    from leverbook.stage import kernel

    kernel.run_notebook(source, executed, parameters)
