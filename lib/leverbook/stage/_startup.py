"""Keep a slow, unused import out of every process.

Altair and nbformat import jsonschema, which compiles a grammar for IRIs if JupyterLab's
`rfc3987_syntax` is installed. That takes over a second, and neither library checks IRIs,
nor the durations for which it would load `isoduration`.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def hiding(*modules: str) -> Iterator[None]:
    """Make optional modules look uninstalled to the imports inside the block."""
    hidden = [name for name in modules if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


with hiding("rfc3987_syntax", "isoduration"):
    import jsonschema  # type: ignore[import-untyped]  # noqa: F401
