"""Write `api.md` from the docstrings of the public names. `make docs` runs this."""

import inspect
import re
from pathlib import Path
from types import ModuleType
from typing import Any

import leverbook
from leverbook import reports

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# Python API

`make docs` writes this page from the docstrings.

```python
import leverbook

trace = leverbook.read_trace("rank-0.json.gz")
print(leverbook.gpu_timeline(trace))
print(leverbook.op_summary(trace).head())
```

The names that the notebooks import are stable too. In JupyterLab, Shift-Tab shows their docstrings.
"""


def signature(name: str, value: Any) -> str:
    if inspect.isclass(value) and issubclass(value, Exception):
        return name
    found = inspect.signature(value)
    untyped = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return name + str(found.replace(parameters=untyped, return_annotation=found.empty))


def entries(name: str, value: Any) -> list[str]:
    docstring = inspect.getdoc(value)
    assert docstring, f"{name} has no docstring"
    found = [f"### `{signature(name, value)}`\n\n{docstring}\n"]
    for member, method in vars(value).items() if inspect.isclass(value) else ():
        if inspect.isfunction(method) and not member.startswith("_"):
            found += entries(f"{name}.{member}", method)
    return found


def section(module: ModuleType, purpose: str) -> list[str]:
    names = sorted(module.__all__, key=str.lower)
    listed = [entry for name in names for entry in entries(name, getattr(module, name))]
    return [f"## `{module.__name__}`\n\n{purpose}\n", *listed]


def page() -> str:
    parts = [
        INTRODUCTION,
        *section(leverbook, "For scripts and notebooks of your own."),
        *section(reports, "For [editing a stage's notebook](stages.md#editing-a-notebook)."),
    ]
    return re.sub(r" +\n", "\n", "\n".join(parts))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
