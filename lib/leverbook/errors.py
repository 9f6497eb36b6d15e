"""The error that users are meant to see, and the exit codes."""

import errno
import os
from enum import IntEnum

from leverbook.redaction import hide


class InputError(ValueError):
    """Input that cannot be used. The message names the file, the cause and the remedy."""

    def _render_traceback_(self) -> list[str]:
        # IPython's hook: a notebook shows the sentence in place of our stack.
        return [hide(f"InputError: {self}")]


class MissingFieldError(InputError, KeyError):
    """A file that Leverbook wrote lacks a field."""

    def __str__(self) -> str:
        return str(self.args[0])


class StorageError(InputError, OSError):
    """A file could not be written."""


_STORAGE_REMEDIES = {
    errno.ENOSPC: "free some space, or choose an --out on another disk",
    errno.EDQUOT: "free some of your quota, or choose an --out on another disk",
    errno.EFBIG: "raise the file-size limit (ulimit -f)",
    errno.EROFS: "choose an --out that you can write to",
    errno.EACCES: "check its permissions, or choose another --out",
    errno.EPERM: "check its permissions, or choose another --out",
}


def storage_error(number: int | None, path: object) -> StorageError | None:
    """Explain a full, read-only or forbidden place. Any other error number gives None."""
    if number not in _STORAGE_REMEDIES:
        return None
    cause = os.strerror(number).lower()
    error = StorageError(f"{path}: cannot be written ({cause}); {_STORAGE_REMEDIES[number]}.")
    error.errno = number
    return error


class Exit(IntEnum):
    DONE = 0
    BAD_ANSWER = 1
    REFUSED = 2
    MACHINE_CHANGED = 3
    OUR_FAULT = 4
