"""Tell whether a command starts ranks by itself, from its words and the scripts that it runs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from leverbook.files import decode_text
from leverbook.onnode.request import TORCHRUN

Scope = Literal["rank", "node", "job"]

MAX_SCRIPT_BYTES = 1 << 20
MAX_SCRIPTS = 16
# How many ranks one start of each launcher accounts for: a node's, or the whole job's.
_LAUNCHERS: dict[str, Scope] = {
    **dict.fromkeys([*TORCHRUN, "accelerate", "accelerate.commands.launch"], "node"),
    **dict.fromkeys(["srun", "mpirun", "mpiexec", "horovodrun", "aprun", "jsrun"], "job"),
    **dict.fromkeys(["deepspeed", "deepspeed.launcher.runner"], "job"),
}
# These name a program without starting it.
_MENTIONS = {"echo", "printf", "which", "type", "command", "grep", "pkill", "pip", "pip3", "ml"}
_MENTIONS |= {"module", "cd", "mkdir", "ls", "cp", "rm", "install", "activate"}
_SHELLS = {"bash", "sh", "zsh", "dash", "ksh", "source", "."}
_SPAWNS = re.compile(r"\b(mp|multiprocessing)\.(spawn|start_processes)\(|\bnotebook_launcher\(")
_READS_RANK = re.compile(r"""(getenv\(|environ\.get\(|environ\[)["'](LOCAL_)?RANK["'](?!\] *= )""")


def launcher_scopes(words: Sequence[str], folder: Path) -> set[Scope]:
    """Return what the command's launchers start: the ranks of a node, or of the whole job."""
    return {scope for command in _commands(words, folder) for scope in _scopes(command, folder)}


def runs_shell(words: Sequence[str], folder: Path) -> bool:
    """Whether the command goes through a shell, which may start anything."""
    names = {os.path.basename(word) for word in _before_script(words)}
    return bool(names & _SHELLS) or len(list(_commands(words, folder))) > 1


def _commands(words: Sequence[str], folder: Path) -> Iterator[list[str]]:
    """Yield the command, then each command in the shell scripts that it leads to."""
    waiting, seen = [list(words)], set[Path]()
    while waiting:
        yield (command := waiting.pop())
        head = _before_script(command)
        for previous, word in zip(["", *head], head, strict=False):
            if re.fullmatch("-[a-z]*c", previous) and _SHELLS & set(map(os.path.basename, head)):
                waiting += _split(word) if re.search(r"\s", word) else []
            elif (path := _locate(word, folder)) and path not in seen and len(seen) < MAX_SCRIPTS:
                text = _text(path)
                is_named = os.path.basename(previous) in _SHELLS or path.suffix in (
                    ".sh",
                    ".sbatch",
                )
                if is_named or re.match(r"#!.*\b(ba|z|da|k)?sh\b", text):
                    seen.add(path)
                    waiting += _split(text)


def _scopes(command: list[str], folder: Path) -> Iterator[Scope]:
    head = _before_script(command)
    for index, word in enumerate(head):
        name = os.path.basename(word)
        if name == "accelerate" and head[index + 1 : index + 2] != ["launch"]:
            continue
        # Also the value of many a flag, and the name of many a folder.
        if name == "deepspeed" and index and (head[index - 1][:2] == "--" or word == head[-1]):
            continue
        if name in _LAUNCHERS:
            yield "node" if "--no_ssh" in head else _LAUNCHERS[name]
    if head and head[-1].endswith(".py") and (script := _locate(head[-1], folder)):
        text = _text(script)
        if _SPAWNS.search(text) and not _READS_RANK.search(text):
            yield "node"


def _before_script(words: Sequence[str]) -> list[str]:
    """Return the words up to the Python script or module. What follows is that program's own."""
    for index, word in enumerate(words):
        if os.path.basename(word) in _MENTIONS:
            return []
        if word.endswith(".py") or (
            index > 1 and words[index - 1] == "-m" and "python" in words[0]
        ):
            return list(words[: index + 1])
    return list(words)


def _split(script: str) -> list[list[str]]:
    """Cut shell text into commands and words, roughly: quotes and `=` only separate."""
    text = re.sub(r"(?m)(^|\s)#.*", "", script).replace("\\\n", " ")
    lines = (re.findall(r"""[^\s"'`()=]+""", line) for line in re.split(r"[\n;&|]", text))
    return [words for words in lines if words]


def _locate(word: str, folder: Path) -> Path | None:
    # In "$HERE/inner.sh", the variable most often holds the folder that the job starts in.
    path = folder / re.sub(r"^\$[{\w}]+/", "", word)
    return path if os.path.isfile(path) else None


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_SCRIPT_BYTES)
    except OSError:
        return ""
    return "" if data.startswith(b"\x7fELF") else decode_text(data).replace("\r\n", "\n")
