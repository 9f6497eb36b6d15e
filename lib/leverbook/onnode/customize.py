"""Copied beside a job as `sitecustomize.py`, which Python imports before the user's script."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys


def run_shadowed() -> None:
    """Run the `sitecustomize` that Python would have found without us."""
    here = os.path.dirname(os.path.abspath(__file__))
    elsewhere = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def find_run() -> None:
    """A launcher that starts ranks over ssh may pass on PYTHONPATH and little else."""
    path = os.path.join(os.path.dirname(os.path.abspath(__file__)), "variables.json")
    if "LEVERBOOK_RUN" not in os.environ and os.path.exists(path):
        os.environ.update(importlib.import_module("leverbook_onnode.records").read_json(path))


if __name__ == "sitecustomize":
    try:
        run_shadowed()
    finally:
        find_run()
        if os.environ.get("LEVERBOOK_RUN"):
            importlib.import_module("leverbook_onnode.inject").install()
