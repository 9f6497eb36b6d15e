import json

import pytest

from leverbook import redaction
from leverbook.files import write_json, write_text
from leverbook.redaction import hide, hide_in_logs, hide_values, learn_secrets
from leverbook.schema import parse_yaml

SECRET = "Zq81xw7Kp2"


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(redaction, "_spellings", [])


@pytest.mark.parametrize(
    "entry",
    [
        f"env: {{COMET_API_KEY: {SECRET}}}",
        f"levers: [{{id: a, env: {{MY_SERVICE_TOKEN: {SECRET}}}}}]",
        f"settings: {{password: {SECRET}}}",
        f"command: bench --api-key {SECRET} --fast",
        f"command: bench --hf_token='{SECRET}'",
        f"command: [bench, --auth-token, {SECRET}]",
        f"command: env WANDB_API_KEY={SECRET} python train.py",
        f"url: https://me:{SECRET}@host/v1",
        f"url: https://host/data.tar?se=2027&sig={SECRET}",
        f"url: https://host/o?X-Amz-Signature={SECRET}&x=1",
        f"header: 'Authorization: Bearer {SECRET}00'",
    ],
)
def test_a_secret_is_learnt_wherever_it_enters(entry):
    parse_yaml(entry, "a file")
    assert SECRET not in hide(f"RuntimeError: {SECRET}00 was refused")


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("https://me:p@ss@host/a@b", "https://(secret)@host/a@b"),
        ("https://host/x?sig=S&se=1", "https://host/x?sig=(secret)&se=1"),
        ("bench --api-key K --n 3", "bench --api-key (secret) --n 3"),
        ("<p>DB_PASSWORD=abc</p>", "<p>DB_PASSWORD=(secret)</p>"),
    ],
)
def test_a_short_secret_is_hidden_beside_its_name(text, hidden):
    assert hide(text) == hidden == hide(hidden)


@pytest.mark.parametrize(
    "text",
    [
        "--moe-token-dispatcher-type alltoall --num-key-value-heads 8 --max-token 4096",
        "--sort-key length --pad-token <pad> sorted(rows, key=len)",
        'export COMET_API_KEY="$COMET_API_KEY"; run --api-key {key} --use-auth-token true',
        "HF_TOKEN_PATH=/run/token hf_trainer_example_with_a_long_name.py",
    ],
)
def test_ordinary_settings_are_left_alone(text):
    learn_secrets([text, {"moe_token_dispatcher_type": "alltoall", "key": "length"}])
    assert hide(text) == text


def test_files_stay_valid_and_a_job_can_still_be_given_the_value(tmp_path):
    awkward = 'a"b\\c<d>&1234'
    learn_secrets({"API_KEY": awkward})
    write_json(tmp_path / "a.json", {"said": [f"bad {awkward}"], "env": {"API_KEY": "x"}})
    assert json.loads((tmp_path / "a.json").read_text()) == {
        "said": ["bad (secret)"],
        "env": {"API_KEY": "(secret)"},
    }
    write_text(tmp_path / "request", awkward, keep_secrets=True)
    assert (tmp_path / "request").read_text() == awkward
    assert hide_values(["--token", "t", "--n", "1"]) == ["--token", "(secret)", "--n", "1"]


def test_logs_lose_the_secret_and_the_jobs_own_files_are_untouched(tmp_path):
    learn_secrets({"API_KEY": SECRET})
    for name in ("logs/rank-0.log", "ranks/0.jsonl", "checkpoints/config.json", "logs/empty.log"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("" if "empty" in name else f"a {SECRET} b {SECRET}")
    hide_in_logs(tmp_path)
    for name in ("logs/rank-0.log", "ranks/0.jsonl"):
        assert (tmp_path / name).read_text() == "a ********** b **********"
    assert SECRET in (tmp_path / "checkpoints" / "config.json").read_text()
