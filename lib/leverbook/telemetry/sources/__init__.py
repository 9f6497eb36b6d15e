"""The byte-level readers. They name samples and give them units, and never join, clip or sum."""

from leverbook.telemetry.series import Series
from leverbook.telemetry.sources.files import read_series
from leverbook.telemetry.sources.saving import save_source, write_export

__all__ = ["Series", "read_series", "save_source", "write_export"]
