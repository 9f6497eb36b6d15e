"""Made-up samples under Omnistat's names, for the embedded example, tests and benchmarks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np

from leverbook.telemetry.series import Floats

MATRIX_COUNTER = "SQ_INSTS_VALU_MFMA_MOPS_BF16"
VECTOR_COUNTER = "SQ_INSTS_VALU_FMA_F32"


class Exported(NamedTuple):
    """A series as an exporter names it."""

    labels: dict[str, str]
    times_s: Floats
    values: Floats


@dataclass
class SyntheticJob:
    """A job whose GPUs all hold the given levels. An array gives a level for each sample."""

    hosts: Sequence[str] = ("node01", "node02")
    gpus: int = 4
    job: str = "4242"
    model: str = "AMD Instinct MI300X"
    start_s: float = 1_767_225_600.0
    seconds: float = 120
    interval_s: float = 1.0
    utilization_pct: float | Floats = 96.0
    power_w: float | Floats = 600.0
    clock_mhz: float | Floats = 2000.0
    matrix_tflops: float | Floats = 400.0
    vector_tflops: float | Floats = 8.0
    hbm_read_gb_per_s: float | Floats = 1500.0
    # The standard deviation of each reading, as a part of its level.
    noise: float = 0.0
    _random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    @property
    def times_s(self) -> Floats:
        return self.start_s + self.interval_s * np.arange(round(self.seconds / self.interval_s) + 1)

    def series(self) -> Iterator[Exported]:
        times_s = self.times_s
        for host in self.hosts:
            for labels, values in self._of_host():
                yield Exported({**labels, "instance": host}, times_s, values)
            for card in range(self.gpus):
                for labels, values in self._of_gpu():
                    yield Exported({**labels, "instance": host, "card": str(card)}, times_s, values)

    def _of_host(self) -> Iterator[tuple[dict[str, str], Floats]]:
        yield _name("rmsjob_info", jobid=self.job, nodes=str(len(self.hosts))), self._steady(1)
        yield _name("omnistat_host_cpu_num_logical_cores"), self._steady(192)
        yield _name("omnistat_host_cpu_aggregate_core_utilization"), self._level(24).round(2)
        yield _name("omnistat_host_mem_total_bytes"), self._steady(2**40)
        yield _name("omnistat_host_mem_available_bytes"), self._steady(3 * 2**38)
        yield _name("omnistat_host_io_read_local_total_bytes"), self._total(self._level(2e7))
        yield _name("omnistat_host_io_write_local_total_bytes"), self._total(self._level(1e6))
        for way in ("rx", "tx"):
            name = _name(
                f"omnistat_network_{way}_bytes", device_class="infiniband", interface="ib0"
            )
            yield name, self._total(self._level(3e9))

    def _of_gpu(self) -> Iterator[tuple[dict[str, str], Floats]]:
        watts = self._level(self.power_w).round()
        yield _name("rocm_version_info", type=self.model), self._steady(1)
        yield (
            _name("rocm_utilization_percentage"),
            self._level(self.utilization_pct).round().clip(0, 100),
        )
        yield _name("rocm_average_socket_power_watts"), watts
        yield _name("rocm_energy_joules"), 5e8 + self._total(watts, decimals=3)
        yield _name("rocm_sclk_clock_mhz"), self._level(self.clock_mhz).round()
        yield _name("rocm_temperature_celsius", location="junction"), (30 + watts / 15).round()
        yield _name("rocm_vram_used_percentage"), self._steady(62.5)
        yield _name("rocm_vram_total_bytes"), self._steady(192 * 2**30)
        yield _name("rocm_throttle_events"), self._steady(0)
        yield _name("rocm_ras_umc_uncorrectable_count"), self._steady(0)
        for way in ("read", "write"):
            yield _name(f"rocm_xgmi_total_{way}_kilobytes"), self._total(self._level(2e10) / 1024)
        counts_per_s = {
            MATRIX_COUNTER: self.matrix_tflops * 1e12 / 512,
            VECTOR_COUNTER: self.vector_tflops * 1e12 / 128,
            "FETCH_SIZE": self.hbm_read_gb_per_s * 1e9 / 1024,
        }
        for counter, rate in counts_per_s.items():
            name = _name("omnistat_hardware_counter", source="gpu", name=counter)
            yield name, 1e9 + self._total(self._level(rate))

    def _steady(self, level: float) -> Floats:
        return np.full(len(self.times_s), float(level))

    def _level(self, level: float | Floats) -> Floats:
        return level * (1 + self.noise * self._random.standard_normal(len(self.times_s)))

    def _total(self, rates: Floats, decimals: int = 0) -> Floats:
        return np.r_[0, np.cumsum(rates[1:] * self.interval_s)].round(decimals)


def json_lines(series: Iterable[Exported]) -> Iterator[bytes]:
    """Write series as VictoriaMetrics exports them."""
    for labels, times_s, values in series:
        is_whole = (values == np.rint(values)).all()
        line = {
            "metric": labels,
            "values": (values.astype(np.int64) if is_whole else values).tolist(),
            "timestamps": np.rint(times_s * 1000).astype(np.int64).tolist(),
        }
        yield msgspec.json.encode(line) + b"\n"


def _name(metric: str, /, **labels: str) -> dict[str, str]:
    return {"__name__": metric, **labels}
