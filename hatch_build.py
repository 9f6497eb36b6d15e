"""Bundle the chart runtime at install time, so that no report has to pay for it."""

import compileall
from pathlib import Path
from typing import Any

import vl_convert
from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class VegaBundle(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name == "wheel":
            bundle = vl_convert.javascript_bundle()
            Path(self.root, "templates", "vega.js").write_text(bundle, encoding="utf-8")
        if version == "editable":
            # As pip does for other installs. Where Python may not cache, each run would compile.
            compileall.compile_dir(Path(self.root, "lib"), quiet=1)
