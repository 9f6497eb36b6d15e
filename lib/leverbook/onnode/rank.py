"""Become one task of a run: set its variables, send its output to its log, and exec the command.

Usage: rank REQUEST_FILE [as-rank]
"""

from __future__ import annotations

import os
import signal
import sys
from dataclasses import replace

from .container import in_container
from .job_environment import keep_code_in, run_variables, share_variables, with_code
from .records import host_name, note, public_command, public_values
from .request import Request, read_request
from .tasks import CODE, adopt_task_variables

# The output of a command that starts all of its ranks itself.
OUTPUT_LOG = "output.log"


def main(request_path: str, as_rank: str = "") -> None:
    request = read_request(request_path)
    if as_rank:
        request = replace(request, once_per="rank")
    task, folder = adopt_task_variables(), request.folder
    node, local_rank = divmod(task, request.tasks_per_node)
    rank = node * request.ranks_per_node + local_rank
    name = OUTPUT_LOG if request.once_per == "job" else f"rank-{rank}.log"
    log = os.open(os.path.join(folder, "logs", name), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(log, 1)
    os.dup2(log, 2)

    host = host_name()
    ours = {
        **{name: os.environ.get(name, value) for name, value in request.defaults.items()},
        **task_variables(request, task),
        **_scratch_variables(request, rank),
        **request.env,
        **run_variables(folder, CODE),
    }
    if request.once_per == "job":
        # The command's own launcher would carry this node's name to the others.
        del os.environ["LEVERBOOK_HOST"]
        share_variables(folder, CODE)
    seen = {name: value for name, value in {**os.environ, **ours}.items() if value is not None}
    record = {"argv": public_command(request.argv, seen), "env": public_values(seen)}
    note(folder, rank, "launched", host=host, local_rank=local_rank, **record)
    argv = command_line(request, rank, CODE)
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.chdir(request.cwd)
        if request.container:
            bash = with_code({}, CODE, request.runs_shell)
            del bash["PYTHONPATH"]
            argv, env = in_container(request.container, request.scratch, argv, {**bash, **ours})
        else:
            env = with_code(seen, CODE, request.runs_shell)
        os.execvpe(argv[0], argv, {**env, "PWD": request.cwd})
    except OSError as error:
        detail = f"{argv[0]}: {error.strerror}"
        note(folder, rank, "failure", cause="not_started", detail=detail)
        sys.exit(detail)


def command_line(request: Request, rank: int, code: str) -> list[str]:
    """Return the command, under the outside profiler if that is to record any of its ranks."""
    argv = keep_code_in(request.argv, code)
    ranks = range(rank, rank + request.ranks_per_node // request.tasks_per_node)
    if request.once_per in ("process", "job") or set(ranks) & set(request.profiled_ranks):
        argv[request.profiler_at : request.profiler_at] = request.profiler
    return argv


def task_variables(request: Request, task: int) -> dict[str, str]:
    """Return what torch.distributed reads in a rank, or a node's own launcher as its defaults.

    A lone process gets none of them: scripts and frameworks take RANK to mean several.
    """
    if request.once_per == "job":
        return {}
    variables: dict[str, object] = {"LEVERBOOK_HOST": host_name()}
    nodes, per_node = request.nodes, request.ranks_per_node
    node, local_rank = divmod(task, request.tasks_per_node)
    address, port = os.environ["LEVERBOOK_MASTER"].rsplit(":", 1)
    if request.once_per != "process":
        variables.update(NODE_RANK=node, GROUP_RANK=node, MASTER_ADDR=address, MASTER_PORT=port)
    if request.once_per == "rank":
        variables.update(
            RANK=node * per_node + local_rank,
            LOCAL_RANK=local_rank,
            WORLD_SIZE=nodes * per_node,
            LOCAL_WORLD_SIZE=per_node,
        )
    if request.once_per == "node":
        variables.update(
            PET_NNODES=nodes,
            PET_NODE_RANK=node,
            PET_NPROC_PER_NODE=per_node,
            PET_MASTER_ADDR=address,
            PET_MASTER_PORT=port,
        )
    if request.once_per != "rank" and nodes == 1 and "SLURM_NTASKS" in os.environ:
        # Under any other name, Lightning waits for SLURM to start the ranks that it should.
        variables["SLURM_JOB_NAME"] = "bash"
    return {name: str(value) for name, value in variables.items()}


def _scratch_variables(request: Request, rank: int) -> dict[str, str]:
    if not request.scratch:
        return {}
    # Ranks that share MIOpen's database wait on its lock, or corrupt it.
    own = os.path.join(request.scratch, str(rank))
    if request.once_per == "job":
        # Only the folder that each node's supervisor made is on every node.
        own = request.scratch
    os.makedirs(os.path.join(own, "miopen"), exist_ok=True)
    variables = {"MIOPEN_USER_DB_PATH": os.path.join(own, "miopen")}
    # Loader workers put a socket in TMPDIR, and hang if its path is too long for one.
    return dict(variables, TMPDIR=own) if len(os.fsencode(own)) <= 70 else variables


if __name__ == "__main__":
    main(*sys.argv[1:])
