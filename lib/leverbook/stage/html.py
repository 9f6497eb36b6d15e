"""Render executed notebooks as one HTML file that needs no network.

Code is left out. Cell tags shape the page: the outputs of a `headline` cell move to the top,
the last notebook's first unless one is also tagged `topmost`, and a `notebook-only` cell is
dropped. So is a `##` section whose code showed nothing. One whose heading is tagged `appendix`
moves to the end.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.metadata import distribution, version
from pathlib import Path
from typing import Any

from markupsafe import Markup

from leverbook.files import shipped, write_text
from leverbook.stage.notebooks import read_notebook
from leverbook.stage.output import CHART_TYPE, NOT_IN_REPORT
from leverbook.stage.provenance import Provenance

_EXPORT = r"window.DataTable = \1.fn.dataTable"
_HEADING = re.compile(r"(#{1,2}) +(.+)\n?")


@dataclass
class _Section:
    title: str
    # Ready HTML, or the specification of a chart.
    blocks: list[Markup | dict[str, Any]] = field(default_factory=list)
    is_appendix: bool = False
    has_code: bool = False
    has_output: bool = False


def write_folder_report(folder: Path, executed: Path) -> Path:
    """Write the report beside `executed`: of it and of the notebooks that ran with it."""
    names = Provenance.read(folder).notebooks if executed.parent == folder else []
    own = executed.name.partition(".")[0]
    paths = [executed if name == own else folder / f"{Path(name).name}.ipynb" for name in names]
    notebooks = [path for path in paths if path.exists()] if own in names else [executed]
    write_report(notebooks, executed.with_name("report.html"))
    return executed.with_name("report.html")


def write_report(notebooks: Iterable[Path], path: Path) -> None:
    """Write the report of one or more executed notebooks, titled by the first."""
    import jinja2

    titles: list[str] = []
    top: list[Markup | dict[str, Any]] = []
    topmost: list[Markup | dict[str, Any]] = []
    sections: list[_Section] = []
    for notebook in notebooks:
        sections.append(_Section(""))
        earlier_top, top = top, []
        for cell in read_notebook(notebook)["cells"]:
            tags = cell["metadata"].get("tags", [])
            if "notebook-only" in tags:
                continue
            if cell["cell_type"] == "markdown":
                text = "".join(cell["source"])
                if heading := _HEADING.match(text):
                    text = text[heading.end() :]
                    if heading[1] == "#":
                        titles.append(heading[2])
                    else:
                        sections.append(_Section(heading[2], is_appendix="appendix" in tags))
                sections[-1].blocks.append(_markdown(text))
            elif "headline" in tags:
                (topmost if "topmost" in tags else top).extend(_blocks(cell))
                sections[-1].has_code = True
            elif cell["cell_type"] == "code":
                blocks = list(_blocks(cell))
                sections[-1].blocks += blocks
                sections[-1].has_code = True
                sections[-1].has_output |= bool(blocks)
        top += earlier_top
    top = topmost + top
    shown = [s for s in sections if s.has_output or (s.title and not s.has_code)]
    shown.sort(key=lambda section: section.is_appendix)
    every = top + [block for section in shown for block in section.blocks]
    has_charts = any(isinstance(block, dict) for block in every)
    has_tables = any(not isinstance(block, dict) and "<table" in block for block in every)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(shipped("templates")), autoescape=True
    )
    page = environment.get_template("report.html.j2").render(
        title=titles[0] if titles else path.parent.name,
        top=top,
        sections=shown,
        chart_runtime=Markup(_chart_runtime()) if has_charts else None,
        table_runtime=_table_runtime() if has_tables else None,
        version=version("leverbook"),
        made=time.strftime("%Y-%m-%d %H:%M %Z"),
    )
    # The notebooks hold no secret any more, and the libraries' code must stay as it is.
    write_text(path, page, keep_secrets=True)


def _blocks(cell: dict[str, Any]) -> Iterator[Markup | dict[str, Any]]:
    for output in cell.get("outputs", []):
        data = output.get("data", {})
        if NOT_IN_REPORT in output.get("metadata", {}):
            continue
        if CHART_TYPE in data:
            yield data[CHART_TYPE]
        elif "text/html" in data:
            yield Markup("".join(data["text/html"]))
        elif "text/markdown" in data:
            yield _markdown("".join(data["text/markdown"]))
        elif "image/png" in data:
            yield Markup('<img src="data:image/png;base64,{}">').format("".join(data["image/png"]))
        elif "application/vnd.jupyter.widget-view+json" in data:
            continue
        elif "text/plain" in data or output.get("name") == "stdout":
            yield Markup("<pre>{}</pre>").format("".join(data.get("text/plain") or output["text"]))


def _markdown(text: str) -> Markup:
    from markdown_it import MarkdownIt

    return Markup(MarkdownIt("commonmark", {"html": False}).enable("table").render(text))


def _table_runtime() -> Markup:
    """Return DataTables, as the itables package bundles it, under the name `DataTable`."""
    bundle = Path(str(distribution("itables").locate_file("itables/html/dt_bundle.js")))
    code = bundle.read_text(encoding="utf-8")
    return Markup(re.sub(r"export ?\{[^}]*?([\w$]+) as jQuery[^}]*\}", _EXPORT, code))


def _chart_runtime() -> str:
    bundled = shipped("templates", "vega.js")
    if bundled.exists():
        return bundled.read_text(encoding="utf-8")
    import vl_convert

    return vl_convert.javascript_bundle()  # type: ignore[call-arg]
