"""This machine's BMC through ipmitool: its address, and one temporary account on it."""

from __future__ import annotations

import ipaddress
import re
import secrets
import string
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from leverbook.errors import InputError
from leverbook.hardware.nodes.capture import pairs

# A name cannot be blanked again, so every audit uses the one slot that has this name.
ACCOUNT = "leverbook"
LAN_CHANNELS = (1, 8, 2)
TIMEOUT_S = 20
_ADMINISTRATOR, _CALLBACK, _NO_ACCESS = 4, 1, 15
_USER_ROW = re.compile(r"^(\d+)\s+(.*?)\s*(?:(?:true|false)\s+){3}\S", re.MULTILINE)


class IpmiError(Exception):
    pass


def _ipmitool(command: str, password: str | None = None, keep_open: tuple[int, ...] = ()) -> str:
    try:
        done = subprocess.run(
            ["ipmitool", *command.split()],
            input=f"{password}\n{password}\n" if password else "",
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_S,
            pass_fds=keep_open,
            # With no terminal it reads passwords from its input, and Ctrl-C does not reach it.
            start_new_session=True,
        )
    except OSError as error:
        raise IpmiError(f"ipmitool cannot be run ({error.strerror})") from None
    except subprocess.TimeoutExpired:
        raise IpmiError(f"`ipmitool {command}` gave no answer in {TIMEOUT_S} s") from None
    if done.returncode:
        # What it prints can repeat a password.
        detail = "" if password else f" ({' '.join(done.stderr.split()):.200})"
        raise IpmiError(f"`ipmitool {command}` failed{detail}")
    return done.stdout


def find_lan() -> tuple[int, str]:
    """Return the BMC's LAN channel and its address."""
    failures = []
    for channel in LAN_CHANNELS:
        try:
            text = pairs(_ipmitool(f"lan print {channel}")).get("IP Address", "")
            if not ipaddress.ip_address(text).is_unspecified:
                return channel, text
        except IpmiError as error:
            failures.append(str(error))
        except ValueError:
            continue
    cause = failures[0] if len(failures) == len(LAN_CHANNELS) else "no channel has an address"
    raise InputError(
        f"This machine's BMC was not found: {cause}; run as root outside a container, "
        "or give --bmc-host and --bmc-user."
    )


def parse_users(text: str) -> dict[int, str]:
    """Return each slot's name, which is empty for a free one."""
    rows = _USER_ROW.findall(text)
    return {int(slot): "" if name == "(Empty User)" else name for slot, name in rows}


def parse_enabled(text: str) -> bool | None:
    """Return None where the BMC does not say. `NO ACCESS` does not mean disabled."""
    return {"enabled": True, "disabled": False}.get(pairs(text).get("Enable Status", ""))


def _new_password() -> str:
    """Return 16 characters, IPMI's limit, of every class that a BMC's policy may ask for."""
    classes = [string.ascii_uppercase, string.ascii_lowercase, string.digits, "_-"]
    classes += [string.ascii_letters + string.digits] * 12
    return "".join(map(secrets.choice, classes))


@dataclass(frozen=True)
class Slot:
    channel: int
    number: int
    is_ours: bool

    def is_enabled(self) -> bool | None:
        try:
            return parse_enabled(_ipmitool(f"channel getaccess {self.channel} {self.number}"))
        except IpmiError:
            return None

    def grant(self, guard_pipe: int) -> str:
        """Enable the account, and return its password. The first failure stops it."""
        # Each command holds the pipe, or one in flight could undo the guard's revocation.
        change, password = partial(_ipmitool, keep_open=(guard_pipe,)), _new_password()
        if not self.is_ours:
            change(f"user set name {self.number} {ACCOUNT}")
        change(f"user set password {self.number}", password)
        change(f"user priv {self.number} {_ADMINISTRATOR} {self.channel}")
        change(f"user enable {self.number}")
        change(self._access("on", _ADMINISTRATOR))
        return password

    def revoke(self) -> str | None:
        """Take every step whichever fail. Unless it reads back disabled, say what to do."""
        # Access goes first, since some BMCs refuse to change it for a disabled user.
        for privilege in (_NO_ACCESS, _CALLBACK):
            with suppress(IpmiError):
                _ipmitool(self._access("off", privilege))
                break
        with suppress(IpmiError):
            _ipmitool(f"user disable {self.number}")
        with suppress(IpmiError):
            _ipmitool(f"user set password {self.number}", _new_password())
        if (enabled := self.is_enabled()) is False:
            return None
        commands = [
            self._access("off", _NO_ACCESS),
            f"user disable {self.number}",
            f"user set password {self.number}",
            f"channel getaccess {self.channel} {self.number}",
        ]
        return (
            f"The BMC account '{ACCOUNT}' in slot {self.number} "
            f"{'is still enabled' if enabled else 'could not be confirmed disabled'}. "
            "Revoke it by hand, as root:" + "".join(f"\n  ipmitool {line}" for line in commands)
        )

    def _access(self, switch: str, privilege: int) -> str:
        options = f"callin={switch} ipmi={switch} link={switch} privilege={privilege}"
        return f"channel setaccess {self.channel} {self.number} {options}"


def find_slot(channel: int) -> Slot:
    """Return our slot, or else a free one. Slots 1 and 2 are the maker's."""
    users = parse_users(_ipmitool(f"user list {channel}"))
    for wanted in (ACCOUNT, ""):
        for number, name in users.items():
            if name == wanted and number > 2:
                return Slot(channel, number, is_ours=name == ACCOUNT)
    raise IpmiError("the BMC has no free user slot")
