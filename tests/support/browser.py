"""Open reports in headless Chromium. Run with REPORT and PNG, it takes screenshots."""

import shutil
import sys
from pathlib import Path

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
WIDTHS = (1200, 1440, 1920)


def cut_off(page, width, charts=".lb-chart svg.marks", box="main"):
    """Return how many charts stick out of their box, in a window of this width."""
    page.set_viewport_size({"width": width, "height": page.viewport_size["height"]})
    return page.evaluate(
        """async ([charts, box]) => {
            await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)));
            const right = (element) => element.getBoundingClientRect().right;
            const drawn = [...document.querySelectorAll(charts)];
            return drawn.filter((chart) => right(chart) > right(chart.closest(box)) + 1).length
                + (document.documentElement.scrollWidth > innerWidth);
        }""",
        [charts, box],
    )


def launch_chromium(playwright):
    return playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


def open_report(browser, path):
    """Return the page once every chart is drawn, with no error and no request."""
    page = browser.new_page(viewport={"width": 1360, "height": 850})
    page.set_default_timeout(300_000)
    address = Path(path).absolute().as_uri()
    problems = []
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("console", lambda line: line.type == "error" and problems.append(line.text))
    page.on("request", lambda request: request.url != address and problems.append(request.url))
    page.goto(address)
    for _ in range(600):
        if problems or page.locator("body[data-drawn]").count():
            break
        page.wait_for_timeout(100)
    assert not problems, problems
    assert page.locator(".lb-chart svg.marks").count() == page.locator(".lb-chart").count()
    return page


if __name__ == "__main__":
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = open_report(launch_chromium(playwright), sys.argv[1])
        height = page.evaluate("document.documentElement.scrollHeight")
        for number, top in enumerate(range(0, height, 1700), 1):
            target = Path(sys.argv[2]).with_suffix(f".{number}.png")
            clip = {"x": 0, "y": top, "width": 1360, "height": min(1700, height - top)}
            page.screenshot(path=target, full_page=True, clip=clip)
            print(target)
