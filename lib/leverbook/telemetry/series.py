"""What every source is read into."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
# A host, and a GPU's index there; the index is empty for the host itself.
Device = tuple[str, str]


class Identity(NamedTuple):
    """What a source says of a GPU besides its index. What it does not say is empty."""

    model: str = ""
    uuid: str = ""
    serial: str = ""
    # domain:bus:device, which the partitions of a card share.
    pci: str = ""
    # AMD's compute mode, such as CPX, and the partition's number on its card.
    partition_mode: str = ""
    partition: int = 0
    # The index is amd-smi's or rocm-smi's, which need not be the one that HIP gives a program.
    smi_order: bool = False


class Window(NamedTuple):
    """A stretch of time, in seconds since the epoch."""

    start_s: float
    end_s: float

    @property
    def seconds(self) -> float:
        return self.end_s - self.start_s

    def __str__(self) -> str:
        return f"{utc(self.start_s)} to {utc(self.end_s)} UTC"


@dataclass(frozen=True, eq=False)
class Series:
    """One sensor's samples, under our name for the metric and in our unit."""

    metric: str
    host: str
    # Empty for a metric of the whole host.
    gpu: str
    # Tells apart a device's series of one metric: an interface, a counter, a kernel.
    part: str
    times_s: Floats
    values: Floats
    # Where several names give one metric, the lowest is preferred.
    preference: int = 0
    identity: Identity = Identity()  # noqa: RUF009
    job: str = ""
    # The source wrote local times and did not say in which zone.
    zoneless: bool = False

    def take(self, rows: slice | NDArray) -> Series:
        return replace(self, times_s=self.times_s[rows], values=self.values[rows])


def utc(epoch_s: float) -> str:
    return f"{datetime.fromtimestamp(epoch_s, UTC):%Y-%m-%d %H:%M:%S}"


def without_port(address: str) -> str:
    return re.sub(r"^([^:]*|\[.*\]):\d+$", r"\1", address)


def short_host(address: str) -> str:
    """Drop the port and the domain, so that exporters and traces name a node alike."""
    host = without_port(address)
    return host if re.fullmatch(r"[\d.]+", host) else host.partition(".")[0]


def device_name(host: str, gpu: str) -> str:
    """Return what tables and sentences call a GPU, or its host if `gpu` is empty."""
    return f"{host} GPU {gpu}" if gpu else host


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts node2 before node10."""
    return [int(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"(\d{1,18})", name))]


def listing(names: list[str], limit: int = 4) -> str:
    """Join names for a sentence, counting those that do not fit."""
    if len(names) > limit:
        return f"{', '.join(names[:limit])} and {len(names) - limit:,} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
