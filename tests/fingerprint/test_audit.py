import json

import pytest

from leverbook import InputError
from leverbook.hardware.audit import audit_exit_code, audit_nodes, load_profile
from leverbook.hardware.audit.bios import Bios, read_setting
from leverbook.hardware.nodes import Platform
from support.nodes import CPU, TUNED_KERNEL, mi300x, node, sysfs, with_governor

PROFILE = load_profile("instinct")
BIOS_KNOBS = ["boost", "power_profile", "apbdis", "df_cstates", "determinism", "smt", "nps"]
AMD = {"proc/cpuinfo": "vendor_id: AuthenticAMD\nmodel name: AMD EPYC 9575F"}
TUNED_BIOS = {"SysProfile": "PerfOptimized", "ApbDis": "Enabled", "DfCState": "Disabled"}
TUNED_BIOS |= {"DeterminismSlider": "PowerDeterminism"}


@pytest.fixture
def epyc(data):
    return sysfs(data, "cpu_epyc7451_2s") | TUNED_KERNEL


def dump(data, vendor):
    path = next((data / "hardware/redfish").glob(f"bios_{vendor}_*"))
    return json.loads(path.read_text())["Attributes"]


def audit(files, bios=None, clocks=None, profile=PROFILE, **parts):
    bioses = {"node01": Bios(bios)} if bios else {}
    platform = Platform([node(files, **parts)])
    return audit_nodes(platform, profile, bioses, {"node01": clocks or {}}).set_index("knob")


def spun(*cores, busy=1.0):
    return [{"khz": [str(int(mhz * 1000)) for mhz in core], "busy": busy} for core in cores]


@pytest.mark.parametrize(
    ("vendor", "texts", "values"),
    [
        (
            "dell",
            [
                "Enabled",
                "PerfPerWattOptimizedOs",
                "Disabled",
                None,
                "PowerDeterminism",
                "Enabled",
                "1",
            ],
            ["on", "efficiency", "0", None, "power", "on", "1"],
        ),
        (
            "hpe",
            [
                "Enabled",
                "GeneralPowerEfficientCompute",
                "Auto",
                "Auto",
                "PowerDeterministic",
                "Enabled",
                "Auto",
            ],
            ["on", "efficiency", None, None, None, "on", None],
        ),
        (
            "lenovo",
            ["Enabled", "Efficiency_FavorPerformance", None, None, None, "Enabled", None],
            ["on", "efficiency", None, None, None, "on", None],
        ),
        (
            "supermicro",
            ["Enable", None, None, None, None, "Enable", None],
            ["on", None, None, None, None, "on", None],
        ),
        ("quanta", [None] * 7, [None] * 7),
    ],
)
def test_real_dumps_resolve_every_knob_that_they_hold(data, vendor, texts, values):
    settings = [read_setting(PROFILE.knobs[knob], Bios(dump(data, vendor))) for knob in BIOS_KNOBS]
    assert [setting.text for setting in settings] == texts
    assert [setting.value for setting in settings] == values


@pytest.mark.parametrize(
    ("knob", "attributes", "value"),
    [
        ("apbdis", {"CbsCmnApbdis": "CbsCmnApbdis1"}, "1"),
        ("apbdis", {"APBDIS": 1}, "1"),
        ("apbdis", {"APBDIS": "-1"}, None),
        ("apbdis", {"InfinityFabricPstate": "P0"}, "1"),
        ("df_cstates", {"Processors.DFC_States": "disabled"}, "off"),
        ("df_cstates", {"DFCstates_00A1": "Disabled", "DFCstates_00A2": "Enabled"}, None),
        ("power_profile", {"SysProfile": "NotHighPerformance"}, None),
        ("boost", {"ProcAMDBoostControl": "Enabled", "SevBoost": "Enabled"}, None),
        ("determinism", {"PerformanceDeterminism": "PowerDeterministic"}, "power"),
        ("determinism", {"DeterminismSlider": "PerformanceDeterminism"}, "performance"),
        ("nps", {"NumaMemoryDomainsPerSocket": "TwoMemoryDomainsPerSocket"}, "2"),
    ],
)
def test_names_and_values_match_whole(knob, attributes, value):
    assert read_setting(PROFILE.knobs[knob], Bios(attributes)).value == value


def test_exit_codes_rank_wrong_over_unresolved(epyc):
    assert audit_exit_code(audit(epyc, TUNED_BIOS)) == 0
    assert audit_exit_code(audit(epyc, TUNED_BIOS), incomplete=True) == 2
    assert audit_exit_code(audit(epyc)) == 2
    assert audit_exit_code(audit(epyc, profile=load_profile("os"))) == 0
    wrong = audit(with_governor(epyc, "powersave"))
    assert audit_exit_code(wrong) == audit_exit_code(wrong, incomplete=True) == 1
    assert list(wrong.index[wrong.verdict == "fail"]) == ["governor"]
    assert "cpupower" in wrong.remedy["governor"]


