import os
import shutil
import signal
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

from support import SHARED_DATA

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_homes(tmp_path_factory):
    """Keep caches, state and notebook signatures out of the developer's home."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("XDG_CACHE_HOME", "XDG_STATE_HOME", "JUPYTER_DATA_DIR", "IPYTHONDIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp(name.lower())))
        # Without a configuration, SLURM's commands search the network for a controller.
        patch.setenv("SLURM_CONF", os.devnull)
        yield


@pytest.fixture(scope="session", autouse=True)
def interruptible_children():
    """A background job ignores SIGINT, nohup ignores SIGHUP, and children would inherit that."""
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session")
def data():
    """The folder of real captures, which is not part of this repository."""
    if not SHARED_DATA.is_dir():
        pytest.skip(f"the real captures are not at {SHARED_DATA}; set LEVERBOOK_TEST_DATA")
    return SHARED_DATA


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    from support.browser import launch_chromium

    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        chromium = launch_chromium(playwright)
        yield chromium
        chromium.close()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Give tests the marks that follow from others, before `-m` selects among them."""
    seen = set()
    for item in items:
        if item.get_closest_marker("long_after_first"):
            if item.function in seen:
                item.add_marker("long")
            seen.add(item.function)
        if item.nodeid.startswith("tests/released/v1/"):
            item.add_marker("long")
        if {"browser", "data"} & {*getattr(item, "fixturenames", ())}:
            item.add_marker("slow")


def pytest_terminal_summary(terminalreporter):
    """End by saying what was not tested, and why."""
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    terminalreporter.section("skipped")
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count:4} because {reason}")
    if not reasons:
        terminalreporter.line("Nothing was skipped.")
