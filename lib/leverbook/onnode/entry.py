"""Copied beside a job as `__main__.py`, so that `python FOLDER MODULE ...` runs one module."""

import runpy
import sys

if __name__ == "__main__":
    module = sys.argv.pop(1)
    runpy.run_module(f"leverbook_onnode.{module}", run_name="__main__", alter_sys=True)
