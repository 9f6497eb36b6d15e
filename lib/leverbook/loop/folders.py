"""Which folder holds a campaign."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from leverbook.errors import InputError
from leverbook.files import outputs_folder, read_stored, set_aside
from leverbook.loop.ledger import LEDGER, LEDGER_LOCK, LOCK_WAIT_S, lock_campaign

# Stands while the command has yet to write the report, so that a kill then is still resumed.
UNREPORTED = ".unreported"
# All that a campaign writes. The ledger goes last, so that a kill leaves no runs without one.
_CONTENTS = (
    *("runs", "job", "profiles", "iterations", "tables", "STOP", "status.log", "foms.csv"),
    *("learned.yaml", "exclude.txt", "story.ipynb", "report.html", "result.json"),
    *("winner", "provenance.json", LEDGER),
)


def find_campaign(workload: str, site: str | None) -> Path:
    """Return the folder of the latest campaign on this workload and site. It may not exist."""
    paths = [str(_real(path)) for path in (workload, site) if path]
    digest = hashlib.sha256(repr(paths).encode()).hexdigest()[:6]
    file = Path(paths[0])
    prefix = f"optimize-{file.parent.name if file.stem == 'workload' else file.stem}-{digest}-"
    endings = (path.name.removeprefix(prefix) for path in outputs_folder().glob(f"*-{digest}-*"))
    number = max((int(ending) for ending in endings if ending.isdecimal()), default=1)
    return outputs_folder() / f"{prefix}{number}"


def campaign_folder(workload: str | None, site: str | None, out: str | None, fresh: bool) -> Path:
    """Create and return `out`, or else the workload's unfinished campaign's, or a new one."""
    from leverbook.stage import stage_folder

    if workload and not out:
        folder = find_campaign(workload, site)
        if (folder / LEDGER).exists() and (fresh or _is_finished(folder)):
            prefix, _, number = folder.name.rpartition("-")
            folder = folder.with_name(f"{prefix}-{int(number) + 1}")
        return stage_folder("optimize", folder)
    folder = stage_folder("optimize", out)
    if workload and folder.resolve() == _real(workload).parent:
        raise InputError(f"{out}: is the workload's own folder; choose another --out.")
    if fresh:
        start_anew(folder, lambda: None)
    return folder


def earlier_campaigns(folder: Path) -> Iterator[Path]:
    """Yield the workload's campaign before this one, if it is unfinished and nobody runs it."""
    found = re.fullmatch(r"(optimize-.*-[0-9a-f]{6}-)(\d+)", folder.name)
    old = found and folder.with_name(f"{found[1]}{int(found[2]) - 1}")
    if old and (old / LEDGER).exists() and not _is_finished(old):
        try:
            lock = lock_campaign(old, LEDGER_LOCK, LOCK_WAIT_S)
        except InputError:
            return
        try:
            yield old
        finally:
            lock.release()


def start_anew(folder: Path, cancel_job: Callable[[], None]) -> None:
    """Move the folder's campaign to `earlier/`, once its job has ended."""
    if (folder / LEDGER).exists():
        lock = lock_campaign(folder, LEDGER_LOCK, LOCK_WAIT_S)
        try:
            cancel_job()
            set_aside(folder, _CONTENTS)
        finally:
            lock.release()


def _real(path: str) -> Path:
    return Path(os.path.expanduser(path)).resolve()


def _is_finished(folder: Path) -> bool:
    # A result that was cut short is written again.
    with suppress(InputError):
        state = read_stored(folder / "result.json").get("state")
        return state == "finished" and not (folder / UNREPORTED).exists()
    return False
