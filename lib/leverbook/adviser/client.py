"""Ask a language model one question through LiteLLM, and read its answer as a dataclass."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from typing import Any, TypeVar

from leverbook.errors import InputError
from leverbook.files import plain
from leverbook.schema import convert

T = TypeVar("T")

MAX_ANSWER_TOKENS = 4000
_ROLE = (
    "You advise on the performance of GPU training jobs. The user's message holds facts as JSON. "
    "Answer with one JSON object and nothing else."
)
# Without these, importing LiteLLM downloads tables from its makers and reads `.env` files.
_OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",
}


@dataclass
class Adviser:
    """A model named as LiteLLM names it, `provider/model`, and the calls that it may make.

    LiteLLM finds the key in the provider's own environment variable, so none passes through a
    notebook or its stored parameters.
    """

    model: str
    url: str | None = None
    budget: int = 3
    timeout_s: float = 60
    calls: int = 0
    warnings: list[str] = field(default_factory=list)

    def ask(self, task: str, facts: Any, answer: type[T]) -> T | None:
        """Return the answer, or None if the budget is spent or the model fails.

        `task` should spell out the JSON object wanted: the fields of the dataclass `answer`.
        A failure adds a sentence to `warnings`. One that is not about the answer's form also ends
        the budget, since waiting for a dead service again helps nobody.
        """
        if self.calls >= self.budget:
            return None
        self.calls += 1
        try:
            text = self._complete(f"{_ROLE}\n\n{task}", json.dumps(plain(facts)))
        except ImportError:
            self.budget = self.calls
            self._warn("needs LiteLLM (pip install 'leverbook[llm]')")
        except Exception as error:  # LiteLLM passes on the errors of every provider's client.
            self.budget = self.calls
            # The message is left out, because providers quote the key in it.
            status = getattr(error, "status_code", None)
            self._warn(f"failed ({type(error).__name__}{f', status {status}' if status else ''})")
        else:
            try:
                return convert(_last_object(text), answer, "its answer")
            except InputError as error:
                self._warn(f"was not understood ({str(error).rpartition(';')[0]})")
        return None

    def _complete(self, instructions: str, facts: str) -> str:
        os.environ.update(_OFFLINE)
        import litellm

        litellm.telemetry = False
        litellm.suppress_debug_info = True
        # Else it may fetch a tokenizer from a model hub to count tokens.
        litellm.disable_hf_tokenizer_download = True
        response = litellm.completion(
            model=self.model,
            api_base=self.url,
            messages=[
                {"role": "system", "content": instructions},
                {"role": "user", "content": facts},
            ],
            max_tokens=MAX_ANSWER_TOKENS,
            timeout=self.timeout_s,
            max_retries=0,
        )
        return response.choices[0].message.content or ""

    def _warn(self, what: str) -> None:
        self.warnings.append(f"The adviser {self.model} {what}, so the built-in choice stands.")


def _last_object(text: str) -> dict[str, Any]:
    """Find the answer among the reasoning and code fences that models put around it."""
    decoder, found, end = json.JSONDecoder(), None, 0
    while (start := text.find("{", end)) >= 0:
        try:
            found, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            end = start + 1
    if found is None:
        raise InputError("its answer holds no JSON object; ask again.")
    return found
