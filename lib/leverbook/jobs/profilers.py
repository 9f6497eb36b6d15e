"""Put rocprofv3 or nsys in front of the tasks that they are to record."""

from __future__ import annotations

import os
import shutil
from dataclasses import replace

from leverbook.errors import InputError
from leverbook.jobs.sidecars import RunPlan
from leverbook.onnode.request import Request
from leverbook.onnode.vendor_profilers import command_prefix
from leverbook.runs import ProfiledSteps

# These start their tasks on other nodes, where a profiler in front of them cannot follow.
_REMOTE_LAUNCHERS = ("srun", "mpirun", "mpiexec")


def with_profiler(plan: RunPlan, request: Request, profile: ProfiledSteps | None) -> Request:
    if not profile or profile.tool == "torch":
        return request
    tool, site, source = profile.tool, plan.site, plan.workload.path
    is_elsewhere = plan.uses_slurm or site.setup or site.container
    if not is_elsewhere and not shutil.which(tool, path=request.env.get("PATH")):
        raise InputError(
            f"{source}: {tool} is not on PATH; load its module, or use torch's profiler."
        )
    position = 0
    if os.path.basename(request.argv[0]) in _REMOTE_LAUNCHERS:
        programs = (n for n, word in enumerate(request.argv) if n and _is_program(request, word))
        position = next(programs, 0)
    is_local = os.path.basename(request.argv[0]) == "deepspeed" and plan.workload.nodes == 1
    if not position and not is_local and "job" in plan.workload.launcher_scopes:
        raise InputError(
            f"{source}: {tool} cannot follow the tasks that this command starts; give the "
            "srun or mpirun line itself as the command, or use torch's profiler."
        )
    prefix = command_prefix(tool, str(plan.folder / "traces"))
    return replace(request, profiler=prefix, profiler_at=position, profiled_ranks=profile.ranks)


def _is_program(request: Request, word: str) -> bool:
    """A flag's value may be a program's name too, as in `-p test`, so few names are trusted."""
    name = os.path.basename(word)
    if name.startswith(("python", "torchrun", "accelerate")) or name in ("bash", "sh", "env"):
        return "=" not in word
    return "/" in word and bool(shutil.which(os.path.join(request.cwd, word)))
