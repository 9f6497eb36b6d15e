"""The byte-level readers. They name samples and give them units, and never join, clip or sum."""

from leverbook.telemetry.series import Series
from leverbook.telemetry.sources.address import refuse_credentials
from leverbook.telemetry.sources.files import read_series
from leverbook.telemetry.sources.names import UNNAMED_HOST
from leverbook.telemetry.sources.saving import export_database, save_source, write_export

__all__ = [
    "UNNAMED_HOST",
    "Series",
    "export_database",
    "read_series",
    "refuse_credentials",
    "save_source",
    "write_export",
]
