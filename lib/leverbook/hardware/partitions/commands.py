"""Run `amd-smi` and `rocminfo`. A card is named by its PCI address, and looked up at each use."""

from __future__ import annotations

import os
import re
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from leverbook.environment import users_environment
from leverbook.errors import InputError
from leverbook.hardware import amd_smi
from leverbook.hardware.amd_smi import AmdSmiError, Device, PartitionProfile
from leverbook.hardware.partitions.processes import interrupts_deferred
from leverbook.hardware.rocminfo import Agent, parse_agents

READ_TIMEOUT_S = 30
SET_TIMEOUT_S = 120
BUSY_RETRY_S = 2.0
BUSY_PATIENCE_S = 120.0
# Devices appear a second or two after a set, and a process is listed briefly after its end.
SETTLE_S = 10.0

MASKS = (
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "CUDA_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
)
# Refusals that come from amd-smi's front end or from sudo, and so name no status.
_UNNAMED_REFUSALS = {
    "NO_PERM": r"requires elevation|^sudo: a password|is not allowed to execute",
    "BAD_PARSER": r"invalid choice: .*choose from '?S'?, '?P'?, '?X",
    "NOT_SUPPORTED": r"invalid choice|Invalid accelerator configuration",
}
_DRIVER = "/sys/class/kfd"
_REFUSALS = {
    "NO_PERM": "it needs root; run as root, or pass --sudo",
    "BUSY": "the card stayed busy; stop what holds it, monitoring agents included",
    "SETTING_UNAVAILABLE": "the card's memory mode rules it out; see `amd-smi partition -m`",
    "NOT_SUPPORTED": "this card, driver or virtual machine does not support it",
    "BAD_PARSER": "it takes no mode's name, a fault of ROCm 6.4 on Debian 13; use another release",
}


class ModeError(RuntimeError):
    """A failure that can be expected of a card or a benchmark. It costs one mode."""


class SetRefusedError(ModeError):
    """amd-smi named a reason for not setting the mode."""


@dataclass(frozen=True)
class Node:
    """The commands that reach one machine's cards, and where sweeps of them keep order."""

    amd_smi: tuple[str, ...]
    rocminfo: tuple[str, ...]
    lock: str
    records: str
    sudo: bool = False
    simulated: bool = False

    def devices(self) -> list[Device]:
        return amd_smi.parse_devices(self._read("list"))

    def indices(self, card: str) -> list[int]:
        """Return amd-smi's present indices of a card's partitions, the one that can set first."""
        if indices := [device.index for device in self.devices() if device.card == card]:
            return indices
        raise AmdSmiError(f"it lists no card at {card}")

    def modes(self, card: str) -> tuple[str | None, str | None]:
        """Return a card's compute and memory modes."""
        listing = self._read("list")
        # `partition` is missing or prints only N/A before ROCm 6.4.
        for query in (("partition", "-c"), ("static", "--partition")):
            with suppress(AmdSmiError):
                devices = amd_smi.parse_devices(listing, self._read(*query))
                if mode := amd_smi.card_modes(devices).get(card):
                    memory = (d.memory_mode for d in devices if d.card == card)
                    return mode, next(filter(None, memory), None)
        return None, None

    def describe(self, card: str) -> Device | None:
        with suppress(AmdSmiError):
            index = self.indices(card)[0]
            text = self._read("static", "-g", str(index), "--asic", "--vram", "--bus")
            return next((d for d in amd_smi.parse_devices(text) if d.index == index), None)
        return None

    def profiles(self, card: str) -> list[PartitionProfile]:
        """Return the modes that a card offers: none if it takes a privilege that we lack."""
        with suppress(AmdSmiError):
            said = self._read("partition", "-a", "-g", str(self.indices(card)[0]), as_root=True)
            if "sudo: a password is required" in said:
                raise InputError(
                    "--sudo: sudo wants a password, and a restore cannot wait for one; allow "
                    f"{self.amd_smi[0]} with NOPASSWD, or run as root."
                )
            return amd_smi.parse_profiles(said)
        return []

    def processes(self, indices: list[int]) -> dict[int, str]:
        said, succeeded = _run((*self.amd_smi, "process", "--json"))
        if not succeeded:
            raise AmdSmiError(f"it failed: {amd_smi.output_tail(said)}")
        return amd_smi.parse_processes(said, indices)

    def power_w(self, index: int) -> float | None:
        for query in (("metric", "-g", str(index), "--power"), ("metric",)):
            with suppress(AmdSmiError):
                return amd_smi.parse_power_w(self._read(*query)).get(index)
        return None

    def agents(self, card: str) -> list[Agent]:
        """Return a card's partitions as the HSA runtime numbers them."""
        slot = card.partition(":")[2]
        agents = [agent for agent in parse_agents(_run(self.rocminfo)[0]) if agent.slot == slot]
        rows = [d for d in self.devices() if d.card and d.card.partition(":")[2] == slot]
        if all(row.card == card for row in rows):
            return agents
        # rocminfo prints no PCI domain, so the driver's node numbers tell such cards apart.
        owners = {row.kfd_node: row.card for row in rows}
        if None in owners or owners.keys() != {agent.kfd_node for agent in agents}:
            raise ModeError(
                f"cards in several PCI domains sit at {slot}, and the node numbers of amd-smi "
                "and rocminfo do not tell them apart"
            )
        return [agent for agent in agents if owners[agent.kfd_node] == card]

    def request_mode(self, card: str, mode: str, keep_open: tuple[int, ...] = ()) -> str:
        """Ask for a mode and return what amd-smi said, which proves nothing: read it back.

        The command inherits `keep_open`, so that a watcher of those knows when it has ended.
        """
        for _ in polling(BUSY_PATIENCE_S, BUSY_RETRY_S):
            try:
                target = str(self.indices(card)[0])
            except AmdSmiError:
                target = f"{card}.0"
            command = (*self._as_root(), "set", "-g", target, "--compute-partition", mode)
            with interrupts_deferred():
                said, _ = _run(command, SET_TIMEOUT_S, keep_open)
            unnamed = (
                name for name, text in _UNNAMED_REFUSALS.items() if re.search(text, said, re.M)
            )
            status = amd_smi.error_status(said) or next(unnamed, None)
            if status != "BUSY":
                break
        if status:
            reason = _REFUSALS.get(status, "see the kernel's log")
            if status == "NO_PERM" and self.sudo:
                reason = f"it needs root; allow {self.amd_smi[0]} in sudo with NOPASSWD"
            raise SetRefusedError(f"amd-smi refused to set {mode} ({status}): {reason}")
        return amd_smi.output_tail(said)

    def _as_root(self) -> tuple[str, ...]:
        return ("sudo", "-n", *self.amd_smi) if self.sudo else self.amd_smi

    def _read(self, *arguments: str, as_root: bool = False) -> str:
        return _run((*(self._as_root() if as_root else self.amd_smi), *arguments, "--json"))[0]


