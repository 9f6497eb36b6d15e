"""Measure one transformer layer on one device, to anchor a plan's time and memory.

    python layer_benchmark.py PLAN/export/model.json layers.json

This file needs only PyTorch 2.5 or later, and can be copied to a node by itself.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
import time
from types import SimpleNamespace
from typing import Any

FORMAT = 1
# One device holds a part of the experts, as it does under expert parallelism.
LOCAL_EXPERTS = 16
WARMUP_PASSES = 2


class Layer:
    """A pre-norm decoder layer in BF16, whose router spreads tokens evenly."""

    def __init__(self, torch: Any, shape: Any, experts: int, device: str) -> None:
        self.torch, self.shape, self.experts, self.device = torch, shape, experts, device
        self.weights: dict[str, Any] = {}
        self.gated = _gated_activation(torch)

    def __call__(self, x: Any) -> Any:
        x = x + self.attention(self.norm("first norm", x))
        normed = self.norm("second norm", x)
        if not self.experts:
            return x + self.mlp("dense", normed, self.shape.ffn)
        if self.shape.shared_ffn:
            x = x + self.mlp("shared", normed, self.shape.shared_ffn)
        return x + self.routed(normed)

    def weight(self, name: str, *size: int) -> Any:
        if name not in self.weights:
            values = self.torch.randn(size, dtype=self.torch.bfloat16, device=self.device)
            self.weights[name] = values.mul_(0.02).requires_grad_()
        return self.weights[name]

    def linear(self, name: str, x: Any, outputs: int, *copies: int) -> Any:
        return x @ self.weight(name, *copies, x.shape[-1], outputs)

    def norm(self, name: str, x: Any) -> Any:
        # Unlike rms_norm, this is one fused kernel in every release, as Megatron's norms are.
        width = x.shape[-1]
        return self.torch.nn.functional.layer_norm(x, [width], self.weight(name, width))

    def attention(self, x: Any) -> Any:
        s, (batch, length, _) = self.shape, x.shape
        for_query = self.linear("query down", x, s.q_rank) if s.q_rank else x
        for_keys = self.linear("key down", x, s.kv_rank) if s.kv_rank else x
        # Flash kernels want values as wide as the keys.
        width = max(s.head_dim + s.rope_dim, s.v_dim)
        inputs = [("query", for_query, s.heads), ("key", for_keys, s.kv_heads)]
        heads = [
            self.linear(name, source, count * width)
            .view(batch, length, count, width)
            .transpose(1, 2)
            for name, source, count in [*inputs, ("value", for_keys, s.kv_heads)]
        ]
        context = self.torch.nn.functional.scaled_dot_product_attention(
            *heads, is_causal=True, enable_gqa=s.heads != s.kv_heads
        )
        context = context[..., : s.v_dim].transpose(1, 2).reshape(batch, length, -1)
        return self.linear("output", context, s.hidden)

    def mlp(self, name: str, x: Any, width: int, *copies: int) -> Any:
        wide = self.linear(name + " up", x, width, *copies)
        if self.shape.mlp == "gated":
            wide = self.gated(self.linear(name + " gate", x, width, *copies), wide)
        else:
            wide = self.torch.nn.functional.gelu(wide)
        return self.linear(name + " down", wide, self.shape.hidden, *copies)

    def routed(self, x: Any) -> Any:
        tokens, topk = x.flatten(0, 1), self.shape.topk
        slots = len(tokens) * topk // self.experts * self.experts
        order = self.torch.randperm(slots, device=self.device) // topk
        scores = self.linear("router", tokens, self.experts).softmax(-1)[order, :1]
        grouped = tokens[order].view(self.experts, -1, self.shape.hidden)
        results = self.mlp("experts", grouped, self.shape.moe_ffn, self.experts).flatten(0, 1)
        gathered = self.torch.zeros_like(tokens).index_put(
            [order], results * scores, accumulate=True
        )
        return gathered.view_as(x)


def _gated_activation(torch: Any) -> Any:
    """SwiGLU that keeps only its inputs for the backward pass, as fused kernels do."""
    silu = torch.nn.functional.silu

    class Gated(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, gate: Any, up: Any) -> Any:
            context.save_for_backward(gate, up)
            return silu(gate) * up

        @staticmethod
        def backward(context: Any, gradient: Any) -> Any:
            gate, up = context.saved_tensors
            return torch.ops.aten.silu_backward(gradient * up, gate), gradient * silu(gate)

    return Gated.apply


def measure(layer: Layer, mbs: int, seq_len: int, repeats: int) -> dict[str, Any]:
    """Time both passes, and count the bytes that the forward pass keeps."""
    torch, kept = layer.torch, {}
    size = (mbs, seq_len, layer.shape.hidden)
    x = torch.randn(size, dtype=torch.bfloat16, device=layer.device, requires_grad=True)

    def keep(tensor: Any) -> Any:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    def now() -> float:
        if layer.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        layer(x)
    for weight in layer.weights.values():
        kept.pop(weight.untyped_storage().data_ptr(), None)
    forward, backward = [], []
    for _ in range(WARMUP_PASSES + repeats):
        start = now()
        output = layer(x)
        middle = now()
        output.backward(x.detach())
        forward.append(middle - start)
        backward.append(now() - middle)
    return {
        "experts": layer.experts,
        "mbs": mbs,
        "seq_len": seq_len,
        "forward_s": statistics.median(forward[WARMUP_PASSES:]),
        "backward_s": statistics.median(backward[WARMUP_PASSES:]),
        "activation_bytes": sum(kept.values()),
    }


def benchmark(torch: Any, shape: dict[str, Any], seq_len: int, repeats: int) -> dict[str, Any]:
    """Measure each kind of layer at sizes that tell attention, products and overheads apart."""
    s, points = SimpleNamespace(**shape), []
    device = "cuda" if torch.cuda.is_available() else "cpu"
    kinds = [0] if s.dense_layers or not s.experts else []
    kinds += [min(s.experts, max(LOCAL_EXPERTS, s.topk))] if s.experts else []
    quarter = max(seq_len // 4, LOCAL_EXPERTS)
    for experts in kinds:
        layer = Layer(torch, s, experts, device)
        for mbs, length in [(1, quarter), (4, quarter), (1, seq_len), (2, seq_len)]:
            try:
                points.append(measure(layer, mbs, length, repeats))
            except torch.cuda.OutOfMemoryError:
                print(f"{mbs} x {length} tokens do not fit; left out.", file=sys.stderr)
    name = torch.cuda.get_device_name() if device == "cuda" else "a CPU"
    return {
        "format": FORMAT,
        "device": name,
        "torch": str(torch.__version__),
        "shape": shape,
        "points": points,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="export/model.json in a plan's folder")
    parser.add_argument("out", help="the file to write, for plan's --anchors")
    parser.add_argument("--repeats", type=int, default=10, help="timed passes at each size")
    arguments = parser.parse_args()
    try:
        with open(arguments.model, encoding="utf-8-sig") as file:
            shape = json.load(file)
        if shape.pop("format") > FORMAT:
            parser.error(f"{arguments.model}: is from a later release; use that one's script.")
        seq_len = shape.pop("seq_len")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        parser.error(f"{arguments.model}: is not a plan's export/model.json ({error}).")
    if not os.access(os.path.dirname(arguments.out) or ".", os.W_OK):
        parser.error(f"{arguments.out}: its folder cannot be written; choose another.")
    try:
        import torch
    except ImportError:
        parser.error("this Python has no PyTorch; run it where your training runs.")
    result = benchmark(torch, shape, seq_len, max(arguments.repeats, 1))
    with open(arguments.out + ".part", "w", encoding="utf-8") as file:
        json.dump(result, file, indent=1)
    os.replace(arguments.out + ".part", arguments.out)
    print(f"Measured {len(result['points'])} sizes on {result['device']}: {arguments.out}")
    return 0 if result["points"] else 1


if __name__ == "__main__":
    sys.exit(main())
