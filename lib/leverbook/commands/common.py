"""What the stage commands share: their common options, and running notebooks to a report."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from leverbook.errors import InputError
from leverbook.files import read_stored, shipped
from leverbook.schema import convert, read_yaml

MAX_PRINTED_WARNINGS = 8


@dataclass(frozen=True)
class StageOptions:
    """The options that every stage takes."""

    out: str | None
    parameter_files: tuple[str, ...]
    settings: tuple[str, ...]
    notebooks: str | None

    def notebook(self, name: str) -> Path:
        """Return the user's copy of a notebook if there is one, else ours."""
        if self.notebooks:
            folders = [Path(self.notebooks), Path(self.notebooks, "notebooks")]
            if not any(any(folder.glob("*.ipynb")) for folder in folders):
                raise InputError(
                    f"{self.notebooks}: holds no notebooks; `leverbook init DIR` copies them out."
                )
            for folder in folders:
                if (folder / f"{name}.ipynb").is_file():
                    return folder / f"{name}.ipynb"
        return shipped("notebooks", f"{name}.ipynb")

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
        if executed.exists() and executed.samefile(self.notebook(name)):
            raise InputError(f"{folder}: holds the notebooks themselves; choose another --out.")
        run_notebook(self.notebook(name), executed, {**parameters, "out": str(folder)})
        return executed

    def run(self, stage: str, parameters: Mapping[str, Any], then: str | None = None) -> int:
        """Run the notebook `stage`, and `then` on its folder; report; return the exit code."""
        from leverbook.stage import declared_parameters, stage_folder

        folder = stage_folder(stage, parameters.get("out"))
        was_empty = not any(folder.iterdir())
        try:
            executed = [self.execute(stage, folder, parameters)]
            if then:
                wanted = declared_parameters(self.notebook(then))
                shared = {name: value for name, value in parameters.items() if name in wanted}
                executed.append(self.execute(then, folder, shared))
        except InputError:
            # A refusal leaves nothing behind.
            if was_empty and [path.name for path in folder.iterdir()] == [f"{stage}.ipynb"]:
                (folder / f"{stage}.ipynb").unlink()
                with suppress(OSError):
                    folder.rmdir()
            raise
        return conclude(folder, executed)


def conclude(folder: Path, executed: list[Path]) -> int:
    """Write the report, print the answer and return the result's exit code."""
    from leverbook.stage import write_report

    write_report(executed, folder / "report.html")
    result = read_stored(folder / "result.json")
    warnings = result["warnings"]
    for warning in warnings[:MAX_PRINTED_WARNINGS]:
        click.echo(f"warning: {_printable(warning)}", err=True)
    if len(warnings) > MAX_PRINTED_WARNINGS:
        click.echo(f"{len(warnings) - MAX_PRINTED_WARNINGS} more are in result.json.", err=True)
    click.echo(_printable(result["summary"]))
    click.echo(f"Report: {folder / 'report.html'}")
    return result["exit_code"]


def _printable(text: str) -> str:
    """Keep control characters in users' text away from the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)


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
