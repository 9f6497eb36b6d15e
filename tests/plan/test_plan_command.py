import pandas as pd
import pytest

from leverbook import project
from support import ROOT, leverbook, read_result
from support.browser import open_report

pytestmark = pytest.mark.slow

MODEL = """
num_layers: 24
hidden_size: 2048
num_attention_heads: 16
vocab_size: 32000
swiglu: true
num_experts: 8
seq_length: 2048
global_batch_size: 64
micro_batch_size: 1
tensor_model_parallel_size: 3
"""


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    model = folder / "<img src=x>.yaml"
    model.write_text(MODEL)
    (folder / "runs.csv").write_text("pp,ep,step_time_s,peak_mem_gb\n2,4,1.1,30\n1,8,0.9,36\n")
    done = leverbook(
        *("plan", model, "--gpu", "mi300x", "--gpus", 16, "--pin", "pp=2,4", "--pin", "cp=1"),
        *("--anchors", folder / "runs.csv", "--set", "finalists=3", "--out", folder / "out"),
    )
    assert done.returncode == 0, done.stderr
    return folder / "out"


def test_the_result_lists_anchored_layouts_best_first_with_projects_columns(planned):
    result = read_result(planned)
    layouts = pd.DataFrame(result["layouts"])
    assert layouts.step_time_s.is_monotonic_increasing
    assert layouts.fits.all() and layouts.anchored.all()
    assert set(layouts.pp) <= {2, 4}
    assert set(project(layouts).columns) - {"note"} <= set(layouts.columns)
    assert "tp × pp × cp must divide the GPUs" in result["warnings"][-1]
    assert len(list((planned / "export").iterdir())) == 5


def test_the_report_draws_every_chart_and_keeps_names_as_text(planned, browser):
    page = open_report(browser, planned / "report.html")
    assert page.locator(".lb-chart").count() == 5
    assert "Best for <img src=x> on 16 MI300X" in page.inner_text(".lb-headline")
    assert "anchored on 2 measurements" in page.inner_text(".lb-headline")
    assert "(secret)" not in page.content().split("<main")[1].split("</main>")[0]


@pytest.mark.long
def test_when_nothing_fits_the_example_parameters_say_so_and_exit_1(tmp_path):
    example = ROOT / "parameters" / "plan.yaml"
    done = leverbook("plan", "-f", example, "--gpus", 8, "--gpu", "A100", "--out", tmp_path)
    assert done.returncode == 1, done.stderr
    assert "No layout of mixtral-8x22b on 8 A100 is sure to fit" in done.stdout
    assert read_result(tmp_path)["layouts"] == []


@pytest.mark.long
def test_an_illegal_pin_is_refused_and_leaves_nothing(tmp_path):
    done = leverbook("plan", "llama3-8b", "--gpu", "H100", "--pin", "ep=2", "--out", tmp_path / "o")
    assert done.returncode == 2
    assert "ep must be 1 for a dense model" in done.stderr
    assert not (tmp_path / "o").exists()
