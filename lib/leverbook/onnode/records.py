"""What a job writes down: JSON files, each rank's journal, and never a secret."""

from __future__ import annotations

import json
import os
import re
import signal
import socket
from typing import Any, Mapping, Sequence

HIDDEN = "(secret)"
# Not SIGUSR1 or SIGUSR2, which training scripts take as the order to save a checkpoint.
STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2 + 5) - 5

_SECRET_NAME = re.compile(
    r"(TOKEN|KEY|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|COOKIE|WEBHOOK|AUTHORIZATION"
    r"|(^|[_-])(PASS|AUTH|JWT|PAT|DSN)|_PWD|_HEADERS|CONNECTION_STRING)\d*($|[_-])",
    re.IGNORECASE,
)
# These words also name harmless things, as in --moe-token-dispatcher-type or sort_key.
_SURELY_SECRET_NAME = re.compile(
    r"SECRET|PASSW|PASSPHRASE|CREDENTIAL|COOKIE|WEBHOOK|AUTHORIZATION|CONNECTION.STRING"
    r"|(^|[_-])(PASS|PWD|AUTH|JWT|PAT|DSN)$|^-*TOKEN$"
    r"|(API|ACCESS|AUTH|PRIVATE|LICENSE|SESSION|BEARER|HF|HUB|WANDB).?(KEY|TOKEN)",
    re.IGNORECASE,
)
SECRET_VALUE = re.compile(
    r"""(?<=://)[^/\s"<>]+(?=@)"""
    r"|\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-|AKIA)(?=[a-z_-]*[A-Z\d])[\w-]{16,}"
    r"|(?i:(?<=[?&;_-]token=)|(?<=password=)|(?<=[?&;]sig=)|(?<=signature=)|(?<=credential=)"
    r"""|(?<=secret=)|(?<=[?&;]key=)|(?<=api_key=)|(?<=apikey=))(?![$({])[^&\s"'<>\\]+"""
    r"|(?<=Bearer )[\w.~+/=-]{12,}|-----BEGIN [A-Z ]*PRIVATE KEY[\s\S]*"
)
_SHELL_VALUE = re.compile(r"""(?<!\S)([\w-]+=|--[\w-]+ +(?!-))('[^'\n]*'|"[^"\n]*"|[^\s;]+)""")


def host_name() -> str:
    """Return this node's name as the scheduler knows it."""
    return os.environ.get("LEVERBOOK_HOST") or socket.gethostname()


def read_json(path: str) -> Any:
    with open(path, encoding="utf-8") as file:
        return json.load(file)


def write_json(path: str, value: Any) -> None:
    scratch = f"{path}.{os.getpid()}.part"
    with open(scratch, "w", encoding="utf-8") as file:
        json.dump(value, file)
    os.replace(scratch, path)


def note(run_folder: str, rank: object, event: str, **fields: Any) -> None:
    """Append one event to a rank's journal."""
    line = json.dumps({"event": event, **fields}, default=str) + "\n"
    with open(os.path.join(run_folder, "ranks", f"{rank}.jsonl"), "ab", buffering=0) as file:
        file.write(line.encode())


def is_secret(name: str, value: str) -> bool:
    """Say whether a variable, setting or flag with this name and value holds a secret."""
    if not value or value[0] == "$" or re.fullmatch(r"\{\w+\}|true|false", value, re.IGNORECASE):
        return False
    if re.search(r"[_-](PATH|FILE|DIR|SOCK)$", name, re.IGNORECASE):
        return False
    if _SURELY_SECRET_NAME.search(name) and _SECRET_NAME.search(name):
        return True
    if not _SECRET_NAME.search(name) or re.fullmatch(r"[\d.]{1,11}", value):
        return False
    return name.isupper() or (name.lower().endswith(("key", "token")) and not _is_word(value))


def _is_word(value: str) -> bool:
    return bool(re.fullmatch(r"[a-z_./]{1,20}|[<\[].*[>\]]", value))


def public_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return variables or settings with whatever looks like a secret hidden."""
    secrets = secrets_of(values)
    return {
        name: HIDDEN if is_secret(name, value) else value and _scrub(value, secrets)
        for name, value in sorted(values.items())
        if not name.startswith("BASH_FUNC_")
    }


def public_command(argv: Sequence[str], values: Mapping[str, Any]) -> list[str]:
    """Return a command without the secrets among `values` or after flags like `--api-key`."""
    secrets, shown = secrets_of(values), []
    for previous, word in zip(["", *argv], argv):
        name, equals, value = word.partition("=")
        follows_flag = previous.startswith("-") and "=" not in previous and word[:1] != "-"
        if follows_flag and is_secret(previous, word):
            shown.append(HIDDEN)
        elif equals and " " not in name and is_secret(name, value):
            shown.append(f"{name}={HIDDEN}")
        else:
            shown.append(_scrub(word, secrets))
    return shown


def public_script(text: str) -> str:
    """Return shell lines without the values that they give to secret variables and flags."""

    def hide(found: re.Match[str]) -> str:
        hidden = is_secret(found[1].rstrip("= "), found[2].strip("'\""))
        return f"{found[1]}'{HIDDEN}'" if hidden else found[0]

    return scrub(_SHELL_VALUE.sub(hide, text))


def scrub(text: str) -> str:
    """Return a piece of a log without the secrets of this process's environment."""
    return _scrub(text, secrets_of(os.environ))


def secrets_of(values: Mapping[str, Any]) -> list[str]:
    # A short value, such as "1", also occurs where it is no secret.
    return [v for name, v in values.items() if v and len(v) >= 8 and is_secret(name, v)]


def _scrub(text: str, secrets: Sequence[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return SECRET_VALUE.sub(HIDDEN, text)
