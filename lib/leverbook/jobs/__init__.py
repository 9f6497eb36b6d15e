"""Run a workload on SLURM or this machine, and read the folder that it leaves."""

from leverbook.jobs.allocation import Allocation, NodeOutput, allocate
from leverbook.jobs.failures import Failure
from leverbook.jobs.holding import AllocationError
from leverbook.jobs.launching import batch_script, launch, unfinished_folder
from leverbook.jobs.runs import Run, is_run, read_run
from leverbook.jobs.scaling import scaled_workloads, scaling_kind, scaling_table
from leverbook.jobs.site import Site, load_site
from leverbook.jobs.survey import Survey
from leverbook.jobs.workload import Workload, example_workload, load_workload

__all__ = [
    "Allocation",
    "AllocationError",
    "Failure",
    "NodeOutput",
    "Run",
    "Site",
    "Survey",
    "Workload",
    "allocate",
    "batch_script",
    "example_workload",
    "is_run",
    "launch",
    "load_site",
    "load_workload",
    "read_run",
    "scaled_workloads",
    "scaling_kind",
    "scaling_table",
    "unfinished_folder",
]
