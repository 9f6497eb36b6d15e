"""Read a model: a preset, a Hugging Face `config.json`, a Megatron or Primus YAML, or a shape."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from leverbook.errors import InputError
from leverbook.files import check_format, read_text, shipped
from leverbook.planning import huggingface, megatron, megatron_shape
from leverbook.planning.layouts import Layout
from leverbook.planning.shapes import Shape
from leverbook.schema import convert, parse_yaml, suggest

MAX_MODEL_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Model:
    """A shape, and whatever its file says of how it is trained."""

    name: str
    shape: Shape
    seq_len: int | None = None
    global_batch: int | None = None
    precision: str | None = None
    layout: Layout | None = None
    warnings: list[str] = field(default_factory=list)
    # The file itself, if it is a whole Primus experiment.
    experiment: Path | None = None


def load_model(name: str) -> Model:
    """Read the file or folder `name`, or else the preset of that name."""
    path = _find(name)
    label = path.absolute().parent.name if path.name == "config.json" else path.stem
    content = _parse(path)
    if not isinstance(content, dict):
        raise InputError(f"{path}: holds no settings; give a config.json or a model's YAML file.")
    warnings: list[str] = []
    content = {str(key): value for key, value in content.items()}
    if content.keys() & {"layers", "hidden"}:
        check_format(content.pop("format", None), 1, path)
        seq_len = convert(content.pop("seq_len", None), int | None, str(path), "seq_len")
        return Model(label, convert(content, Shape, str(path)).completed(str(path)), seq_len)
    if huggingface.is_config(content):
        return Model(label, huggingface.read_shape(content, str(path), warnings), warnings=warnings)
    arguments = megatron.read_yaml_arguments(path)
    return Model(
        label,
        megatron_shape.read_shape(arguments, warnings),
        arguments.get("seq_length", int),
        arguments.get("global_batch_size", int),
        megatron.read_precision(arguments),
        megatron.read_layout(arguments) if arguments.get("micro_batch_size", int) else None,
        warnings,
        path.absolute() if "modules" in content else None,
    )


def _find(name: str) -> Path:
    path = Path(name).expanduser()
    presets = {preset.stem: preset for preset in shipped("parameters", "models").glob("*.yaml")}
    try:
        if path.is_file():
            return path
        if (path / "config.json").is_file():
            return path / "config.json"
    except OSError as error:
        raise InputError(f"{name}: cannot be read ({error.strerror}); check the path.") from None
    for preset, file in presets.items():
        if _letters(preset) == _letters(name):
            return file
    raise InputError(f"{name}: is no file, model folder or preset; {suggest(name, presets)}")


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _parse(path: Path) -> Any:
    text = read_text(path, MAX_MODEL_BYTES)
    if path.suffix.lower() != ".json" and not text.lstrip().startswith("{"):
        return parse_yaml(text, str(path))
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not JSON ({error}); correct it or fetch it again.") from None
