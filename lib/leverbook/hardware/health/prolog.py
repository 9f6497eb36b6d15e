"""Pack the probe as one executable file, for a node that has only Python."""

from __future__ import annotations

import zipfile
from pathlib import Path

from leverbook import onnode
from leverbook.errors import InputError
from leverbook.files import PathLike, replacing
from leverbook.hardware.health.limits import Limits

# SLURM gives a prolog no PATH, so the interpreter's is absolute.
_INTERPRETER = b"#!/usr/bin/python3\n"
_MAIN = """import sys
from leverbook_probe.probe import main
sys.exit(main({flags!r} + sys.argv[1:]))
"""


def write_prolog(path: PathLike, limits: Limits) -> None:
    """Write the probe with these limits built in. Its own flags add to or override them."""
    folder = Path(onnode.__file__).parent
    try:
        with replacing(path) as scratch, scratch.open("wb") as file:
            file.write(_INTERPRETER)
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr("__main__.py", _MAIN.format(flags=limits.arguments()))
                archive.writestr("leverbook_probe/__init__.py", "")
                for source in [folder / "platform_capture.py", *folder.glob("probe*.py")]:
                    archive.writestr(f"leverbook_probe/{source.name}", source.read_bytes())
            scratch.chmod(0o755)
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror}); check the path.") from None
