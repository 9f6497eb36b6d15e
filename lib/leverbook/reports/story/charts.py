"""The charts of a campaign."""

from __future__ import annotations

from typing import Any

import pandas as pd

from leverbook.diagnosis import CLAIM_KINDS
from leverbook.loop import (
    FOM_LABELS,
    Analysis,
    Decision,
    History,
    Trial,
    format_interval,
    format_ratio,
    screened_runs,
)
from leverbook.reports.charts import BAD, GOOD, MUTED, PALETTE, WARN, WIDTH, alt

_CROSS = "M-1,-0.7L-0.7,-1L0,-0.3L0.7,-1L1,-0.7L0.3,0L1,0.7L0.7,1L0,0.3L-0.7,1L-1,0.7L-0.3,0Z"
_LOOKS = {
    "original": (MUTED, "circle"),
    "accepted": (GOOD, "circle"),
    "rejected": (BAD, _CROSS),
    "inconclusive": (WARN, "diamond"),
    "dropped": (WARN, _CROSS),
    "provisional": (PALETTE[7], "circle"),
    "replaced": (PALETTE[2], "diamond"),
    "diagnostic": (PALETTE[4], "triangle-up"),
    "failed": (BAD, "triangle-down"),
    "confirmed": (PALETTE[0], "square"),
}
_SCREENED = {
    "timed": (PALETTE[0], "circle"),
    "out of memory": (BAD, _CROSS),
    "failed": (WARN, "triangle-down"),
}
_FACTOR = "format(datum.value, '.2~f') + '×'"
_CHARACTER_PX = 7
_SIDE_COLOURS = [MUTED, PALETTE[0]]


def progression_chart(levers: pd.DataFrame, confirmed: Decision | None) -> Any:
    """Draw each lever of `lever_table` against the original, and the best so far as a line."""
    if levers.empty:
        return None
    rows = [{"label": "original", "verdict": "original", "estimate": 1, "best": 1}]
    rows += levers.assign(label=levers.iteration.astype(str) + ". " + levers.lever).to_dict(
        "records"
    )
    if confirmed:
        ratios, measured = confirmed.ratios, format_interval(confirmed)
        rows.append(
            {"label": "fresh pairs", "verdict": "confirmed", "measured": measured, **ratios}
        )
    table = pd.DataFrame(rows).astype(dict.fromkeys(("estimate", "low", "high"), float))
    # A lever with no timing sits on the line, with its verdict written beside it.
    table["level"] = table.estimate.fillna(table.best)
    table["word"] = table.verdict.where(table.estimate.isna(), "")
    verdicts = list(dict.fromkeys(table.verdict))
    colours, shapes = zip(*(_LOOKS.get(v, (MUTED, "triangle-down")) for v in verdicts), strict=True)
    colour = alt.Color("verdict:N", scale=alt.Scale(domain=verdicts, range=colours), title=None)
    shape = alt.Shape("verdict:N", scale=alt.Scale(domain=verdicts, range=shapes), title=None)
    labels_fit = table.label.str.len().max() * _CHARACTER_PX <= WIDTH / len(table)
    axis = alt.Axis(labelAngle=0 if labels_fit else -30, labelLimit=170)
    base = alt.Chart(table).encode(
        x=alt.X("label:N", sort=list(table.label), title=None, axis=axis)
    )

    def height(column: str) -> Any:
        return alt.Y(
            f"{column}:Q",
            title="Speed over the original",
            scale=alt.Scale(zero=False, padding=20),
            axis=alt.Axis(labelExpr=_FACTOR, tickCount=6),
        )

    line = base.mark_line(color=MUTED, strokeDash=[4, 3]).encode(y=height("best"))
    bars = base.mark_rule(strokeWidth=2).encode(y=height("low"), y2="high:Q", color=colour)
    points = base.mark_point(filled=True, size=150, opacity=1).encode(
        y=height("level"),
        color=colour,
        shape=shape,
        tooltip=["label:N", "change:N", "verdict:N", "measured:N", "reason:N"],
    )
    words = base.mark_text(dy=-15).encode(y=height("level"), color=colour, text="word:N")
    return (line + bars + points + words).properties(width=WIDTH, height=300)


def pairs_chart(trial: Trial | None, names: tuple[str, str] = ("without", "with")) -> Any:
    """Draw both runs of each pair that counts."""
    if not trial:
        return None
    metric = trial.rule.metric
    table = pd.DataFrame(
        {"pair": number, "side": side, "value": run.foms[metric], "run": run.name}
        for number, pair in enumerate(trial.pairs, 1)
        for side, run in zip(names, (pair.control, pair.candidate), strict=True)
        if not pair.void and pair.gain(metric)
    )
    if table.empty:
        return None
    base = alt.Chart(table).encode(
        x=alt.X(
            "value:Q",
            title=FOM_LABELS[metric],
            scale=alt.Scale(zero=False, padding=20),
            axis=alt.Axis(tickCount=8),
        ),
        y=alt.Y("pair:O", title="Pair"),
    )
    points = base.mark_point(filled=True, size=110, opacity=1).encode(
        color=alt.Color("side:N", scale=alt.Scale(domain=names, range=_SIDE_COLOURS), title=None),
        tooltip=["run:N", alt.Tooltip("value:Q", format=",.5~r")],
    )
    links = base.mark_line(color=MUTED, strokeWidth=1).encode(detail="pair:O")
    return (links + points).properties(width=WIDTH, height=alt.Step(26))


