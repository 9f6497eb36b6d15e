import pytest

from leverbook.hardware.partitions import commands, processes, restore, sweep
from support.amd_node import StandInNode


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Make a stand-in node, put it on PATH, and shorten the waits that suit real hardware."""
    monkeypatch.setattr(commands, "SETTLE_S", 0.02)
    monkeypatch.setattr(commands, "BUSY_RETRY_S", 0.01)
    monkeypatch.setattr(commands, "BUSY_PATIENCE_S", 0.02)
    monkeypatch.setattr(sweep, "BUSY_GRACE_S", 0)
    monkeypatch.setattr(restore, "HANDOVER_S", 0.1)
    monkeypatch.setattr(processes, "GRACE_S", 0.5)
    # Slow, and covered where the command line runs.
    monkeypatch.setattr(sweep.platform_capture, "save", lambda *_: None)
    made = []

    def make(**state):
        made.append(StandInNode(tmp_path / "a node's {folder}", **state))
        for name, value in made[-1].env.items():
            monkeypatch.setenv(name, value)
        return made[-1]

    yield make
    for stand_in_node in made:
        for process in stand_in_node.running():
            process.kill()
