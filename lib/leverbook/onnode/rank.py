"""Become one rank: set its variables, send its output to its log, and exec the command."""

from __future__ import annotations

import os
import signal
import sys
from typing import Any

from .container import in_container
from .records import host_name, note, public_command, public_values, read_json
from .tasks import CODE, adopt_task_variables, node_scratch


def main(request_path: str) -> None:
    request = read_json(request_path)
    task = adopt_task_variables()
    variables = rank_variables(request, task)
    folder, rank = request["folder"], variables["RANK"]
    log = os.path.join(folder, "logs", f"rank-{rank}.log")
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)

    defaults = {name: os.environ.get(name, value) for name, value in request["defaults"].items()}
    ours = {**defaults, **variables, **_scratch_variables(request, rank), **request["env"]}
    ours["LEVERBOOK_RUN"] = folder
    seen = {name: value for name, value in {**os.environ, **ours}.items() if value is not None}
    argv = request["argv"]
    record = {"argv": public_command(argv, seen), "env": public_values(seen)}
    note(folder, rank, "launched", host=host_name(), local_rank=int(seen["LOCAL_RANK"]), **record)
    if request["container"]:
        argv, env = in_container(request, argv, ours)
    else:
        path = os.pathsep.join(filter(None, [CODE, seen.get("PYTHONPATH")]))
        env = {**seen, "PYTHONPATH": path}
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.chdir(request["cwd"])
        env["PWD"] = request["cwd"]
        os.execvpe(argv[0], argv, env)
    except OSError as error:
        detail = f"{argv[0]}: {error.strerror}"
        note(folder, rank, "failure", cause="not_started", detail=detail)
        sys.exit(detail)


def rank_variables(request: dict[str, Any], task: int) -> dict[str, str]:
    """Return what torch.distributed reads, and what torchrun takes as its defaults."""
    nodes, per_node = request["nodes"], request["ranks_per_node"]
    node, local_rank = divmod(task, request["tasks_per_node"])
    address, port = os.environ["LEVERBOOK_MASTER"].rsplit(":", 1)
    variables = {
        "RANK": node * per_node + local_rank,
        "LOCAL_RANK": local_rank,
        "WORLD_SIZE": nodes * per_node,
        "LOCAL_WORLD_SIZE": per_node,
        "NODE_RANK": node,
        "GROUP_RANK": node,
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "LEVERBOOK_HOST": host_name(),
    }
    if request["tasks_per_node"] == 1:
        variables.update(
            PET_NNODES=nodes,
            PET_NODE_RANK=node,
            PET_NPROC_PER_NODE=per_node,
            PET_MASTER_ADDR=address,
            PET_MASTER_PORT=port,
        )
    return {name: str(value) for name, value in variables.items()}


def _scratch_variables(request: dict[str, Any], rank: str) -> dict[str, str]:
    scratch = node_scratch(request)
    if not scratch:
        return {}
    # Ranks that share MIOpen's database wait on its lock, or corrupt it.
    own = os.path.join(scratch, rank)
    os.makedirs(os.path.join(own, "miopen"), exist_ok=True)
    variables = {"MIOPEN_USER_DB_PATH": os.path.join(own, "miopen")}
    # Loader workers put a socket in TMPDIR, and hang if its path is too long for one.
    return dict(variables, TMPDIR=own) if len(os.fsencode(own)) <= 70 else variables


if __name__ == "__main__":
    main(sys.argv[1])
