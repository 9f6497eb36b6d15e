"""Is a node tuned as a profile wants? Asks Linux, and the BIOS through its BMC."""

from leverbook.hardware.audit.bmc import (
    PASSWORD_VARIABLE,
    BiosReading,
    Bmc,
    ask_password,
    close_leftover_account,
)
from leverbook.hardware.audit.profile import load_profile
from leverbook.hardware.audit.redfish import base_url
from leverbook.hardware.audit.verdicts import audit_exit_code, audit_nodes

__all__ = [
    "PASSWORD_VARIABLE",
    "BiosReading",
    "Bmc",
    "ask_password",
    "audit_exit_code",
    "audit_nodes",
    "base_url",
    "close_leftover_account",
    "load_profile",
]
