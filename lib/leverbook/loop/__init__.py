"""The optimizer: levers, the picker, the decision rule and the ledger."""

from leverbook.loop.decision import decide

__all__ = ["decide"]
