import pytest

from leverbook import summarize
from leverbook.diagnosis import diagnose
from leverbook.hardware import chosen_gpu
from leverbook.recheck import judge
from leverbook.recheck.verdicts import Rederived, rederive
from support.traces import judged_claims, launched, planted, span, write

PLANTS = {
    "dataloader": ({"loader_ms": 60}, "data.py(31): decode"),
    "host_sync": ({"logging_ms": 12}, "aten::item at train.py(58): log_loss"),
    "host_dispatch": ({"dispatch_us": 1500}, "aten::mm"),
    "host_other": ({"python_ms": 70}, "train.py(63): save_checkpoint"),
    "transfer": ({"copy_ms": 15}, "Memcpy HtoD"),
    "communication": ({"ranks": 2, "all_reduce_ms": 12}, "all_reduce of 88.00 MiB"),
    "straggler": ({"ranks": 4, "logging_ms": 0, "late_ms": {1: 20}}, "across 4 ranks"),
    "compute": ({"gemm_efficiency": 0.5}, "aten::mm"),
    "memory_bandwidth": ({"memory_efficiency": 0.1}, "aten::gelu_backward"),
}


@pytest.mark.parametrize("kind", PLANTS)
def test_planted_bottleneck_is_blamed_and_located(tmp_path, kind):
    job, culprit = PLANTS[kind]
    claims = judged_claims(planted(tmp_path, **job))
    assert diagnose(claims.values()) == kind
    assert culprit in claims[kind]["evidence"][0]
    assert claims[kind]["best_speedup"] == pytest.approx(1 / (1 - claims[kind]["share"]))
    assert {claim["verdict"] for claim in claims.values()} == {"verified"}


@pytest.mark.parametrize("ranks", [1, 4])
def test_healthy_run_is_called_healthy(tmp_path, ranks):
    assert diagnose(judged_claims(planted(tmp_path, ranks=ranks)).values()) == "healthy"


@pytest.mark.parametrize(
    ("kind", "job", "cure"),
    [
        ("dataloader", {"loader_ms": 60}, {"loader_ms": 0}),
        ("dataloader", {"loader_ms": 20, "logging_ms": 1}, {"loader_ms": 0}),
        ("host_other", {"python_ms": 70}, {"python_ms": 0}),
        ("transfer", {"copy_ms": 15}, {"copy_ms": 0.001}),
        ("compute", {"gemm_efficiency": 0.5}, {"gemm_efficiency": 1}),
        # The host is nearly as slow as the GPU, so faster kernels win far less than their share.
        ("compute", {"gemm_efficiency": 0.5, "python_ms": 58}, {"gemm_efficiency": 1}),
        ("communication", {"ranks": 2, "all_reduce_ms": 12}, {"all_reduce_ms": 0.001}),
    ],
)
def test_replay_predicts_what_the_cure_really_saves(tmp_path, kind, job, cure):
    ill = summarize(planted(tmp_path / "ill", steps=8, **job) / "rank-0.json.gz")
    cured = summarize(planted(tmp_path / "cured", steps=8, **job | cure) / "rank-0.json.gz")
    path = ill.critical_path.set_index("kind")
    assert path["saving"][kind] == pytest.approx(1 - cured.step_ms / ill.step_ms, abs=0.03)
    assert path["path_ms"].sum() == pytest.approx(ill.step_ms, rel=0.03)


def test_a_sync_answers_for_no_more_than_it_waited(tmp_path):
    events = [
        *launched("a", 0, 10, 1000, 1),
        span("cuda_runtime", "cudaDeviceSynchronize", 10, 1000),
    ]
    events += launched("b", 4008, 4010, 1000, 2)
    claims = judged_claims(write(tmp_path / "t.json", events))
    assert claims["host_sync"]["share"] == pytest.approx(1000 / 5000)
    assert claims["host_other"]["share"] == pytest.approx(1998 / 5000)
    assert {claim["verdict"] for claim in claims.values()} == {"verified"}


def test_warm_up_is_shown_and_left_out(tmp_path):
    usual = summarize(planted(tmp_path / "a") / "rank-0.json.gz")
    warming = summarize(planted(tmp_path / "b", warm_up_ms=300) / "rank-0.json.gz")
    assert warming.steps["role"].tolist() == ["warm-up", "steady", "steady", "steady"]
    assert warming.step_ms == pytest.approx(usual.step_ms, rel=0.02)


def test_unknown_device_has_no_roofline_claim_until_it_is_named(tmp_path):
    folder = planted(tmp_path, gemm_efficiency=0.5, device_name="AMD Radeon Graphics")
    assert "compute" not in judged_claims(folder)
    for gpu in (chosen_gpu("mi300x", None, None), chosen_gpu(None, 668 / 0.7, 5.3)):
        claim = judged_claims(folder, gpu=gpu)["compute"]
        assert (claim["share"], claim["verdict"]) == (pytest.approx(0.47, abs=0.02), "verified")


def test_verdicts(tmp_path):
    again = Rederived({"dataloader": 0.30, "straggler": 0.1})
    again.caused_ns.update({0: 5, 1: 900})

    def verdict(kind, share, **more):
        return judge({"kind": kind, "share": share, **more}, again, 0.01)["verdict"]

    assert verdict("dataloader", 0.309) == "verified"
    assert verdict("dataloader", 0.311) == "refuted"
    assert verdict("straggler", 0.1, rank=1) == "verified"
    assert verdict("straggler", 0.1, rank=0) == "refuted"
    assert verdict("compute", 0.2) == "inconclusive"
    gone = {"rank": 0, "file": tmp_path / "gone.json", "peak": None}
    again = rederive({"traces": [gone], "peaks": [], "ops": {}, "comm_kernels": []})
    assert verdict("dataloader", 0.3) == "inconclusive"
    assert "gone.json" in again.obstacle
