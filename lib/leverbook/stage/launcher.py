"""Start a kernel that only ever runs a notebook from top to bottom: `python -P launcher.py`.

It leaves out the debugger and code completion, which take longer to load than a small trace does.
"""

import atexit
import gc
import os
import sys

UNUSED = ("debugpy", "jedi")


if __name__ == "__main__":
    # Importing makes many objects and no garbage.
    gc.set_threshold(100_000, 20, 100)
    # This runs last. Freeing objects and closing sockets is left to the system: ipykernel's own
    # `close` races with its threads, and ZeroMQ then aborts with a message in the user's terminal.
    atexit.register(os._exit, 0)
    sys.modules.update(dict.fromkeys(UNUSED))  # type: ignore[arg-type]
    from ipykernel.kernelapp import IPKernelApp

    IPKernelApp.close = IPKernelApp.reset_io  # type: ignore[method-assign]
    IPKernelApp.launch_instance()
