"""Traces for tests: built by hand, or simulated with something planted."""

import json

from leverbook import diagnosis, recheck, traces
from leverbook.files import plain
from leverbook.parallel import Executor
from leverbook.traces.synthetic import SyntheticJob, write_traces


def span(category, name, ts, dur, tid=1, pid=100, **args):
    event = {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid}
    return event | {"ts": ts, "dur": dur, "args": args}


def launched(name, at, ts, dur, correlation, stream=7, category="kernel", call="cudaLaunchKernel"):
    """A launch at `at`, and the GPU event that it starts."""
    return [
        span("cuda_runtime", call, at, 2, correlation=correlation),
        span(category, name, ts, dur, tid=stream, pid=0, correlation=correlation),
    ]


def write(path, events, **header):
    path.write_text(json.dumps({**header, "traceEvents": events}))
    return path


def planted(folder, **job):
    write_traces(SyntheticJob(**job), folder)
    return folder


def analyzed(source, verify=True, timed_step_s=None, **options):
    """Return the result that the two notebooks would write, and the replay behind it."""
    recording = traces.read_recording(source, executor=Executor("local", 1), **options)
    matched = traces.match_collectives(recording)
    what_if = diagnosis.WhatIf(recording, matched, timed_step_s)
    claims = diagnosis.trace_claims(recording, matched, replay=False)
    inputs = diagnosis.find_inputs(str(source), None)
    result = plain(diagnosis.analysis_result(inputs, recording, claims, diagnosis.advise(what_if)))
    assert not what_if.warnings
    if verify:
        again = recheck.rederive(result["basis"], Executor("local", 1))
        result["claims"] = [recheck.judge(claim, again, 0.01) for claim in result["claims"]]
        result["advice"] = [recheck.judge_advice(one, again, 0.01) for one in result["advice"]]
        result["diagnosis"] = diagnosis.diagnose_result(result)
    return result, what_if


def by_pattern(result):
    return {entry["pattern"]: entry for entry in result["advice"]}


def judged_claims(source, **options):
    """Analyze and recheck as the notebooks do; return the claims by kind, in their order."""
    recording = traces.read_recording(source, **options)
    claims = diagnosis.trace_claims(recording, traces.match_collectives(recording))
    basis = diagnosis.claim_basis(recording, list(options.get("comm_kernels", [])))
    again = recheck.rederive(plain(basis))
    return {claim.kind: recheck.judge(claim.record(), again, 0.01) for claim in claims}
