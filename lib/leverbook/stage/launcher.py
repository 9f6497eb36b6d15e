"""Start a kernel that only ever runs a notebook from top to bottom: `python -P launcher.py`.

It leaves out the debugger and code completion, which take longer to load than a small trace does.
"""

import atexit
import gc
import sys

UNUSED = ("debugpy", "jedi")


if __name__ == "__main__":
    # Importing makes many objects and no garbage, and the exit frees them all.
    gc.set_threshold(100_000, 20, 100)
    atexit.register(gc.freeze)
    sys.modules.update(dict.fromkeys(UNUSED))  # type: ignore[arg-type]
    from ipykernel.kernelapp import launch_new_instance

    launch_new_instance()
