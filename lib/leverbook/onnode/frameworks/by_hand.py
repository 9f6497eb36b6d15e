"""A loop with no optimizer: a step has ended when the weights differ from the last backward's."""

from __future__ import annotations

from typing import Any

from ..watch import BY_HAND, Watch

_MAX_NODES = 2000
_WEIGHTS = 4
# An update through `.data` shows only in the values, and reading those waits for a GPU.
_READS_ON_GPU = 3


class UpdatesByHand:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._weights: list[Any] = []
        self._versions: list[int] | None = None
        self._values: Any = None
        self._backwards = self._period = self._found_by_value = 0
        self._bumps_versions = False

    def before_backward(self, loss: Any, inputs: list[Any] | None = None) -> None:
        watch = self._watch
        if watch.in_loop or watch.in_optimizer or watch.in_backward or not watch.accepts(BY_HAND):
            return
        self.check()
        parameter = watch.torch.nn.Parameter
        if not (self._weights and isinstance(self._weights[0], parameter)):
            found = inputs or _leaves(loss, parameter)
            found = [weight for weight in found if isinstance(weight, parameter)] or found
            # A functional update makes new weights.
            if self._versions and not {*map(id, found)} & {*map(id, self._weights)}:
                self._end_step()
            self._weights = found[:_WEIGHTS]
        self._backwards, watch.before_work = self._backwards + 1, self.check
        self._versions, self._values = [w._version for w in self._weights], self._read()

    def check(self) -> None:
        if self._versions is None:
            return
        if self._watch.level > BY_HAND:
            self._weights, self._versions, self._watch.before_work = [], None, None
        elif self._versions != [weight._version for weight in self._weights]:
            self._bumps_versions = True
            self._end_step()
        elif self._values is not None:
            if self._read() != self._values:
                self._found_by_value, self._period = self._found_by_value + 1, self._backwards
                self._end_step()
        elif self._backwards == self._period and not self._bumps_versions:
            self._end_step()

    def _read(self) -> Any:
        # Under an optimizer, weights may be sharded or freed between passes.
        if self._bumps_versions or self._watch.facts.optimizers or self._watch.in_capture:
            return None
        plain = [w for w in self._weights if type(w).__name__ in ("Tensor", "Parameter")]
        if any(w.is_cuda for w in plain) and self._found_by_value >= _READS_ON_GPU:
            return None
        held = [w for w in plain if not w.is_sparse and w.untyped_storage().size()]
        # As text, since a NaN differs from itself.
        return str([weight.detach().flatten()[:32].tolist() for weight in held])

    def _end_step(self) -> None:
        self._versions, self._backwards = None, 0
        self._watch.end_step(BY_HAND, "the updates of the weights after a backward pass")


def _leaves(loss: Any, parameter: type) -> list[Any]:
    """Return the tensors nearest to a loss that will get gradients."""
    nodes, leaves, seen = [loss.grad_fn], [], set()
    for node in nodes:
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        if len(nodes) > _MAX_NODES or sum(isinstance(w, parameter) for w in leaves) >= _WEIGHTS:
            break
        for earlier, _ in getattr(node, "next_functions", ()):
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return leaves
