"""An optional language model that proposes what to try next. Its answers are only data."""

from leverbook.adviser.client import Adviser

__all__ = ["Adviser"]
