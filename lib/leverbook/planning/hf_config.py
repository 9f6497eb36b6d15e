"""The keys of a Hugging Face `config.json`, with its family's defaults behind them."""

from __future__ import annotations

from typing import Any

from leverbook.planning.families import SAME_AS, family_defaults
from leverbook.schema import convert

# Where multimodal models keep their language model.
NESTS = ("text_config", "llm_config", "language_config", "thinker_config")
_SECTIONS = ("attn_config", "ffn_config")


class Config:
    """The language model's part of a file. `defaulted` lists the keys that it left out."""

    def __init__(self, content: dict[str, Any], source: str, warnings: list[str]) -> None:
        self.source, self.is_nested = source, False
        self.defaulted: dict[str, Any] = {}
        while nest := next((key for key in NESTS if isinstance(content.get(key), dict)), None):
            warnings.append(f"{source}: only the language model, in {nest}, is planned.")
            inner, self.is_nested = content[nest], True
            # Transformers ties the head if either level asks for it.
            ties = {"tie_word_embeddings": True} if content.get("tie_word_embeddings") else {}
            outer = family_defaults().get(str(content.get("model_type")), {})
            family = outer.get("text_model_type", content.get("model_type"))
            content = {"model_type": family} | inner | ties
        for section in _SECTIONS:
            if isinstance(content.get(section), dict):
                content = content[section] | content
        self.values = {str(key): value for key, value in content.items()}
        family = convert(content.get("model_type") or "", str, source, "model_type")
        self.family = SAME_AS.get(family, family)
        self.family = family_defaults().get(self.family, {}).get("text_model_type", self.family)
        self.is_known = self.family in family_defaults()
        self.defaults = family_defaults().get(self.family, {})

    def get(self, kind: Any, *keys: str, default: Any = 0) -> Any:
        """Read a value that has any of these names. A null in the file means "not used"."""
        values = self.values if self.has(*keys) else self.defaults
        key = next((key for key in keys if values.get(key) is not None), None)
        if key is None:
            return default
        if values is self.defaults:
            self.defaulted[key] = values[key]
        return convert(values[key], kind, self.source, key)

    def size(self, *keys: str, default: int = 0) -> int:
        """Read a whole number. Some families repeat theirs for each layer, or write "auto"."""
        value = self.get(Any, *keys, default=default)
        if isinstance(value, list) and value and value.count(value[0]) == len(value):
            value = value[0]
        return default if value == "auto" else convert(value, int, self.source, keys[0])

    def has(self, *keys: str) -> bool:
        return any(key in self.values for key in keys)
