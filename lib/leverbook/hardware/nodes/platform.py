"""The nodes that a run used, and what about them deserves an alert."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from leverbook.errors import InputError
from leverbook.files import PathLike, read_stored
from leverbook.hardware.nodes.capture import Capture
from leverbook.hardware.nodes.node import FACTS, Node, parse_node
from leverbook.schema import convert
from leverbook.text.hosts import collect_hosts

# Twins differ a little in the memory that firmware keeps; one missing DIMM of 48 is 2%.
MEMORY_TOLERANCE = 0.01
_COMPARED = [name for name, fact in FACTS.items() if fact.compared]


@dataclass(frozen=True)
class Platform:
    """Each node as the run found it, and as it left it. False when nothing was recorded."""

    nodes: list[Node] = field(default_factory=list)
    at_end: list[Node] = field(default_factory=list)
    # Sentences about captures that could not be read.
    problems: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.nodes)

    @property
    def hosts(self) -> str:
        """The nodes' names in short, such as `node[01-03]`."""
        return collect_hosts(node.host for node in self.nodes)

    def records(self) -> list[dict[str, Any]]:
        return [node.record() for node in self.nodes]

    def alerts(self) -> list[str]:
        """Say where nodes disagree, and what changed between the start and the end."""
        return [*dict.fromkeys(self.problems), *self._disagreements(), *self._changes()]

    def differences(
        self, other: Platform, names: tuple[str, str] = ("before", "after")
    ) -> list[str]:
        """Say how another run's nodes differ from these. Other hosts or more of them do not."""
        sentences = []
        for name in _COMPARED:
            ours, theirs = groups(self.nodes, name), groups(other.nodes, name)
            if ours and theirs and not _same_values(name, list(ours), list(theirs)):
                sentences.append(
                    f"{FACTS[name].label} differs between the runs: {' and '.join(ours)} "
                    f"({names[0]}), {' and '.join(theirs)} ({names[1]})."
                )
        return sentences

    def _disagreements(self) -> Iterator[str]:
        for name in _COMPARED:
            if len(found := groups(self.nodes, name)) > 1:
                sides = (f"{value} on {collect_hosts(hosts)}" for value, hosts in found.items())
                yield f"{FACTS[name].label} differs between nodes: {'; '.join(sides)}."

    def _changes(self) -> Iterator[str]:
        at_start = {node.host: node for node in self.nodes}
        for name in _COMPARED:
            changed: dict[tuple[str, str], list[str]] = {}
            for node in self.at_end:
                before, after = at_start[node.host].shown(name), node.shown(name)
                if before and after and not _same(name, before, after):
                    changed.setdefault((before, after), []).append(node.host)
            for (before, after), hosts in changed.items():
                yield (
                    f"{FACTS[name].label} changed during the run on {collect_hosts(hosts)}, "
                    f"from {before} to {after}."
                )


def groups(nodes: Sequence[Node], name: str) -> dict[str, list[str]]:
    """Return the hosts that have each known value of a fact, the rarest value first."""
    found: dict[str, list[str]] = {}
    for node in nodes:
        if (value := node.shown(name)) is not None:
            like = next((other for other in found if _same(name, other, value)), value)
            found.setdefault(like, []).append(node.host)
    return dict(sorted(found.items(), key=lambda item: len(item[1])))


def _same(name: str, one: str, other: str) -> bool:
    if name == "memory_gib":
        return abs(float(one) - float(other)) <= MEMORY_TOLERANCE * float(one)
    return one == other


def _same_values(name: str, ours: list[str], theirs: list[str]) -> bool:
    return all(
        any(_same(name, value, other) for other in others)
        for values, others in ((ours, theirs), (theirs, ours))
        for value in values
    )


def _parse(raw: dict[str, Any], source: str) -> Node:
    known = {part.name: raw.get(part.name) for part in fields(Capture)}
    return parse_node(convert(known, Capture, source))


def read_platform(folder: PathLike) -> Platform:
    """Read the captures in a run's `platform/`. One that is damaged becomes an alert."""
    found: dict[str, dict[str, Node]] = {"start": {}, "end": {}}
    problems = []
    for moment, nodes in found.items():
        for path in sorted(Path(folder, "platform").glob(f"[!.]*.{moment}.json")):
            try:
                raw = read_stored(path)
                # The workload may have another Python, or a container, than the capture had.
                software = path.with_name(
                    path.name.removesuffix(f"{moment}.json") + "software.json"
                )
                node = _parse(raw | (read_stored(software) if software.exists() else {}), str(path))
                nodes[node.host] = node
            except InputError as error:
                problems.append(str(error))
    first = found["end"] | found["start"]
    return Platform([first[h] for h in sorted(first)], list(found["end"].values()), problems)


def this_machine() -> Platform:
    """Record the machine that this process runs on."""
    from leverbook.onnode.platform_capture import capture

    return Platform([_parse(capture(), "this machine")])
