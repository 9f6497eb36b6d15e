"""Collect a run's telemetry: with Omnistat where the site has it, else with our own sampler."""

from leverbook.jobs.collectors.delivery import collect
from leverbook.jobs.collectors.planning import sidecars

__all__ = ["collect", "sidecars"]
