"""The manual's links lead somewhere, and its generated page is current."""

import pkgutil
import re
import runpy

import pytest

from support import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def links(page):
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in target]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_index_lists_every_page():
    listed = {link.partition("#")[0] for link in links(DOCS / "README.md")}
    assert {page.name for page in DOCS.glob("*.md")} - listed == {"README.md"}


def test_the_api_reference_is_current():
    generated = runpy.run_path(str(DOCS / "make_api.py"))["page"]()
    assert (DOCS / "api.md").read_text() == generated, "run `make docs`"


@pytest.mark.parametrize(
    ("row", "constants"),
    {
        "A trace": "traces.raw.source.MAX_TRACE_BYTES traces.raw.scan.MAX_PART_BYTES",
        "A rocprofv3": "traces.raw.formats.records.MAX_RECORDS",
        "A file of your own": "traces.costs.own.MAX_OWN_MODELS",
        "Any gzip": "text.gunzip.MAX_GZIP_RATIO text.gunzip.GZIP_RATIO_FROM_BYTES",
        "A telemetry export": "telemetry.sources.files.MAX_EXPORT_BYTES",
        "A CSV": "telemetry.sources.files.MAX_LOG_BYTES",
        "A workload": "schema.MAX_YAML_BYTES schema.MAX_YAML_VALUES",
        "A job": "jobs.workload.MAX_RANKS",
        "One range": "text.hosts.MAX_HOSTS",
        "One setting": "loop.space.MAX_SEARCH_VALUES",
        "A rank's record": "runs.journals.MAX_JOURNAL_BYTES",
        "A folder given to `postmortem`": "postmortem.evidence.MAX_FILES",
        "A flight": "postmortem.loading.MAX_DUMP_BYTES postmortem.snapshots.MAX_HISTORY_ENTRIES",
        "A file of stacks": "postmortem.stacks.MAX_STACK_FILE_BYTES",
        "A model's": "planning.models.MAX_MODEL_BYTES planning.megatron.MAX_EXTENDED_FILES",
        "A sheet": "planning.anchor_sheets.MAX_ANCHOR_BYTES planning.anchor_sheets.MAX_ANCHOR_ROWS",
        "A folder given to `history`": "reports.history.results.MAX_FOLDERS",
        "Any other": "files.MAX_TEXT_BYTES",
    }.items(),
    ids=lambda value: value.split()[-1],
)
def test_the_stated_limits_are_the_codes(row, constants):
    (line,) = [x for x in (DOCS / "limits.md").read_text().split("\n| ") if x.startswith(row)]
    units = {"": 1, " MiB": 2**20, " GiB": 2**30}
    figures = re.findall(r"(\d[\d,]*)( [MG]iB|)", line.split("|")[1])
    stated = {int(digits.replace(",", "")) * units[unit] for digits, unit in figures}
    assert {pkgutil.resolve_name(f"leverbook.{name}") for name in constants.split()} <= stated
