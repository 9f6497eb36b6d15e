"""Write a workload as a shell script that runs where Leverbook is not installed."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2

from leverbook.files import shipped
from leverbook.jobs import requests
from leverbook.jobs.interpreter import own_program
from leverbook.jobs.script import JobSpec, sbatch_flags
from leverbook.jobs.sidecars import RunPlan
from leverbook.jobs.site import Site
from leverbook.jobs.workload import Workload
from leverbook.onnode.job_environment import keep_code_in
from leverbook.onnode.request import ContainerCall
from leverbook.redaction import HIDDEN, hide, hide_values, is_secret_name, learn_secrets
from leverbook.text.durations import seconds

# No command or variable can hold this character, so it can mark where the shell fills text in.
_MARK = "\0"


@dataclass(frozen=True)
class Standalone:
    """A script, and how to have Leverbook's launcher start that same file."""

    text: str
    # The variables that the script needs and does not hold, with their values.
    secrets: dict[str, str]
    # What follows the script's path in the command that starts one task.
    task_arguments: list[str]
    shell: str


def standalone_script(
    workload: Workload, site: Site, home: Path, heading: Sequence[str], has_hooks: bool
) -> Standalone:
    """Return the script `home/run.sh`. With `has_hooks`, it puts `home/hooks` on Python's path."""
    uses_slurm = site.scheduler == "slurm"
    plan = RunPlan(workload, site, home, home / "code", uses_slurm)
    request = requests.run_request(plan, [])
    run_dir = requests.placeholder_values(workload, site, home)["run_dir"] or ""
    env = {name: value for name, value in request.env.items() if not name.startswith("LEVERBOOK_")}
    learn_secrets([env, request.argv, workload.settings])
    secrets: dict[str, str] = {}

    def word(text: str, shown: str, name: str = "") -> str:
        if shown != text:
            start, _, rest = shown.partition(HIDDEN)
            end = rest.rpartition(HIDDEN)[2]
            value = text[len(start) : len(text) - len(end)]
            name = _secret_name(value, name, workload, secrets)
            secrets[name] = value
            text = f"{start}{_MARK}${{{name}}}{_MARK}{end}"
        return _quoted(text.replace(run_dir, f"{_MARK}$RUN_DIR{_MARK}"))

    argv = list(request.argv)
    if not (site.setup or site.container) and (own := own_program(argv, workload.folder, env)):
        argv[0] = own[0]
    if has_hooks:
        # As in `env PYTHONPATH=src python`, which would drop the hooks.
        prefix = f"{_MARK}${{PYTHONPATH_PREFIX-}}{_MARK}"
        argv = [text.replace(prefix + os.pathsep, prefix) for text in keep_code_in(argv, prefix)]
    words = [word(text, shown) for text, shown in zip(argv, hide_values(argv), strict=True)]
    if argv[0] == sys.executable or (argv[0] != request.argv[0] and "python" in request.argv[0]):
        words[0] = f"${{RUN_PYTHON:-{shlex.quote(argv[0])}}}"
    variables = [
        f"export {name}=${{{name}:-{shlex.quote(value)}}}"
        for name, value in request.defaults.items()
        if name not in env
    ]
    for name, value in env.items():
        filled = value is not None and word(value, hide_values(value, name), name)
        variables.append(f"export {name}={filled}" if filled else f"unset {name}")
    container = request.container
    setup, container_setup = (
        [_naming_secrets(line, workload, secrets) for line in lines]
        for lines in (site.setup, container.setup if container else [])
    )
    shell = "sh" if container and not container.setup else "bash"
    starts_tasks = bool(request.once_per in ("rank", "node") or site.setup or container)
    is_pyxis = bool(container and container.runtime == "pyxis")
    counts = [f"--nodes={request.nodes}", f"--ntasks-per-node={request.tasks_per_node}"]
    jinja = jinja2.Environment(
        loader=jinja2.FileSystemLoader(shipped("templates")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    jinja.filters["quote"] = lambda value: shlex.quote(str(value))
    text = jinja.get_template("run.sh.j2").render(
        directives=_directives(workload, site) if uses_slurm else [],
        heading=[" ".join(hide(line).split()) for line in heading],
        home=home,
        secrets=secrets,
        uses_run_dir=any("$RUN_DIR" in line for line in [*words, *variables]),
        starts_tasks=starts_tasks,
        container_setup=container_setup,
        cwd=workload.folder,
        variables=variables,
        has_hooks=has_hooks,
        runs_shell=workload.runs_shell,
        command=" ".join(words),
        once_per=request.once_per,
        setup=setup,
        site_folder=site.path.parent if site.path else home,
        container=_container_words(container, [*secrets]) if container and not is_pyxis else "",
        shell=shell,
        nodes=request.nodes,
        ranks=workload.ranks,
        ranks_per_node=request.ranks_per_node,
        uses_slurm=uses_slurm,
        needs_srun=is_pyxis,
        srun_flags=shlex.join(
            [*counts, *request.rank_flags, *(container.argv if container and is_pyxis else [])]
        ),
    )
    return Standalone(text, secrets, ["--task"] if starts_tasks else [], shell)


def _naming_secrets(line: str, workload: Workload, secrets: dict[str, str]) -> str:
    """Return a line of shell that reads its secrets from variables, and add those to `secrets`."""
    text, *parts = hide(line).split(HIDDEN)
    pattern = "(.+?)".join(map(re.escape, [text, *parts]))
    if HIDDEN in line or not (found := re.fullmatch(pattern, line, re.S)):
        return hide(line)
    for value, after in zip(found.groups(), parts, strict=True):
        quote = _open_quote(text)
        if not quote and value[0] == value[-1] and value[0] in "'\"":
            value = value[1:-1]
        # As in https://me:$TOKEN@host, which holds no secret.
        if quote != "'" and re.fullmatch(r"([^:]*:)?\$(\w+|\{\w+\}|\(.*\))", value):
            text += value + after
            continue
        assigned = re.search(r"(?<![\w-])([A-Z_][A-Z\d_]*)=['\"]?$", text)
        name = _secret_name(value, assigned[1] if assigned else "", workload, secrets)
        secrets[name] = value
        text += f'{quote}"${{{name}}}"{quote}{after}'
    return text


def _open_quote(shell_text: str) -> str:
    for quote in ("", '"', "'"):
        with suppress(ValueError):
            shlex.split(shell_text + quote)
            return quote
    return ""


def _secret_name(value: str, variable: str, workload: Workload, taken: dict[str, str]) -> str:
    """Name the variable that is to hold a secret, as the workload does where it can."""
    names = [name for name, held in taken.items() if held == value]
    for name, text in [*workload.env.items(), *workload.settings.items()]:
        if text == value:
            names.append(re.sub(r"\W", "_", name).upper())
        elif (found := re.fullmatch(r"\$\{(\w+)\}", text or "")) and os.getenv(found[1]) == value:
            names.append(found[1])
    name = [*names, variable or f"SECRET_{len(taken) + 1}"][0]
    return name if is_secret_name(name) else f"{name}_SECRET"


def _quoted(text: str) -> str:
    parts = text.split(_MARK)
    quoted = (f'"{part}"' if n % 2 else part and shlex.quote(part) for n, part in enumerate(parts))
    return "".join(quoted) or "''"


def _directives(workload: Workload, site: Site) -> list[str]:
    # The workload's `time` is that of a short timed run, and this script runs to its end.
    spec = JobSpec(replace(workload, time=None), site, "sbatch", seconds(site.time or ""))
    flags = sbatch_flags(replace(spec, exclude=site.exclude), "winner")
    return [shlex.join(flag) for flag in flags if flag != ["--no-requeue"]]


def _container_words(container: ContainerCall, secrets: list[str]) -> str:
    words = list(container.argv)
    if container.runtime == "enroot":
        names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NODE_RANK", "RUN_DIR"]
        names += ["MASTER_ADDR", "MASTER_PORT", "PET_NNODES", "PET_NODE_RANK", "PET_NPROC_PER_NODE"]
        names += ["PET_MASTER_ADDR", "PET_MASTER_PORT", *secrets]
        words += [*(word for name in names for word in ("--env", name)), "--"]
    elif container.overlay:
        words += ["--overlay", f"{container.overlay}:ro"]
    return f"{shlex.join([*words, container.image])} "
