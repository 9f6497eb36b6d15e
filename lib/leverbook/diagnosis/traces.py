"""Turn a job's traces into claims, each with its evidence and a next step."""

from __future__ import annotations

from statistics import fmean
from typing import Any

import pandas as pd

from leverbook.diagnosis import wording
from leverbook.diagnosis.claims import Claim, rank_claims
from leverbook.diagnosis.rewording import reworded_claim
from leverbook.hardware import Gpu
from leverbook.traces import (
    IDLE_KINDS,
    Recording,
    collective_table,
    find_straggler,
    idle_table,
    is_pipeline_bound,
    launch_figures,
    path_table,
    roofline_table,
    waiting_shares,
)

EVIDENCE_ROWS = 3


def trace_claims(recording: Recording, matched: pd.DataFrame, replay: bool = True) -> list[Claim]:
    """Return a claim for each kind of time that the ranks lose; none if the verdict is withheld.

    With `replay`, each also gets the share of a step that removing its whole kind would save.
    """
    ranks = recording.judged
    if not ranks:
        return []
    shares = {
        kind: fmean([s.time_ms[kind] / s.window_ms for s in ranks]) for kind in ranks[0].time_ms
    }
    beyond = {
        side: fmean([s.excess_ms[side] / s.window_ms for s in ranks]) for side in ranks[0].excess_ms
    }
    waiting = waiting_shares(recording, matched).mean()
    idle, modelled = idle_table(recording), roofline_table(recording)
    claims = [
        *(
            _idle_claim(recording, kind, shares[kind], idle[idle["kind"] == kind])
            for kind in IDLE_KINDS
        ),
        _transfer_claim(recording, shares["transfer"]),
        _communication_claim(recording, matched, shares["communication"] - waiting),
        _straggler_claim(recording, matched, waiting),
        *(
            _roofline_claim(side, share, modelled[modelled["bound"] == side])
            for side, share in beyond.items()
        ),
    ]
    paths = path_table(recording) if replay else pd.DataFrame()
    savings = dict(zip(paths["kind"], paths["saving"], strict=True)) if len(paths) else {}
    # One rank's replay cannot tell its waiting from its transfers.
    if waiting > shares["communication"] / 10:
        savings.pop("communication", None)
    for claim in claims:
        claim.replayed_saving = savings.get(claim.kind)
    claims = [claim for claim in claims if claim.share and claim.share > 1e-9]
    return rank_claims(reworded_claim(claim, ranks[0].source) for claim in claims)


def claim_basis(recording: Recording, comm_kernels: list[str]) -> dict[str, Any]:
    """Return what the claims are about, for the recheck: files, peaks and modelled ops. No sums."""
    ranks = recording.judged
    peaks = list({repr(s.peak): s.peak for s in ranks if s.peak}.values())
    modelled = roofline_table(recording)
    return {
        "comm_kernels": comm_kernels,
        "ops": dict(zip(modelled["op"], modelled["family"], strict=True)),
        "peaks": [_attainable(peak) for peak in peaks],
        "traces": [
            {
                "rank": s.rank,
                "file": s.path,
                "gpu_id": s.source.gpu_id,
                "steps": s.source.steps,
                "peak": peaks.index(s.peak) if s.peak else None,
            }
            for s in ranks
        ],
    }


def _attainable(gpu: Gpu) -> dict[str, Any]:
    peaks = gpu.vector_tflops | gpu.matrix_tflops
    tflops = {dtype: peak * gpu.attainable_share(dtype) for dtype, peak in peaks.items()}
    return {"gpu": gpu.name, "tflops": tflops, "tb_per_s": gpu.attainable_tb_per_s}


def _where(op: str, frame: str) -> str:
    name = "the loader" if op == "leverbook::loader" else op.partition("#_")[0]
    return " at ".join(filter(None, [name, frame]))


def _idle_claim(recording: Recording, kind: str, share: float, rows: pd.DataFrame) -> Claim:
    named = rows[(rows["op"] != "") | (rows["frame"] != "")].head(EVIDENCE_ROWS)
    evidence = [f"{row.ms:,.2f} ms in {_where(row.op, row.frame)}" for row in named.itertuples()]
    finding, next_step = wording.idle(kind, rows, launch_figures(recording), recording.has_gpu)
    # Without host calls, only a marked loader explains idle time.
    doubt = kind != "dataloader" and recording.judged[0].source.lacks.get("launches")
    evidence = evidence or [f"{rows['ms'].sum():,.2f} ms outside any op or annotation"]
    details: dict[str, Any] = {"doubt": doubt} if doubt else {}
    first = recording.judged[0]
    lacks_ops = first.source.profiler == "PyTorch" and not first.has_host_ops
    if doubt or (kind == "host_other" and lacks_ops and not len(named)):
        details["is_unexplained"] = True
        finding = "No op was recorded, so the trace cannot show what the host does meanwhile."
        next_step = "Record again with `ProfilerActivity.CPU` among the activities."
        evidence = evidence if len(named) else [f"{rows['ms'].sum():,.2f} ms in all"]
    return Claim(kind, share, finding, next_step, evidence, details=details)


