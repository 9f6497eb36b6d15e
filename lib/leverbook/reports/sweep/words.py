"""Say what a sweep found, and what should make a reader careful."""

from __future__ import annotations

import math
from dataclasses import dataclass

from leverbook.hardware.partitions import Choice, Comparison, Sweep
from leverbook.reports.display import Tone, format_number

_ENDINGS = {
    "interrupted": "The sweep was interrupted; only the modes that had finished are compared.",
    "killed": "The sweep's kernel was killed; only the modes that had finished are compared.",
    "fault": "A fault in Leverbook ended the sweep; please report it, with measurements.json.",
}
# Below this, the partitions' start-up decides which of them ends first.
_SHORT_RUN_S = 10


@dataclass(frozen=True)
class Answer:
    title: str
    points: list[str]
    tone: Tone

    @property
    def summary(self) -> str:
        return "\n".join([self.title, *(f"  {point}" for point in self.points)])


def answer(sweep: Sweep, comparison: Comparison, choice: Choice) -> Answer:
    """Return the headline, which is also what the terminal shows."""
    card = sweep.card
    title = _verdict(sweep, comparison, choice)
    points = _against_entry_mode(sweep, comparison, choice)
    points += [_mode_line(row, comparison.unit) for row in comparison.modes.to_dict("records")]
    points += _beyond_limit(comparison, choice) + _advice(comparison, choice)
    is_whole = sweep.state == "finished" and not comparison.modes["status"].eq("unmeasured").any()
    tone: Tone = "good" if choice.best and is_whole else "warn"
    if sweep.not_restored:
        title, points, tone = sweep.not_restored, [title, *points], "bad"
    elif sweep.state == "planned":
        points.append(f"Card {card.address} was not touched; it is in {card.entry_mode}.")
        tone = "neutral" if sweep.planned_modes else "warn"
    else:
        points.append(f"Card {card.address} is back in {card.entry_mode}.")
    return Answer(f"Simulated. {title}" if sweep.node.simulated else title, points, tone)


def cautions(sweep: Sweep, comparison: Comparison, choice: Choice) -> list[str]:
    """Return the warnings of a sweep."""
    found = [*filter(None, [sweep.not_restored, _ENDINGS.get(sweep.state)]), *sweep.warnings]
    limit = choice.max_latency_ms
    for row in comparison.modes.itertuples():
        if row.status == "unmeasured" and sweep.state == "finished":
            found.append(f"{row.mode} is unmeasured, so it could not be compared.")
        elif row.status == "measured" and limit is not None:
            if math.isnan(row.latency_ms):
                found.append(f"{row.mode} has no latency to hold to the limit, so it is left out.")
            elif row.latency_low_ms <= limit < row.latency_high_ms:
                found.append(f"{row.mode}'s latency is too near the limit to be sure of its side.")
    seconds = comparison.partitions.groupby(["mode", "repeat"])["seconds"].agg(["min", "max"])
    uneven = seconds[(seconds["max"] > _SHORT_RUN_S) & (seconds["min"] < seconds["max"] / 2)]
    found += [
        f"In {mode}, one partition ended in under half the time of another, which then had the "
        "card to itself; the total may be too high."
        for mode in uneven.index.unique("mode")
    ]
    return found


def _verdict(sweep: Sweep, comparison: Comparison, choice: Choice) -> str:
    limit = choice.max_latency_ms
    within = "" if limit is None else f" within {limit:,g} ms"
    if sweep.state == "planned" and sweep.planned_modes:
        return f"Dry run: {_listed(sweep.planned_modes)} would be tried."
    if not comparison.totals:
        return "No mode was measured."
    if not choice.ranked:
        return f"No mode is known to stay{within}."
    if not choice.best:
        return f"No clear winner{within}: {_listed(choice.tied)} cannot be told apart."
    if len(choice.ranked) == 1:
        return f"{choice.best} is the only mode measured{within}."
    rates = comparison.modes.set_index("mode")["throughput"]
    gain = rates[choice.best] / rates[choice.ranked[1]] - 1
    return f"{choice.best} is best{within}: {gain:.1%} more throughput than {choice.ranked[1]}."


def _against_entry_mode(sweep: Sweep, comparison: Comparison, choice: Choice) -> list[str]:
    """Say what the winner gains over the card's present mode, and what that costs in latency."""
    now, name = sweep.card.entry_mode, sweep.card.name
    if not choice.best or now not in comparison.totals or len(comparison.totals) < 2:
        return []
    if choice.best == now:
        return [f"Leave the {name} in {now}."]
    figures = comparison.modes.set_index("mode")[["throughput", "latency_ms"]]
    rate, latency = figures.loc[choice.best] / figures.loc[now]
    price = "" if math.isnan(latency) else f", at {latency:.2g} times the latency"
    return [
        f"Switching the {name} from {now} to {choice.best} gives {abs(rate - 1):.1%} "
        f"{'more' if rate > 1 else 'less'} throughput{price}."
    ]


def _mode_line(row: dict, unit: str) -> str:
    if row["status"] == "planned":
        return f"{row['mode']} is planned."
    if row["status"] != "measured":
        return f"{row['mode']} is {row['status']}. {row['reason']}"
    line = f"{row['mode']}: {format_number(row['throughput'])} {unit}"
    if row["throughput_high"] > row["throughput_low"]:
        line += (
            f" ({format_number(row['throughput_low'])} to {format_number(row['throughput_high'])})"
        )
    if not math.isnan(row["latency_ms"]):
        line += f", worst latency {format_number(row['latency_ms'])} ms"
    return f"{line}."


def _beyond_limit(comparison: Comparison, choice: Choice) -> list[str]:
    if choice.max_latency_ms is None:
        return []
    slow = comparison.modes[comparison.modes["latency_ms"] > choice.max_latency_ms]["mode"].tolist()
    return [f"The latency limit rules out {_listed(slow)}."] if slow else []


def _advice(comparison: Comparison, choice: Choice) -> list[str]:
    if len(choice.tied) < 2:
        return []
    tied = comparison.modes.set_index("mode").loc[choice.tied]
    if (tied["repeats"] < 2).any():
        return ["One run has no interval; give --repeats 3 or more."]
    if tied["latency_ms"].isna().any() or tied["latency_ms"].nunique() == 1:
        return []
    return [f"Of {_listed(choice.tied)}, {tied['latency_ms'].idxmin()} had the lowest latency."]


def _listed(modes: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(modes[:-1]), modes[-1]]))
