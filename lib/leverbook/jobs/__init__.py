"""Run a workload on SLURM or this machine, and read the folder that it leaves."""

from leverbook.jobs.allocation import Allocation, NodeOutput, allocate
from leverbook.jobs.drafting import draft_site
from leverbook.jobs.job_monitor import AllocationError
from leverbook.jobs.launching import batch_script, launch, unfinished_folder
from leverbook.jobs.scaling import scaled_workloads, scaling_kind, scaling_table
from leverbook.jobs.site import Site, load_site
from leverbook.jobs.survey import Survey, site_limits
from leverbook.jobs.workload import Workload, example_workload, load_workload
from leverbook.runs import Failure, Run, is_run, read_run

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
    "draft_site",
    "example_workload",
    "is_run",
    "launch",
    "load_site",
    "load_workload",
    "read_run",
    "scaled_workloads",
    "scaling_kind",
    "scaling_table",
    "site_limits",
    "unfinished_folder",
]
