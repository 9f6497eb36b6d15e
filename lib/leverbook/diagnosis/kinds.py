"""The kinds of claim. Levers, reports and the diagnosis all read this one table."""

from __future__ import annotations

from typing import NamedTuple


class ClaimKind(NamedTuple):
    # What tables and charts call it.
    label: str
    # How a sentence names it, as in "40% of the time goes to ...".
    phrase: str


CLAIM_KINDS = {
    "dataloader": ClaimKind("Data loader", "waiting for the data loader"),
    "host_sync": ClaimKind("Blocking syncs", "blocking calls"),
    "host_dispatch": ClaimKind("Launch overhead", "launch overhead"),
    "host_other": ClaimKind("Other host work", "host work outside any op"),
    "transfer": ClaimKind("Copies", "copies"),
    "communication": ClaimKind("Communication", "communication"),
    "straggler": ClaimKind("Waiting for a rank", "waiting for other ranks"),
    "compute": ClaimKind("Slow compute", "compute-bound kernels running below their peak"),
    "memory_bandwidth": ClaimKind(
        "Slow memory access", "memory-bound kernels running below their peak"
    ),
    "throttling": ClaimKind("Throttling", "throttling"),
    "host_cpu": ClaimKind("Host CPU", "saturated CPUs"),
    "host_io": ClaimKind("Host I/O", "heavy I/O"),
    "hardware_errors": ClaimKind("Hardware errors", "hardware errors"),
}
