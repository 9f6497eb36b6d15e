"""One job for one run, in a stage's folder: resume it, start it, or only show its script."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from leverbook.errors import InputError
from leverbook.files import PathLike, lock_file, outputs_folder, set_aside
from leverbook.jobs import preflight, requests
from leverbook.jobs.allocation import Allocation, Tell, quiet
from leverbook.jobs.run_setup import prepare
from leverbook.jobs.script import JobSpec, render_script
from leverbook.jobs.sidecars import RunPlan
from leverbook.jobs.site import Site
from leverbook.jobs.workload import Workload
from leverbook.onnode.records import public_script
from leverbook.runs import MANIFEST, RUN_FOLDERS, UNFINISHED, Run, is_run, read_run

# Long enough for the kernel of a launcher that was killed to notice and leave.
LOCK_SECONDS = 8
_RUN_ENTRIES = (*RUN_FOLDERS, "dumps", "job", "platform", "outcome.json")
_STAGE_ENTRIES = ("result.json", "report.html", "tables", "provenance.json", "exclude.txt")
_NOTEBOOKS = [f"{name}.ipynb" for name in ("launch", "run", "analyze", "verify", "postmortem")]


def launch(
    workload: Workload,
    site: Site,
    folder: PathLike,
    *,
    profile: bool = True,
    exclude: str | None = None,
    fresh: bool = False,
    reuse: bool = False,
    tell: Tell = quiet,
) -> Run:
    """Run the workload in a job of its own, or finish the unfinished run in `folder`.

    An earlier run there is kept under `earlier/`, or with `reuse` is returned if it is this same
    run and completed. An interrupt cancels the job and is raised again.
    """
    folder, spec = Path(os.path.abspath(folder)), preflight.job_spec(workload, site, exclude)
    asked = prepare(_plan(spec, folder), profile).manifest
    earlier = _earlier_run(folder) if is_run(folder) and not fresh else None
    is_same = earlier is not None and earlier.manifest.digest == asked.digest
    if earlier and is_same and reuse and earlier.state == "COMPLETED":
        return earlier
    is_resuming = earlier is not None and earlier.state == UNFINISHED
    if is_resuming and not is_same:
        raise InputError(
            f"{folder}: holds an unfinished run of another workload or site; "
            "add --fresh to cancel it, or choose another --out."
        )
    if not is_run(folder):
        _check_vacant(folder)
        preflight.check_nodes(spec)
    with _locked(folder):
        if is_run(folder) and not is_resuming:
            _cancel_if_unfinished(spec, folder)
            preflight.check_nodes(spec)
            clear_folder(folder, tell)
        allocation = Allocation(spec, folder / "job", tell)
        return allocation.run(workload, folder, profile=profile, is_last=True)


def _earlier_run(folder: Path) -> Run:
    try:
        return read_run(folder)
    except InputError as error:
        cause, is_ours, _ = str(error).partition("; restore it")
        if not is_ours:
            raise
        raise InputError(f"{cause}; restore it, add --fresh, or choose another --out.") from None


def _cancel_if_unfinished(spec: JobSpec, folder: Path) -> None:
    with suppress(InputError):
        if read_run(folder).state != UNFINISHED:
            return
    # A damaged manifest keeps the outcome from being recorded, not the job from being cancelled.
    with suppress(InputError):
        Allocation(spec, folder / "job", quiet).cancel(folder)


def batch_script(
    workload: Workload, site: Site, folder: PathLike, *, exclude: str | None = None
) -> str:
    """Return the script that `launch` would submit. Nothing is written, and SLURM is not asked."""
    folder, spec = Path(os.path.abspath(folder)), preflight.job_spec(workload, site, exclude)
    plan = _plan(spec, folder)
    outline = requests.outline(prepare(plan, True).request, plan.uses_slurm)
    return public_script(render_script(spec, "leverbook", folder / "job" / "1", outline))


def unfinished_folder(workload: Workload) -> Path | None:
    """Return the newest folder under `outputs/` with an unfinished launch of this workload file."""
    for folder in sorted(outputs_folder().glob("launch-*"), reverse=True):
        with suppress(InputError):
            run = read_run(folder)
            if run.state == UNFINISHED and run.manifest.workload.path == str(workload.path):
                return folder
    return None


def _plan(spec: JobSpec, folder: Path) -> RunPlan:
    return RunPlan(spec.workload, spec.site, folder, folder / "job" / "code", spec.kind != "local")


def clear_folder(folder: Path, tell: Tell, also: Sequence[str] = ()) -> None:
    """Move an earlier run out of the way, with the files in `also`. Never touch the user's own."""
    if not is_run(folder):
        _check_vacant(folder, also)
        return
    kept = set_aside(folder, (*_STAGE_ENTRIES, *_NOTEBOOKS, *also, *_RUN_ENTRIES, MANIFEST))
    tell(f"The earlier run is kept in {kept}.")


def _check_vacant(folder: Path, also: Sequence[str] = ()) -> None:
    for name in (*_RUN_ENTRIES, MANIFEST, *also):
        path = folder / name
        if path.is_file() or (path.is_dir() and any(p.name != "plan.json" for p in path.iterdir())):
            raise InputError(f"{folder}: already has a '{name}' of yours; choose another --out.")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    busy = f"{folder}: another launcher is following this run; wait for it, or give a new --out."
    lock = lock_file(folder / ".lock", busy, LOCK_SECONDS)
    try:
        yield
    finally:
        lock.release()
