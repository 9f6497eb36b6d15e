from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

import click

from leverbook.errors import InputError
from leverbook.files import shipped


@click.command("lab", context_settings={"ignore_unknown_options": True})
@click.argument("jupyter_options", nargs=-1, type=click.UNPROCESSED)
def command(jupyter_options: tuple[str, ...]) -> NoReturn:
    """Open JupyterLab on the explore notebook.

    The notebook is copied to notebooks/ if it is not there. Options such as --no-browser and
    --port go to JupyterLab.
    """
    notebook = Path("notebooks", "explore.ipynb")
    if not notebook.exists():
        try:
            notebook.parent.mkdir(exist_ok=True)
            shutil.copyfile(shipped(*notebook.parts), notebook)
        except OSError as error:
            raise InputError(
                f"{notebook}: cannot be written ({error.strerror}); start in a folder of your own."
            ) from None
    # This environment's kernel, not one that the user has registered under the same name.
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"
    start = f"--LabApp.default_url=/lab/tree/{notebook}"
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", start, *jupyter_options])
