"""The first screen of an analysis: the answer, the changes and their prices."""

from __future__ import annotations

from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import Any

from leverbook.diagnosis import CLAIM_KINDS
from leverbook.reports.display import Tone, alert, format_number, prose
from leverbook.reports.findings.advice import advice_html, price
from leverbook.reports.findings.claims import label_of, stake_of
from leverbook.stage import show_html
from leverbook.telemetry import listing

Result = Mapping[str, Any]
Finding = Mapping[str, Any]

ON_TOP = 3
# Smaller advice is no answer, and smaller claims are not worth the first screen.
WORTH_A_HEADLINE, WORTH_MENTION = 0.05, 0.02
BADLY_DISTORTED = 0.3
# Kernels never quite reach their roofline, so these claims need not have a remedy.
_KERNEL_KINDS = ("compute", "memory_bandwidth")


def _claims(result: Result) -> list[Finding]:
    return [c for c in result["claims"] if c["verdict"] == "verified" and c["share"] is not None]


def _alerts(result: Result) -> list[Finding]:
    return [c for c in result["claims"] if c["verdict"] == "verified" and c["share"] is None]


def _advice(result: Result) -> list[Finding]:
    verified = [entry for entry in result.get("advice", []) if entry["verdict"] == "verified"]
    return sorted(verified, key=_can_wait)


def _can_wait(entry: Finding) -> bool:
    """A better recording comes first only where this one is badly distorted."""
    is_slight = not entry["changes_job"] and entry["share"] < BADLY_DISTORTED
    return bool(is_slight or entry["is_left_out"] or entry["after"])


def _is_advised(result: Result) -> bool:
    """Notebooks of the first release neither make advice nor verify it."""
    return "advice" in result and len(_advice(result)) == len(result["advice"])


def answer_sentence(result: Result) -> str:
    """Return an analysis in a sentence or two. It says so if it is of the sample."""
    judged, traced = len(result["basis"]["traces"]), len(result.get("ranks", []))
    scope = f" Only {judged:,} of the {traced:,} traces could be judged." * (0 < judged < traced)
    sample = "Synthetic sample, not your data. " * bool(result.get("is_sample"))
    return sample + "The run failed. " * bool(result.get("run_failure")) + _verdict(result) + scope


def _verdict(result: Result) -> str:
    diagnosis, advice = result["diagnosis"], _advice(result)
    if diagnosis == "withheld":
        return result.get("counters_summary") or f"No verdict: {result['withheld']}."
    if diagnosis == "unverified":
        return "No verdict: the main findings have not been verified."
    if diagnosis == "unknown":
        standing = (claim for claim in result["claims"] if claim["verdict"] != "refuted")
        idle = (c["share"] for c in standing if c.get("details", {}).get("is_unexplained"))
        if (share := sum(idle)) >= WORTH_A_HEADLINE:
            return _unexplained(share)
        return "No bottleneck was found, but too little is known to call this run healthy."
    if diagnosis == "healthy":
        return _without_a_bottleneck(result)
    late = next((_late(c) for c in _claims(result) if c.get("rank") is not None), None)
    if advice and advice[0]["share"] >= WORTH_A_HEADLINE:
        best = advice[0]
        waiting = f" The other ranks wait for {late}." * bool(late and best["rank"] is None)
        return _promise(best, result) + waiting
    claim = next((claim for claim in _claims(result) if claim["kind"] == diagnosis), None)
    if claim is None:
        return _promise(advice[0], result)
    if claim["source"] == "telemetry":
        return f"The GPUs are often idle: {claim['share']:.0%} of the time is at stake."
    if claim.get("details", {}).get("is_unexplained"):
        return _unexplained(claim["share"])
    cause = f"waiting for {late}" if diagnosis == "straggler" and late else None
    sentence = f"{claim['share']:.0%} of the time goes to {cause or CLAIM_KINDS[diagnosis].phrase}"
    if _is_advised(result) and diagnosis in _KERNEL_KINDS:
        sentence += f", but no known change would save {WORTH_A_HEADLINE:.0%}"
    return f"{sentence}." + f" The other ranks wait for {late}." * bool(late and not cause)


def _unexplained(share: float) -> str:
    return f"{share:.0%} of the time is idle, and the recording does not show why."


def _promise(best: Finding, result: Result) -> str:
    if not best["changes_job"]:
        cause = "start-up work" if best["pattern"] == "cold_start" else "the profiler's own cost"
        return f"{best['title']}: about {best['share']:.0%} of the time is {cause}."
    unit, ms = ("s", 1e3) if best["step_ms"] >= 1e4 else ("ms", 1)
    before, after = (format_number((best["step_ms"] - cut) / ms) for cut in (0, best["saving_ms"]))
    subject = "a step" if result["foms"].get("traced_step_time_s") else "the traced work"
    return f"{best['title']}: {subject} should drop from {before} to about {after} {unit}."


def _without_a_bottleneck(result: Result) -> str:
    is_traced = bool(result["basis"]["traces"])
    if alerts := _alerts(result):
        shown = f"shows {listing([CLAIM_KINDS[claim['kind']].phrase for claim in alerts])}"
        return (
            f"The trace shows no bottleneck, but telemetry {shown}."
            if is_traced
            else f"Telemetry {shown}."
        )
    if not is_traced:
        return "Telemetry raises no alert. Only a trace can say where the time goes."
    return "This run is healthy: " + (
        "only small gains are left." if _advice(result) else "there is nothing worth changing."
    )


