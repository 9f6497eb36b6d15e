"""Read the ranks' Python stacks, as faulthandler and py-spy print them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from leverbook.postmortem.loading import MAX_FRAMES
from leverbook.runs import Frame

MAX_STACK_FILE_BYTES = 16 * 2**20
STACK_HEAD = re.compile(
    r"\A\s*(Process \d+[ :]|(Current thread|Thread) 0x|Timeout \(|Stack \(most)"
)
_PROCESS = re.compile(r"Process (\d{1,9})(?: \(.*\) on (\S+)|:)")
_THREAD = re.compile(r"(Current thread|Thread|Stack) ")
_FAULTHANDLER = re.compile(r' +File "(?P<file>.*)", line (?P<line>\d{1,9}) in (?P<function>.*)')
_PY_SPY = re.compile(r" +(?P<function>\S+) \((?P<file>.*):(?P<line>\d{1,9})\)")
_COMMUNICATION = re.compile(r"distributed_c10d\.py|_functional_collectives\.py|rendezvous\.py")
_HELPER = re.compile(r"distributed/(elastic|run\.py|launch)|_utils/worker\.py|resource_tracker")

Stack = tuple[Frame, ...]


@dataclass
class ProcessStack:
    """The main thread of one process."""

    pid: int | None = None
    host: str | None = None
    frames: list[Frame] = field(default_factory=list)

    @property
    def is_helper(self) -> bool:
        """Whether it is a launcher or a loader's worker, and so no rank."""
        return any(_HELPER.search(f.file) or f.function == "start_processes" for f in self.frames)


def read_stacks(text: str) -> list[ProcessStack]:
    processes, is_settled, is_main = [ProcessStack()], False, False
    for line in text.splitlines():
        line = line[:2000]
        if found := _PROCESS.match(line):
            processes.append(ProcessStack(int(found[1]), found[2]))
            is_settled = is_main = False
        elif _THREAD.match(line):
            # py-spy names the main thread, and faulthandler prints it last.
            is_settled, is_main = is_settled or is_main, "MainThread" in line
            if not is_settled:
                processes[-1].frames = []
        elif not is_settled and (found := _FAULTHANDLER.match(line) or _PY_SPY.match(line)):
            processes[-1].frames.append(Frame(found["file"], int(found["line"]), found["function"]))
            del processes[-1].frames[MAX_FRAMES:]
    return [process for process in processes if process.frames]


def is_communicating(stack: Stack) -> bool:
    """Whether the rank is inside a call of torch.distributed."""
    return any(_COMMUNICATION.search(frame.file) for frame in stack[:3])


def group_stacks(stacks: Mapping[int, Stack]) -> list[tuple[list[int], Stack]]:
    """Return each distinct stack with its ranks, the rarest first."""
    ranks = defaultdict(list)
    for rank, stack in sorted(stacks.items()):
        ranks[stack].append(rank)
    return sorted(((group, stack) for stack, group in ranks.items()), key=lambda pair: len(pair[0]))
