"""Turning rocprofv3 and nsys on from inside a job. The tools need a GPU, so calls are recorded."""

from unittest import mock

import pytest

from leverbook.onnode import vendor_profilers
from leverbook.onnode.vendor_profilers import TOOLS, MarkedSteps, command_prefix


def test_command_lines():
    assert " ".join(command_prefix("rocprofv3", "/run")) == (
        "rocprofv3 --runtime-trace --selected-regions --output-format rocpd "
        "--output-directory /run --output-file %hostname%_%pid% --"
    )
    assert command_prefix("nsys", "/100%")[-1] == "--output=/100%%/%h_%p"


@pytest.mark.parametrize("tool", TOOLS)
def test_only_the_chosen_steps_are_recorded_and_each_is_marked(tool, monkeypatch):
    torch = mock.MagicMock()
    monkeypatch.setattr(vendor_profilers.ctypes, "CDLL", lambda name: torch.roctx)
    session = MarkedSteps(torch, tool, rank=3, steps=2)
    session.start()
    assert not torch.mock_calls
    for _ in range(3):
        session.step()
    session.stop()
    calls = [name.rpartition(".")[2] for name, _, _ in torch.mock_calls]
    on, off = ("start", "stop") if tool == "nsys" else ("roctxProfilerResume", "roctxProfilerPause")
    assert calls[0] == on and calls[-3:] == ["__exit__", "synchronize", off]
    torch.cuda.nvtx.range_push.assert_called_once_with("leverbook rank 3")
    started = [call.args[0] for call in torch.cuda.nvtx.range_start.mock_calls]
    assert started == ["ProfilerStep#1", "ProfilerStep#2"] and calls.count("range_end") == 2
