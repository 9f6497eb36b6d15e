"""Is a node tuned as a profile wants? Asks Linux, and the BIOS through its BMC."""

from leverbook.hardware.audit.bmc import BiosReading, Bmc
from leverbook.hardware.audit.profile import load_profile
from leverbook.hardware.audit.verdicts import audit_exit_code, audit_nodes

__all__ = ["BiosReading", "Bmc", "audit_exit_code", "audit_nodes", "load_profile"]