def _late(claim: Finding) -> str:
    details = claim.get("details", {})
    if details.get("whole_host"):
        return f"host {claim['host']}"
    ranks = [str(rank) for rank in sorted([claim["rank"], *details.get("companions", [])])]
    return f"rank{'s' * (len(ranks) > 1)} {listing(ranks, 8)}"


def _subject(result: Result) -> str:
    if result.get("is_sample"):
        return "A simulated job with planted faults. Set `path` to analyze a trace of your own."
    if result.get("stage") == "run":
        return ""
    source = result.get("telemetry_source")
    if path := result.get("path"):
        profiler = result.get("profiler") or "PyTorch"
        recorded = f", recorded by {profiler}" * (profiler != "PyTorch")
        sampled = f", with telemetry from `{source}`" * bool(source)
        return f"Analysis of `{Path(*Path(path).parts[-2:])}`{recorded}{sampled}"
    return "Analysis of telemetry" + f" from `{source}`" * bool(source)


def _notes(result: Result) -> list[str]:
    """Return what the verdict rests on, and what limits it."""
    notes = []
    if failure := result.get("run_failure"):
        notes.append(f"{failure} For the cause, run `leverbook postmortem {result['path']}`.")
    if result["diagnosis"] == "withheld":
        told = (w.partition(f"{result['withheld']}. ")[2] for w in result.get("warnings", []))
        return notes + [remedy for remedy in told if remedy][:1]
    shown = {entry["kind"] for entry in _advice(result)[:1] if entry["share"] >= WORTH_A_HEADLINE}
    largest = _claims(result)[:1]
    if shown - {"straggler"} and largest and largest[0]["kind"] == "straggler":
        notes.append(
            f"Ranks also wait {largest[0]['share']:.0%} of the time. {largest[0]['finding']}"
        )
    # That a CPU has no roofline matters only where nothing else was found.
    is_cpu_only = bool(result.get("ranks")) and not any(r["timeline_ms"] for r in result["ranks"])
    is_moot = failure or (is_cpu_only and result["diagnosis"] != "unknown")
    if result.get("why_unknown") and not is_moot:
        notes.append(result["why_unknown"])
    elif (share := result.get("modelled_share")) is not None:
        notes.append(f"{share:.0%} of the kernel time has a FLOP or byte model.")
    if (more := len(_advice(result)) - ON_TOP) > 0:
        notes.append(f"{more} smaller change{'s are' if more > 1 else ' is'} listed below.")
    return notes


def _tone(result: Result) -> Tone:
    if result.get("run_failure"):
        return "bad"
    if result["diagnosis"] != "healthy":
        return "neutral" if result["diagnosis"] in CLAIM_KINDS else "warn"
    return "warn" if _alerts(result) else "good" if result["basis"]["traces"] else "neutral"


def _has_next_step(claim: Finding, result: Result) -> bool:
    """A claim's stock remedy adds nothing where the kernels have been searched for patterns."""
    if claim["source"] == "telemetry" or not _is_advised(result):
        return True
    return claim["kind"] not in _KERNEL_KINDS


def show_answer(result: Result) -> None:
    """Show the answer and the best verified advice, and apart from them what was refuted."""
    advice = _advice(result)[:ON_TOP]
    items = [advice_html(entry, on_top=True) for entry in advice]
    lines = [f"- {a['title']}: {price(a)}. {a['finding']} {a['change']}" for a in advice]
    # Where no change is known to help much, the largest losses are the next best thing to say.
    if not advice or advice[0]["share"] < WORTH_A_HEADLINE:
        advised = {entry["kind"] for entry in advice}
        losses = [
            c for c in _claims(result) if c["share"] >= WORTH_MENTION and c["kind"] not in advised
        ]
        for claim in losses[: ON_TOP - len(advice)]:
            remedy = f"<div>Next: {prose(claim['next_step'])}</div>" * _has_next_step(claim, result)
            items.append(f"<b>{escape(stake_of(claim))}</b> {prose(claim['finding'])}{remedy}")
            lines.append(f"- {stake_of(claim)} {claim['finding']}")
    answer, notes = answer_sentence(result), " ".join(_notes(result))
    subject = _subject(result)
    points = "".join(f"<li>{item}</li>" for item in items)
    show_html(
        f'<p class="lb-note">{prose(subject)}</p>'
        * bool(subject)
        + f'<div class="lb-headline lb-{_tone(result)}"><h2>{prose(answer)}</h2>'
        f"{f'<ul>{points}</ul>' * bool(points)}{f'<p>{prose(notes)}</p>' * bool(notes)}</div>",
        "\n".join(filter(None, [answer, *lines, notes])),
    )
    alert(
        *(f"{stake_of(c)} {c['finding']} Next: {c['next_step']}" for c in _alerts(result)),
        tone="bad",
    )
    statements = (result.get("telemetry") or {}).get("agreement", [])
    alert(*(said["sentence"] for said in statements if said["agrees"] is False))
    named = [(label_of(c), c) for c in result["claims"]]
    named += [(entry["title"], entry) for entry in result.get("advice", [])]
    refuted = (f"{name}. {one['recheck']}" for name, one in named if one["verdict"] == "refuted")
    alert(*(f"Refuted, so set aside: {sentence}" for sentence in refuted), tone="bad")