def shift_chart(before: Analysis | None, after: Analysis | None) -> Any:
    """Draw the verified time at stake by kind, before and after a change."""
    if not (before and after) or before.problem or after.problem:
        return None
    sides = {
        side: {_label(kind): share for kind, share in found.shares().items() if share >= 0.005}
        for side, found in (("before", before), ("after", after))
    }
    kinds = list(sides["before"] | sides["after"])
    if not kinds:
        return None
    table = pd.DataFrame(
        {"kind": kind, "side": side, "share": shares.get(kind)}
        for side, shares in sides.items()
        for kind in kinds
    )
    colours = alt.Scale(domain=list(sides), range=_SIDE_COLOURS)
    return (
        alt.Chart(table)
        .mark_bar()
        .encode(
            x=alt.X(
                "share:Q",
                title="Share of the time that could be won back",
                axis=alt.Axis(format="%", tickCount=8),
            ),
            y=alt.Y("kind:N", sort=kinds, title=None),
            yOffset=alt.YOffset("side:N", sort=list(sides)),
            color=alt.Color("side:N", scale=colours, title=None),
            tooltip=["kind:N", "side:N", alt.Tooltip("share:Q", format=".1%")],
        )
        .properties(width=WIDTH, height=38 * len(kinds))
    )


def prediction_chart(history: History) -> Any:
    """Draw each lever's measured speed-up, with its interval, against the predicted one."""
    table = pd.DataFrame(
        {
            "lever": step.lever.id,
            "predicted": predicted,
            "measured": format_interval(step.decision),
            "verdict": "accepted" if step.is_accepted else "not accepted",
            **step.decision.ratios,
        }
        for step in history.iterations
        if step.decision and (predicted := step.pick.predicted_speedup)
    )
    if table.empty:
        return None
    ends = [0.95 * min(1, table.low.min()), 1.1 * max(table.high.max(), table.predicted.max())]
    scale = alt.Scale(type="log", domain=ends, nice=False)
    axis = alt.Axis(labelExpr=_FACTOR, values=_ticks(*ends))
    x = alt.X("predicted:Q", title="Predicted speed-up", scale=scale, axis=axis)

    def y(column: str) -> Any:
        return alt.Y(f"{column}:Q", title="Measured speed-up", scale=scale, axis=axis)

    colours = alt.Scale(domain=["accepted", "not accepted"], range=[GOOD, WARN])
    base = alt.Chart(table).encode(x=x, color=alt.Color("verdict:N", scale=colours, title=None))
    diagonal = alt.Chart(pd.DataFrame({"predicted": ends, "estimate": ends}))
    line = diagonal.mark_line(color=MUTED, strokeDash=[4, 3]).encode(x=x, y=y("estimate"))
    bars = base.mark_rule(strokeWidth=2).encode(y=y("low"), y2="high:Q")
    points = base.mark_point(filled=True, size=110, opacity=1).encode(
        y=y("estimate"), tooltip=["lever:N", alt.Tooltip("predicted:Q", format=".2f"), "measured:N"]
    )
    names = base.mark_text(align="left", dx=9).encode(y=y("estimate"), text="lever:N")
    return (line + bars + points + names).properties(width=WIDTH, height=300)


def search_chart(history: History) -> Any:
    """Draw the speed of each screening run against each of the searched settings."""
    runs = screened_runs(history)
    if not runs:
        return None
    lowest = min([1, *(run.speedup for run in runs if run.speedup)])
    table = pd.DataFrame(
        {
            "settings": ", ".join(f"{name}: {value}" for name, value in run.settings.items()),
            "level": run.speedup or 0.95 * lowest,
            "result": run.problem or format_ratio(run.speedup or 1),
            "run": "timed" if run.speedup else "out of memory" if run.out_of_memory else "failed",
            **{
                f"value{n}": run.settings.get(dimension.name) or "none"
                for n, dimension in enumerate(history.setup.search)
            },
        }
        for run in runs
    )
    kinds = [kind for kind in _SCREENED if kind in set(table.run)]
    colours, shapes = zip(*map(_SCREENED.__getitem__, kinds), strict=True)
    columns, panels = min(len(history.setup.search), 3), []
    for number, dimension in enumerate(history.setup.search):
        tried = set(table[f"value{number}"])
        order = [label for value in dimension.values if (label := value or "none") in tried]
        axis = alt.Axis(labelAngle=0, labelOverlap=True)
        panel = alt.Chart(table).mark_point(filled=True, size=70, opacity=0.8)
        panels.append(
            panel.encode(
                x=alt.X(f"value{number}:N", title=dimension.name, sort=order, axis=axis),
                y=alt.Y(
                    "level:Q",
                    title=None if number % columns else "Speed over the original",
                    scale=alt.Scale(zero=False, padding=12),
                    axis=alt.Axis(labelExpr=_FACTOR, tickCount=6),
                ),
                color=alt.Color("run:N", scale=alt.Scale(domain=kinds, range=colours), title=None),
                shape=alt.Shape("run:N", scale=alt.Scale(domain=kinds, range=shapes), title=None),
                tooltip=["settings:N", "result:N"],
            ).properties(width=WIDTH // columns - 50, height=220)
        )
    return alt.concat(*panels, columns=columns) if panels else None


def _ticks(low: float, high: float) -> list[float]:
    wide = [0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 32, 64]
    narrow = [round(0.5 + 0.1 * n, 1) for n in range(16)]
    return [tick for tick in (wide if high > 2 else narrow) if low <= tick <= high]


def _label(kind: str) -> str:
    return CLAIM_KINDS[kind].label if kind in CLAIM_KINDS else kind
