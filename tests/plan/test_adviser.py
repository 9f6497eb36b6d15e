import json
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest

from leverbook.adviser import Adviser
from leverbook.planning import consult
from leverbook.planning.layouts import Layout
from support.llm import chat_server
from support.plans import search_of

pytestmark = pytest.mark.slow

KEY = "sk-only-for-this-test"


@dataclass
class Pick:
    lever: str


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.mark.long
def test_an_answer_is_found_among_prose_and_the_budget_holds():
    replies = ['Hm, {a} or {"lever": "a"}?\n```json\n{"lever": "b"}\n```', "No idea.", '{"x": 1}']
    with chat_server(replies) as server:
        adviser = Adviser("openai/test", server.url, budget=3)
        answers = [adviser.ask("Choose.", {"levers": ["a", "b"]}, Pick) for _ in range(5)]
    assert answers == [Pick("b"), None, None, None, None]
    assert len(server.requests) == 3
    assert json.loads(server.requests[0]["messages"][1]["content"]) == {"levers": ["a", "b"]}
    assert ["not understood" in warning for warning in adviser.warnings] == [True, True]


@pytest.mark.parametrize("status", [401, 500])
def test_a_failing_service_is_asked_once_and_the_key_stays_out_of_the_warning(status):
    with chat_server([status]) as server:
        adviser = Adviser("openai/test", server.url)
        assert [adviser.ask("Choose.", {}, Pick) for _ in range(2)] == [None, None]
    (warning,) = adviser.warnings
    assert len(server.requests) == 1
    assert f"status {status}" in warning
    assert KEY not in warning


def test_without_litellm_the_warning_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "litellm", None)
    adviser = Adviser("openai/test")
    assert adviser.ask("Choose.", {}, Pick) is None
    assert "leverbook[llm]" in adviser.warnings[0]


@pytest.mark.long
def test_nothing_but_the_configured_endpoint_is_looked_up_or_contacted():
    script = """
import dataclasses, sys
def guard(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        print(host)
        if host != "127.0.0.1":
            raise OSError("stopped before it left this machine")
sys.addaudithook(guard)
from leverbook.adviser import Adviser
pick = dataclasses.make_dataclass("Pick", [("lever", str)])
assert Adviser("openai/test", sys.argv[1]).ask("Choose.", {}, pick)
"""
    env = {
        k: v
        for k, v in os.environ.items()
        if not k.startswith("LITELLM") and "proxy" not in k.lower()
    }
    with chat_server(['{"lever": "a"}']) as server:
        done = subprocess.run(
            [sys.executable, "-c", script, server.url], env=env, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) == {"127.0.0.1"}


@pytest.mark.long
def test_proposals_pass_the_same_checks_and_a_second_run_spends_nothing(tmp_path):
    proposals = [{"pp": 2, "last_layers": 13}, {"tp": 3}, {"mbs": 2}, {"run": "ls"}, {"zero": 0}]
    later = [{"recompute": "print(1)"}, {"tp": -1}, "tp=2"]
    replies = [json.dumps({"layouts": layouts}) for layouts in (proposals, later)]
    with chat_server(replies) as server:
        for _ in range(2):
            search = search_of(tmp_path, pins=["mbs=1"], memory_margin=0.2)
            adviser = Adviser("openai/test", server.url, budget=2)
            accepted, verdicts = consult(adviser, search, [Layout(zero=3)])
            assert accepted == [Layout(pp=2, last_layers=13)]
            causes = ["Fits", "divide the GPUs", "mbs is pinned", "unknown key", "Does not fit"]
            causes += ["recompute must be", "tp must be", "must be a mapping"]
            for cause, verdict in zip(causes, verdicts.verdict, strict=True):
                assert cause in verdict
    assert len(server.requests) == 2
    assert "mbs is pinned" in server.requests[1]["messages"][1]["content"]
