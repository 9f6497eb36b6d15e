"""Get at the nodes' BIOS settings in the way that the user allowed, and no other."""

from __future__ import annotations

import getpass
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from leverbook.errors import InputError
from leverbook.hardware import guarding
from leverbook.hardware.audit import ipmi
from leverbook.hardware.audit.bios import Bios
from leverbook.hardware.audit.redfish import (
    LoginRefused,
    Redfish,
    RedfishError,
    base_url,
    tls_context,
)

PASSWORD_VARIABLE = "BMC_PASSWORD"
# A new account takes a moment to reach the BMC's web server. More tries could lock it.
NEW_LOGIN_WAITS_S = (0, 2, 5)


@dataclass
class BiosReading:
    bioses: dict[str, Bios] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # Set when the temporary account is not known to be disabled: what to do by hand.
    left_enabled: str | None = None


def ask_password(user: str) -> str:
    """Return the password from the environment, or from a person if one is there."""
    if ":" in user:
        # Not repeated, since curl's habit puts a password there.
        raise InputError(f"--bmc-user takes a name alone; set {PASSWORD_VARIABLE}.")
    if password := os.environ.get(PASSWORD_VARIABLE):
        return password
    try:
        # A kernel puts its own prompt in getpass's place.
        if sys.stdin.isatty() or getpass.getpass.__module__ != "getpass":
            password = getpass.getpass(f"BMC password for {user}: ")
    except (EOFError, NotImplementedError):
        pass
    if not password:
        raise InputError(f"The BMC user '{user}' needs a password; set {PASSWORD_VARIABLE}.")
    return password


class Bmc:
    """A way to the BMCs. Making one checks the options and changes nothing."""

    def __init__(
        self,
        address: str | None = None,
        user: str | None = None,
        *,
        discover: bool = False,
        create_account: bool = False,
        ca_cert: str | None = None,
        insecure: bool = False,
    ) -> None:
        if bool(address) == discover:
            raise InputError("Say where the BMC is with either --bmc-host or --discover-bmc.")
        if bool(user) == create_account:
            raise InputError(
                "Log in to the BMC with either --bmc-user or --allow-account-creation."
            )
        if address:
            base_url(address.replace("{host}", "host"))
        self._tls = tls_context(ca_cert and os.path.expanduser(ca_cert), insecure)
        self._is_local = discover or create_account
        self._channel, found = ipmi.find_lan() if self._is_local else (0, "")
        self._address = address or found
        self._login = (user, ask_password(user)) if user else None

    def check(self, hosts: Sequence[str], *, on_this_machine: bool) -> None:
        """Refuse before any work if the address does not fit `hosts`, or no BMC answers."""
        if self._is_local and not on_this_machine:
            raise InputError(
                "--discover-bmc and --allow-account-creation reach only this machine's BMC; "
                "run them on the node without --site, or give --bmc-host and --bmc-user."
            )
        if len(hosts) > 1 and "{host}" not in self._address:
            raise InputError(
                f"--bmc-host {self._address}: is one BMC for {len(hosts)} nodes; "
                "write a pattern such as '{host}-bmc'."
            )
        errors = self._on_each(hosts, lambda _, redfish: redfish.greet())
        if hosts and len(errors) == len(hosts):
            raise InputError(errors[0])

    def read(self, hosts: Sequence[str]) -> BiosReading:
        """Read each host's BIOS. A BMC that fails becomes a warning."""
        reading = BiosReading()

        def read_one(host: str, redfish: Redfish) -> None:
            redfish.greet()
            if self._login:
                reading.bioses[host] = redfish.read_bios(*self._login)
            else:
                self._read_with_account(host, redfish, reading)

        reading.warnings += self._on_each(hosts, read_one)
        return reading

    def _on_each(self, hosts: Sequence[str], work: Callable[[str, Redfish], None]) -> list[str]:
        def attempt(host: str) -> str | None:
            try:
                work(host, Redfish(self._address.replace("{host}", host), self._tls))
            except RedfishError as error:
                return str(error)
            except ipmi.IpmiError as error:
                return f"No temporary BMC account was made: {error}; give --bmc-user."
            return None

        # Only the main thread receives signals, and an account has to be revoked on them.
        if len(hosts) == 1:
            return list(filter(None, [attempt(hosts[0])]))
        with ThreadPoolExecutor(16) as pool:
            return list(filter(None, pool.map(attempt, hosts)))

    def _read_with_account(self, host: str, redfish: Redfish, reading: BiosReading) -> None:
        with _one_audit_at_a_time():
            slot = ipmi.find_slot(self._channel)
            if slot.is_ours and slot.is_enabled():
                reading.warnings.append(
                    f"The BMC account '{ipmi.ACCOUNT}' in slot {slot.number} was already enabled, "
                    "so an earlier audit was killed before it could revoke it. Check the BMC's log."
                )
            try:
                with guarding.guard_running(watch, slot) as pipe, _signals(signal.SIG_IGN):
                    try:
                        with _signals(signal.default_int_handler):
                            reading.bioses[host] = _first_login(redfish, slot.grant(pipe))
                    finally:
                        reading.left_enabled = slot.revoke()
                        guarding.dismiss(pipe)
            except BaseException as error:
                # An account left open outranks whatever else went wrong.
                if not reading.left_enabled:
                    raise
                reading.warnings.append(f"The BIOS was not read: {str(error) or 'interrupted.'}")


def watch() -> None:
    """Be the guard of the account."""
    slot = guarding.detach(ipmi.Slot)
    for _ in guarding.until_abandoned():
        pass
    with _one_audit_at_a_time(), _signals(signal.SIG_IGN):
        slot.revoke()


def close_leftover_account() -> str | None:
    """Revoke the account after a notebook died, as its guard has no one to tell of a failure."""
    try:
        with _one_audit_at_a_time(), _signals(signal.SIG_IGN):
            slot = ipmi.find_slot(ipmi.find_lan()[0])
            return slot.revoke() if slot.is_ours and slot.is_enabled() is not False else None
    except (ipmi.IpmiError, InputError):
        return (
            f"The BMC does not answer, so its account '{ipmi.ACCOUNT}' may still be enabled. As "
            "root, find its slot with `ipmitool user list 1` and run `ipmitool user disable SLOT`."
        )


def _first_login(redfish: Redfish, password: str) -> Bios:
    for wait_s in NEW_LOGIN_WAITS_S:
        time.sleep(wait_s)
        try:
            return redfish.read_bios(ipmi.ACCOUNT, password)
        except LoginRefused:
            continue
    raise RedfishError(
        f"BMC {redfish.address}: it refused the temporary account; "
        "check that it is this machine's BMC, or give --bmc-user."
    )


def _one_audit_at_a_time() -> FileLock:
    """Two audits share the one slot, and either would revoke it under the other."""
    return FileLock(Path(tempfile.gettempdir(), f"leverbook-bmc-{os.getuid()}.lock"))


@contextmanager
def _signals(handler: Any) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    earlier = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in earlier.items():
            signal.signal(number, previous)
