"""What a site asks of a healthy node: the `health` section of its file."""

from __future__ import annotations

from dataclasses import dataclass, field

from leverbook.onnode.probe import MEASURES


@dataclass(frozen=True)
class Limits:
    """There are no default rates, since those depend on the hardware."""

    writable: list[str] = field(default_factory=list)
    readable: list[str] = field(default_factory=list)
    min_memory_gb_per_s: float | None = None  # of each NUMA node
    min_gpus: int | None = None
    max_launch_us: float | None = None
    min_gemm_tflops: float | None = None
    min_collective_gb_per_s: float | None = None
    startup_timeout_s: int = 30

    def of(self, check: str) -> float | None:
        return getattr(self, MEASURES[check].limit, None)

    def arguments(self) -> list[str]:
        """Return the probe's flags for these mounts and limits."""
        flags = [f"--writable={path}" for path in self.writable]
        flags += [f"--readable={path}" for path in self.readable]
        for check, measure in MEASURES.items():
            if (limit := self.of(check)) is not None:
                flags.append(f"--{measure.limit.replace('_', '-')}={limit}")
        return flags