def real_node(sudo: bool = False) -> Node:
    """Return this machine."""
    tool = _find("amd-smi")
    if sudo and not shutil.which("sudo"):
        raise InputError("sudo is not on PATH; run as root and leave out --sudo.")
    # Every user can lock the driver's folder, whichever ROCm release they have loaded.
    lock = _DRIVER if os.path.isdir(_DRIVER) else os.path.dirname(tool)
    return Node((tool,), (_find("rocminfo"),), lock, str(records_folder()), sudo)


def records_folder() -> Path:
    """Return where entry modes are kept: by host, since a cluster's nodes share a home."""
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state, "leverbook", "cards", socket.gethostname()).absolute()


def unmasked_environment() -> dict[str, str]:
    """Return the user's environment without device masks, which shift the indices that we set."""
    return {name: value for name, value in users_environment().items() if name not in MASKS}


def polling(patience_s: float, interval_s: float = 0.5) -> Iterator[float]:
    """Yield the seconds waited so far, at intervals. The last time is after patience runs out."""
    started, waited_s = time.monotonic(), 0.0
    yield waited_s
    while waited_s < patience_s:
        time.sleep(min(interval_s, patience_s))
        waited_s = time.monotonic() - started
        yield waited_s


def _find(tool: str) -> str:
    if found := shutil.which(tool) or shutil.which(tool, path="/opt/rocm/bin"):
        return os.path.abspath(found)
    raise InputError(f"{tool} is not on PATH, so no card can be reached; use a node with ROCm.")


def _run(
    command: tuple[str, ...], timeout_s: float | None = None, keep_open: tuple[int, ...] = ()
) -> tuple[str, bool]:
    """Return all that a command printed, or why it printed nothing, and whether it exited 0."""
    timeout_s = timeout_s or READ_TIMEOUT_S
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            env=unmasked_environment(),
            pass_fds=keep_open,
            start_new_session=True,  # so that Ctrl-C cannot cut a set short
        )
    except OSError as error:
        return f"{command[0]} could not be started ({error.strerror})", False
    try:
        # Some builds ask before a set.
        return "\n".join(child.communicate("Y\n", timeout_s)), child.returncode == 0
    except subprocess.TimeoutExpired:
        return f"it did not answer within {timeout_s:g} s", False
    finally:
        if child.returncode is None:
            _abandon(child)


def _abandon(child: subprocess.Popen[str]) -> None:
    """End a command and all behind its wrapper, or a late set could undo the restore.

    The waits are short, as a command that is stuck in the driver never ends.
    """
    # sudo passes SIGTERM on to a command that we may not signal, and cannot pass on SIGKILL.
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(OSError):
            os.killpg(child.pid, number)
        with suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=1)
            return
