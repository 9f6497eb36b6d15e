"""Project memory and step time at any scale, and search for the best parallel layout."""

from leverbook.planning.anchors import anchor_errors, calibrate, load_anchors
from leverbook.planning.calibration import Calibration
from leverbook.planning.clusters import load_cluster
from leverbook.planning.exports import write_exports
from leverbook.planning.job import Job, define_job
from leverbook.planning.models import load_model
from leverbook.planning.projection import project
from leverbook.planning.proposals import consult
from leverbook.planning.search import Search

__all__ = [
    "Calibration",
    "Job",
    "Search",
    "anchor_errors",
    "calibrate",
    "consult",
    "define_job",
    "load_anchors",
    "load_cluster",
    "load_model",
    "project",
    "write_exports",
]
