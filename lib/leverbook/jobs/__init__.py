"""Run a workload on SLURM or this machine, and read the folder that it leaves."""

from leverbook.jobs.allocation import Allocation, NodeOutput, allocate
from leverbook.jobs.bare_command import save_workload, workload_from_command
from leverbook.jobs.drafting import draft_site
from leverbook.jobs.foreground import command_workload, run_command
from leverbook.jobs.job_monitor import AllocationError
from leverbook.jobs.launching import batch_script, launch, unfinished_folder
from leverbook.jobs.node_probe import NodeProbe, site_limits
from leverbook.jobs.requests import placeholder_values, schedule, site_variables
from leverbook.jobs.scaling import scaled_workloads, scaling_kind, scaling_table
from leverbook.jobs.site import Site, load_site
from leverbook.jobs.standalone import standalone_script
from leverbook.jobs.this_process import measure_this_process
from leverbook.jobs.workload import Workload, example_workload, load_workload, stated_keys
from leverbook.runs import Failure, Run, is_run, read_run

# Its name in the first release.
Survey = NodeProbe

__all__ = [
    "Allocation",
    "AllocationError",
    "Failure",
    "NodeOutput",
    "NodeProbe",
    "Run",
    "Site",
    "Survey",
    "Workload",
    "allocate",
    "batch_script",
    "command_workload",
    "draft_site",
    "example_workload",
    "is_run",
    "launch",
    "load_site",
    "load_workload",
    "measure_this_process",
    "placeholder_values",
    "read_run",
    "run_command",
    "save_workload",
    "scaled_workloads",
    "scaling_kind",
    "scaling_table",
    "schedule",
    "site_limits",
    "site_variables",
    "standalone_script",
    "stated_keys",
    "unfinished_folder",
    "workload_from_command",
]
