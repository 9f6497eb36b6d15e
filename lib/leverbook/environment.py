"""The environment to pass on to users' programs."""

import os

# What a notebook's kernel sets for itself. MPLBACKEND would break matplotlib elsewhere.
_KERNEL_VARIABLES = ("JPY_PARENT_PID", "FORCE_COLOR", "CLICOLOR", "CLICOLOR_FORCE", "MPLBACKEND")


def users_environment() -> dict[str, str]:
    """Return this process's environment, less what a notebook's kernel added to it."""
    in_kernel = "matplotlib_inline" in os.environ.get("MPLBACKEND", "")
    dropped = _KERNEL_VARIABLES if in_kernel else ()
    return {name: value for name, value in os.environ.items() if name not in dropped}
