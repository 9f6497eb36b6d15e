"""What the stage commands share: their common options, and running notebooks to a report."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from leverbook.errors import InputError
from leverbook.files import read_stored
from leverbook.schema import convert, read_yaml


@dataclass(frozen=True)
class StageOptions:
    """The options that every stage takes."""

    out: str | None
    parameter_files: tuple[str, ...]
    settings: tuple[str, ...]
    notebooks: str | None

    def notebook(self, name: str) -> Path:
        """Return the user's copy of a notebook if there is one, else ours."""
        from leverbook.stage import find_notebook

        return find_notebook(name, self.notebooks)

    def parameters(self, name: str, /, **flags: Any) -> dict[str, Any]:
        """Check and merge the files, then --set, then the flags that were given."""
        from leverbook.stage import convert_parameters, declared_parameters

        declared = declared_parameters(self.notebook(name))
        merged: dict[str, Any] = {}
        for file in self.parameter_files:
            values = convert(read_yaml(file), dict, file)
            filled = {k: v for k, v in values.items() if v is not None or k not in declared}
            merged |= convert_parameters(filled, declared, file)
        for setting in self.settings:
            key, equals, value = setting.partition("=")
            if not equals:
                raise InputError(f"--set {setting}: has no value; write NAME=VALUE.")
            merged |= convert_parameters({key.strip(): value}, declared, "--set")
        flags["out"] = self.out
        given = {k: v for k, v in flags.items() if v is not None and v is not False and v != ()}
        return merged | convert_parameters(given, declared, "the command line")

    def execute(self, name: str, folder: Path, parameters: Mapping[str, Any]) -> Path:
        """Run one notebook with `folder` as its `out`, and return the executed copy."""
        from leverbook.stage import run_notebook

        executed = folder / f"{name}.ipynb"
        given = {**parameters, "out": str(folder)}
        run_notebook(self.notebook(name), executed, given, self.notebooks)
        return executed

    def run(self, stage: str, parameters: Mapping[str, Any], then: str | None = None) -> int:
        """Run the notebook `stage` to its report, print the answer and return the exit code."""
        from leverbook.stage import run_stage

        return print_answer(run_stage(stage, parameters, self.notebooks, then))


def conclude(folder: Path, executed: list[Path]) -> int:
    """Write the report, print the answer and return the result's exit code."""
    from leverbook.stage import write_report

    write_report(executed, folder / "report.html")
    return print_answer(folder)


def print_answer(folder: Path) -> int:
    from leverbook.stage import answer_lines, warning_lines

    result = read_stored(folder / "result.json")
    for line in warning_lines(result):
        click.echo(line, err=True)
    click.echo("\n".join(answer_lines(result, folder / "report.html")))
    return result["exit_code"]


def stage_options(function: Callable[..., int]) -> Callable[..., int]:
    """Add the common options to a command, which receives them as its first argument."""

    @click.option("--out", metavar="DIR", help="Folder for the results [default: in outputs/].")
    @click.option("-f", "files", multiple=True, metavar="YAML", help="File of notebook parameters.")
    @click.option("--set", "sets", multiple=True, metavar="NAME=VALUE", help="Set one parameter.")
    @click.option("--notebooks", metavar="DIR", help="Run your edited copies of the notebooks.")
    @functools.wraps(function)
    def wrapper(
        out: str | None,
        files: tuple[str, ...],
        sets: tuple[str, ...],
        notebooks: str | None,
        **flags: Any,
    ) -> int:
        return function(StageOptions(out, files, sets, notebooks), **flags)

    return wrapper
