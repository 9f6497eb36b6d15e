from __future__ import annotations

import filecmp
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import click

from leverbook.errors import Exit, InputError
from leverbook.files import replacing, shipped, write_text

_LEFTOVERS = {"__pycache__", ".ipynb_checkpoints", "outputs"}


@click.command("init")
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(path_type=Path))
def command(folder: Path) -> int:
    """Copy the notebooks and parameters into DIR, and draft a site file there.

    No file that already exists is changed.
    """
    from leverbook.jobs import draft_site

    folder, copied, kept = folder.expanduser(), 0, []
    site = folder / "site.yaml"
    try:
        for name in _shipped_files():
            source, target = shipped(*name.parts), folder / name
            if not target.exists():
                with replacing(target) as scratch:
                    shutil.copyfile(source, scratch)
                copied += 1
            elif not filecmp.cmp(source, target, shallow=False):
                kept.append(target)
        if is_new := not site.exists():
            write_text(site, draft_site())
    except OSError as error:
        cause = os.strerror(error.errno or 0).lower()
        raise InputError(f"{folder}: cannot be written ({cause}); choose another.") from None
    click.echo(f"Copied {copied} files; `--notebooks {folder}` runs the copied notebooks.")
    for path in kept:
        click.echo(f"Kept your {path}, which differs from this release's.")
    click.echo(f"Drafted {site}; check it before you use it." if is_new else f"Kept your {site}.")
    return Exit.DONE


def _shipped_files() -> Iterator[Path]:
    for top in ("notebooks", "parameters"):
        for path in sorted(shipped(top).rglob("*")):
            name = path.relative_to(shipped())
            if path.is_file() and not _LEFTOVERS.intersection(name.parts):
                yield name
