"""The one error that users are meant to see, and the exit codes."""

from enum import IntEnum


class InputError(ValueError):
    """Input that cannot be used. The message names the file, the cause and the remedy."""

    def _render_traceback_(self) -> list[str]:
        # IPython's hook: a notebook shows the sentence in place of our stack.
        return [f"InputError: {self}"]


class Exit(IntEnum):
    DONE = 0
    BAD_ANSWER = 1
    REFUSED = 2
    MACHINE_CHANGED = 3
    OUR_FAULT = 4