def _transfer_claim(recording: Recording, share: float) -> Claim:
    copies = pd.concat([s.work[s.work["kind"] == "transfer"] for s in recording.judged])
    top = (
        copies.groupby("kernel")[["kernel_ms", "launches"]].sum() / len(recording.judged)
    ).nlargest(EVIDENCE_ROWS, "kernel_ms")
    evidence = [f"{ms:,.2f} ms in {count:,.0f} × {name}" for name, ms, count in top.itertuples()]
    name = top.index[0] if len(top) else ""
    finding = f"Copies run with no kernel beside them, most of all {name}."
    return Claim("transfer", share, finding, wording.transfer(name), evidence)


def _communication_claim(recording: Recording, matched: pd.DataFrame, share: float) -> Claim:
    table = collective_table(recording, matched)
    if table.empty:
        return Claim("communication", None, "", "")
    evidence = [
        f"{row.total_ms:,.2f} ms in {row.calls:,.0f} × {row.collective}"
        + (f" of {row.mib:,.2f} MiB" if row.mib > 0 else "")
        + f", {row.overlap:.0%} of it under compute"
        for row in table.head(EVIDENCE_ROWS).itertuples()
        if row.total_ms > 0
    ]
    known = table[table["collective"] != "unknown"].groupby("collective")["total_ms"].sum()
    main = known.idxmax() if len(known) else ""
    hidden = table["hidden_ms"].sum() / max(table["total_ms"].sum(), 1e-9)
    subject = f"Collectives, chiefly {main}," if main else "Collectives"
    finding = f"{subject} hold up the step: compute hides {hidden:.0%} of their time."
    is_alone = not ((matched["match"] >= 0) | matched["in_pipeline"]).any()
    next_step = wording.communication(main, is_alone, recording.has_gpu)
    return Claim("communication", share, finding, next_step, evidence)


def _straggler_claim(recording: Recording, matched: pd.DataFrame, share: float) -> Claim:
    if not share:
        return Claim("straggler", None, "", "")
    paired = matched[matched["match"] >= 0]
    evidence = [
        f"{paired['wait_ns'].sum() / 1e6 / len(recording.judged):,.2f} ms of waiting a rank, in "
        f"{paired['match'].nunique():,} collectives matched across "
        f"{paired['rank'].nunique():,} ranks"
    ]
    late = find_straggler(recording, matched)
    if is_pipeline_bound(matched):
        waited_ms = matched["wait_ns"][matched["in_pipeline"]].sum() / 1e6 / len(recording.judged)
        evidence = [f"{waited_ms:,.2f} ms of waiting a rank in sends and receives"]
        if late is None:
            return Claim("straggler", share, *wording.BUBBLES, evidence, details={"pipeline": True})
    claim = Claim("straggler", share, *wording.straggler(recording, matched, late)[1:], evidence)
    if late:
        claim.rank, claim.host = late.rank, late.host
        claim.details = {"doing": late.kind, "whole_host": late.whole_host}
        claim.details |= {"companions": late.late_with, "pipeline": late.in_pipeline}
    return claim


def _roofline_claim(side: str, share: float, rows: pd.DataFrame) -> Claim:
    if rows.empty:
        return Claim(side, None, "", "")
    evidence = [
        f"{row.excess_ms:,.2f} ms in {row.op} ({row.shape}), at "
        + (f"{row.tflops_per_s:,.1f} TFLOP/s" if side == "compute" else f"{row.tb_per_s:,.2f} TB/s")
        + f", {row.efficiency:.0%} of what is attainable"
        for row in rows.nlargest(EVIDENCE_ROWS, "excess_ms").itertuples()
        if row.excess_ms > 0
    ]
    worst = rows.groupby(["op", "family", "dtype"])["excess_ms"].sum().idxmax()
    limit = "compute" if side == "compute" else "memory bandwidth"
    finding = f"Ops bound by {limit} run slower than the device can, most of all {worst[0]}."
    return Claim(side, share, finding, wording.roofline(side, *worst[1:]), evidence)
