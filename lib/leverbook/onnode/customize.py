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


if __name__ == "sitecustomize":
    try:
        run_shadowed()
    finally:
        if os.environ.get("LEVERBOOK_RUN"):
            importlib.import_module("leverbook_onnode.inject").install()
