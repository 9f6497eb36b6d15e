"""Run one plain command on this node, and keep what it printed."""

from __future__ import annotations

import os
import subprocess
import sys

from .container import in_container
from .rank import task_variables
from .records import host_name
from .request import read_request
from .tasks import adopt_task_variables, end_processes, report


def main(request_path: str) -> None:
    request = read_request(request_path)
    ours = {**request.env, **task_variables(request, adopt_task_variables())}
    argv = [sys.executable if word == "@PYTHON@" else word for word in request.argv]
    env = {name: value for name, value in {**os.environ, **ours}.items() if value is not None}
    if request.container:
        argv, env = in_container(request.container, None, argv, ours)
    stem = os.path.join(request.folder, host_name())
    with open(f"{stem}.out", "wb") as out, open(f"{stem}.err", "wb") as err:
        try:
            process = subprocess.Popen(
                argv,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                # PMI hands its task an open descriptor.
                close_fds=False,
                start_new_session=True,
            )
            code: int | None = process.wait(request.time_s)
        except OSError as error:
            err.write(f"{argv[0]}: {error.strerror}\n".encode())
            code = 127
        except subprocess.TimeoutExpired:
            end_processes([process])
            code = None
    report(done=True, exit_code=code)


if __name__ == "__main__":
    main(sys.argv[1])
