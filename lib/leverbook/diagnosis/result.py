"""The fields of an analysis's `result.json`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from leverbook.diagnosis.advice import Advice, advise
from leverbook.diagnosis.claims import HEALTHY_BELOW, Claim, diagnose, rank_claims
from leverbook.diagnosis.coverage import MIN_MODELLED_SHARE, why_unknown
from leverbook.diagnosis.inputs import Inputs
from leverbook.diagnosis.traces import claim_basis, trace_claims
from leverbook.diagnosis.what_if import WhatIf
from leverbook.files import outputs_folder, plain
from leverbook.traces import (
    Recording,
    match_collectives,
    modelled_share,
    read_recording,
    sample_folder,
)


def analysis_result(
    inputs: Inputs,
    recording: Recording,
    claims: Iterable[Claim],
    advice: Sequence[Advice],
    comm_kernels: Sequence[str] = (),
    healthy_below: float = HEALTHY_BELOW,
    min_modelled_share: float = MIN_MODELLED_SHARE,
    failed_searches: Sequence[str] = (),
) -> dict[str, Any]:
    """Return what the traces give to `result.json`, with every finding still to be verified.

    `failed_searches` are the what-if's warnings. With any, the run is not called healthy.
    """
    unknown = why_unknown(recording, inputs.failure, min_modelled_share)
    stakes = {entry.pattern: entry.stake for entry in advice}
    result = {
        "path": inputs.path,
        "telemetry_source": inputs.telemetry,
        "is_sample": inputs.is_sample,
        "profiler": recording.shown[0].source.profiler if recording.shown else None,
        "diagnosis": None,
        "withheld": recording.withheld,
        "why_unknown": " ".join(filter(None, [unknown, *failed_searches])) or None,
        "run_failure": inputs.failure,
        "healthy_below": healthy_below,
        "modelled_share": modelled_share(recording),
        "foms": inputs.foms(recording),
        "advice": [entry.record() for entry in advice],
        "claims": [claim.record() for claim in rank_claims(claims)],
        "ranks": [
            {"rank": rank.rank, "host": rank.host, "file": rank.path, "timeline_ms": rank.timeline}
            for rank in recording.summaries
        ],
        "basis": claim_basis(recording, list(comm_kernels)) | {"stakes": stakes},
    }
    return result | {"diagnosis": diagnose_result(result)}


def diagnose_result(result: Mapping[str, Any]) -> str:
    """Return the diagnosis that a result's verdicts amount to."""
    return diagnose(
        result["claims"],
        result["withheld"],
        result.get("advice", []),
        result.get("why_unknown"),
        result.get("healthy_below", HEALTHY_BELOW),
    )


def sample_result() -> dict[str, Any]:
    """Return an analysis of the synthetic sample's traces, for the recheck."""
    recording = read_recording(folder := sample_folder())
    matched = match_collectives(recording)
    inputs, claims = (
        Inputs(str(folder), None, is_sample=True),
        trace_claims(recording, matched, False),
    )
    return plain(analysis_result(inputs, recording, claims, advise(WhatIf(recording, matched))))


def latest_analysis() -> Path | None:
    """Return the folder of the newest analysis under `outputs/`, if there is one."""
    results = outputs_folder().glob("analyze-*/result.json")
    newest = max(results, key=lambda path: path.stat().st_mtime, default=None)
    return newest.parent if newest else None
