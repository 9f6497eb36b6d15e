"""Run one notebook through papermill, in this interpreter."""

from __future__ import annotations

import logging
import os
import re
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError

from leverbook.errors import InputError, storage_error
from leverbook.files import PathLike, writing
from leverbook.stage import launcher
from leverbook.stage._startup import hiding
from leverbook.stage.notebooks import read_notebook, save_executed

# Papermill loads these for remote paths and to format the injected cell.
with hiding("azure", "black", "boto3", "gcsfs", "github", "pyarrow.fs"):
    import papermill

# How long further signals wait for a notebook that is cancelling jobs or restoring a card.
CLEANUP_SECONDS = 60
_OS_ERROR = re.compile(r"\[Errno (\d+)\] [^:]*(?:: '(.*?)'.*)?")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class NotebookFault(RuntimeError):
    """A notebook failed for a reason other than its input. The message holds its traceback."""


class _Stopped(Exception):
    pass


class _Kernel:
    """A kernel that runs this interpreter and takes our signals as a KeyboardInterrupt.

    The notebook stops after the interrupted cell, unless that cell is tagged `handles-interrupt`
    and catches the exception: then it goes on to write its result.
    """

    def __init__(self, private_folder: str) -> None:
        self._private_folder = private_folder
        self._manager: AsyncKernelManager | None = None
        self._cell: Any = None
        self._interrupted_at: float | None = None
        self._goes_on = False

    def manager_class(self) -> type[AsyncKernelManager]:
        kernel = self

        class Manager(AsyncKernelManager):
            def __init__(self, **options: Any) -> None:
                super().__init__(
                    kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
                    # Not TCP, which the other users of a login node can reach.
                    transport="ipc",
                    ip=f"{kernel._private_folder}/k",
                    **options,
                )
                kernel._manager = self

            def format_kernel_cmd(self, extra_arguments: list[str] | None = None) -> list[str]:
                start = [sys.executable, "-P", launcher.__file__, "-f", self.connection_file]
                # IPython would write a profile under HOME, and dies where that is over quota.
                start.append(f"--ipython-dir={kernel._private_folder}")
                return [*start, "--HistoryManager.enabled=False", *(extra_arguments or [])]

            async def _async_interrupt_kernel(self) -> None:
                """Shutting down interrupts first, which only makes an idle kernel complain."""

        return Manager

    @property
    def was_interrupted(self) -> bool:
        return self._interrupted_at is not None

    def before_cell(self, cell: Any, cell_index: int) -> None:
        if self.was_interrupted and not self._goes_on:
            raise _Stopped
        self._cell = cell

    @contextmanager
    def receiving_signals(self) -> Iterator[None]:
        numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        wanted = [n for n in numbers if signal.getsignal(n) is not signal.SIG_IGN]
        earlier = {number: signal.signal(number, self._pass_on) for number in wanted}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def _pass_on(self, *_: Any) -> None:
        if self._interrupted_at is not None:
            if time.monotonic() - self._interrupted_at > CLEANUP_SECONDS:
                raise KeyboardInterrupt
            return
        self._interrupted_at = time.monotonic()
        pid = getattr(self._manager and self._manager.provisioner, "pid", None)
        if pid and self._cell is not None:
            self._goes_on = "handles-interrupt" in self._cell.metadata.get("tags", [])
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGINT)


class _Terminal:
    """Standard error, which may go away with the terminal while a notebook cleans up."""

    def write(self, text: str) -> None:
        with suppress(OSError):
            sys.stderr.write(text)
            sys.stderr.flush()

    def flush(self) -> None:
        pass


def run_notebook(
    source: Path, executed: Path, parameters: Mapping[str, Any], copies: PathLike | None
) -> None:
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    failure: BaseException | None = None
    told = {"notebook": source.absolute(), "copies": Path(copies).absolute() if copies else ""}
    # In hexadecimal after a letter, since the kernel reads its arguments as Python and templates.
    arguments = [f"--Leverbook.{k}=x{str(v).encode().hex()}" for k, v in told.items()]
    # A socket's path must be short, and TMPDIR on a cluster often is not.
    with tempfile.TemporaryDirectory(dir="/tmp") as private:
        kernel, scratch = _Kernel(private), Path(private, "executed.ipynb")
        try:
            with kernel.receiving_signals(), writing(scratch):
                papermill.execute_notebook(
                    _unformatted(source),
                    _unformatted(scratch),
                    parameters=dict(parameters),
                    kernel_name="python3",
                    kernel_manager_class=kernel.manager_class(),
                    extra_arguments=arguments,
                    on_cell_execute=kernel.before_cell,
                    progress_bar=False,
                    request_save_on_cell_execute=False,
                    autosave_cell_every=0,
                    stderr_file=_Terminal(),
                    start_timeout=300,
                )
        except papermill.PapermillExecutionError as error:
            failure = _explain(error, executed)
        except _Stopped:
            raise KeyboardInterrupt from None
        except DeadKernelError:
            # A scheduler or a shutdown signals every process, and the kernel dies of its own.
            if kernel.was_interrupted:
                raise KeyboardInterrupt from None
            raise NotebookFault(f"{source}: its kernel died, perhaps for lack of memory.") from None
        notebook = read_notebook(scratch)
    if not failure and any(
        cell["metadata"]["papermill"]["status"] != "completed" for cell in notebook["cells"]
    ):
        failure = KeyboardInterrupt()
    notebook["metadata"]["papermill"]["output_path"] = str(executed)
    # A refusal leaves the notebook of an earlier result as it is.
    if not isinstance(failure, InputError):
        save_executed(notebook, executed)
    if failure:
        raise failure


def _unformatted(path: Path) -> str:
    # Papermill fills braces in a path from the parameters.
    return str(path.absolute()).replace("{", "{{").replace("}", "}}")


def _explain(error: papermill.PapermillExecutionError, executed: Path) -> BaseException:
    if error.ename == "InputError" or "".join(error.traceback).startswith("InputError: "):
        return InputError(error.evalue)
    found = _OS_ERROR.fullmatch(error.evalue)
    if found and (accident := storage_error(int(found[1]), found[2] or executed.parent)):
        return accident
    if error.ename == "KeyboardInterrupt":
        return KeyboardInterrupt()
    return NotebookFault(_COLOUR.sub("", "\n".join([*error.traceback, f"See {executed}"])))