def test_linux_resolves_auto_and_outranks_the_bios(data, epyc):
    found = audit(epyc | {f"{CPU}/cpufreq/boost": "0"}, dump(data, "hpe"))
    columns = ["bios_value", "effective", "layer", "verdict"]
    assert list(found.loc["boost", columns]) == ["Enabled", "off", "kernel", "fail"]
    assert list(found.loc["nps", columns]) == ["Auto", "4", "kernel", "pass"]
    assert list(found.loc["smt", columns]) == ["Enabled", "on", "kernel", "recorded"]
    assert list(found.loc["power_profile", columns][1:]) == ["efficiency", "BIOS", "fail"]
    assert found.verdict["determinism"] == found.verdict["df_cstates"] == "unknown"
    assert "DeterminismControl is Auto" in found.note["determinism"]


def test_l3_domains_do_not_pass_for_nps(epyc):
    found = audit(epyc, {"CcxAsNumaDomain": "Enabled", "NumaNodesPerSocket": "1"})
    assert list(found.loc["nps", ["effective", "layer"]]) == ["1", "BIOS"]


def test_an_intel_host_is_not_judged_as_an_epyc(data):
    files = TUNED_KERNEL | {"proc/cpuinfo": "vendor_id: GenuineIntel"} | mi300x("0000:05:00.0")
    found = audit(files, dump(data, "supermicro"))
    assert set(found.verdict[["apbdis", "df_cstates", "determinism", "nps"]]) == {"not applicable"}
    assert list(found.verdict[["boost", "intel_iommu", "gpu_link"]]) == ["pass", "fail", "pass"]


def test_advice_for_gpu_hosts(epyc):
    files = epyc | mi300x("0000:05:00.0") | mi300x("0000:06:00.0", current_link_width=8)
    found = audit(files, variables={"ROCM_VERSION": "6.10.1"})
    assert list(found.index[found.verdict == "fail"]) == [
        "gpu_link",
        "hsa_override_cpu_affinity_debug",
    ]
    assert found.layer["hip_force_dev_kernarg"] == "ROCm's default"
    assert (
        audit(files, variables={"ROCM_VERSION": "6.1"}).verdict["hip_force_dev_kernarg"] == "fail"
    )
    apu = audit(files, profile=load_profile("mi300a"))
    assert list(apu.verdict[["iommu", "gpu_link"]]) == ["fail", "recorded"]


def test_a_clock_above_base_proves_boost():
    clocks = {"scaling_driver": "acpi-cpufreq", "cpuinfo_max_freq": "2300000"}
    found = audit(AMD, clocks=clocks | {"alone": spun([2893.3, 2893.7, 2894.2, 2893.1])})
    assert list(found.loc["boost", ["effective", "layer"]]) == ["on", "measurement"]
    assert found.effective["clock"] == "2,894 MHz"
    assert (
        audit(AMD, clocks=clocks | {"alone": spun([2295.1, 2299.9])}).verdict["boost"] == "unknown"
    )


@pytest.mark.parametrize(
    "clocks",
    [
        {"error": "a core could not be loaded (Invalid argument)"},
        {"alone": spun([3900.1, 3900.7], busy=0.5)},
        {"alone": spun([3900, 3900, 3900])},
        {"alone": [{"khz": ["3900100", ""], "busy": 1}]},
    ],
)
def test_a_doubtful_clock_is_unknown(clocks):
    found = audit(AMD, clocks=clocks | {"nominal_freq": "3300"})
    assert found.verdict["clock"] == found.verdict["boost"] == "unknown"


def test_the_spread_of_clocks_hints_and_never_decides():
    found = audit(AMD, clocks={"together": spun([4501.2], [4510.3], [4522.2], [4505.9])})
    assert found.verdict["determinism"] == "unknown"
    assert "21.0 MHz apart, which suggests power" in found.note["determinism"]


def test_a_site_writes_its_own_profile(epyc, tmp_path):
    path = tmp_path / "ours.yaml"
    path.write_text(
        "extends: os\nwant: {smt: Disabled, apbdis: 1}\n"
        "synonyms:\n  apbdis: {bios: [CPU042], values: {1: [Fixed]}}\n"
    )
    found = audit(epyc, {"CPU042": "Fixed"}, profile=load_profile(str(path)))
    assert list(found.verdict[["smt", "apbdis", "governor"]]) == ["fail", "pass", "pass"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("want: {govenor: performance}", "did you mean 'governor'"),
        ("want: {boost: maybe}", "cannot be 'maybe'"),
        ("extends: instict", "did you mean 'instinct'"),
        ("format: 2\nnew: 1", "upgrade Leverbook"),
        ("", "wants nothing"),
    ],
)
def test_a_bad_profile_is_refused(tmp_path, text, words):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=f"bad.yaml.*{words}"):
        load_profile(str(tmp_path / "bad.yaml"))
