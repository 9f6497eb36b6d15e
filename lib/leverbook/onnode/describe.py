"""Describe a job at its first step: where it runs, what it has, and who shares its samples."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import sys
import weakref
from typing import Any

from .identity import describe_gpu, placement, process_group
from .lines import calling_line
from .records import host_name, public_values

_SHARED_DIMENSION = re.compile(r"^(tp|cp|sp|mp|tensor|model|context|sequence)", re.I)
_REPLICA_DIMENSION = re.compile(r"dp|data|shard|replica", re.I)
_FRAMEWORKS = ("transformers", "accelerate", "lightning", "pytorch_lightning", "deepspeed")
_FINGERPRINT_ELEMENTS = 4096


class JobFacts:
    def __init__(self) -> None:
        self.hooks_run: list[str] = []
        self.optimizers: list[Any] = []
        self.is_compiled = False
        # An adapter that knows them sets these.
        self.replicas: int | None = None
        self.pipeline_ranks = 1
        self.is_earlier_stage = False
        self._built_at: dict[str, str | None] = {}
        self._ddp: Any = lambda: None

    def built(self, what: str, thing: Any = None) -> None:
        """Remember the user's line that made the first optimizer, DDP model or compiled model."""
        if not self._built_at.get(what):
            self._built_at[what] = calling_line()
        if what == "optimizer" and len(self.optimizers) < 64:
            self.optimizers.append(weakref.ref(thing))
        elif what == "ddp":
            self._ddp = weakref.ref(thing)

    def describe(self, torch: Any, models: Any, samples: Any, first_batches: int) -> dict[str, Any]:
        _, world, local_rank = placement()
        versions = {"python": platform.python_version()}
        facts: dict[str, Any] = {
            "host": host_name(),
            "world_size": world,
            "local_rank": local_rank,
            "env": public_values(os.environ),
            "hooks": self.hooks_run,
            "versions": versions,
            "observed": {},
            "input_shape": samples.input_shape,
        }
        if not torch:
            return facts
        versions.update(torch=str(torch.__version__), cuda=torch.version.cuda)
        versions.update(rocm=getattr(torch.version, "hip", None))  # type: ignore[arg-type]
        for name in filter(sys.modules.__contains__, _FRAMEWORKS):
            versions[name] = str(getattr(sys.modules[name], "__version__", ""))
        if torch.cuda.is_initialized():
            facts.update(describe_gpu(torch.cuda))
        observed = facts["observed"]
        observed.update(torch_threads=torch.get_num_threads(), built_at=dict(self._built_at))
        if loader := samples.training_loader or samples.last_loader:
            observed.update(loader, loader_first_batches=first_batches)
            observed["built_at"]["loader"] = observed.pop("loader_built_at")
        modules = [module for model in models.seen() for module in model.modules()]
        ddp = self._ddp() or _first_of(modules, "DistributedDataParallel", "find_unused_parameters")
        modules = modules or ([] if ddp is None else list(ddp.modules()))
        weights = list({id(w): w for m in modules for w in m.parameters(recurse=False)}.values())
        # What cannot be found out stays unknown, and does not cost the run.
        for describe in (
            lambda: observed.update(self._optimizer()),
            lambda: observed.update(_data_parallel(ddp, modules)),
            lambda: observed.update(_model(torch, modules, weights) if modules else {}),
            lambda: observed.update(self._precision(torch, models.autocast)),
            lambda: facts.update(self._sharing(world, ddp, modules, weights, samples.first_array)),
        ):
            with contextlib.suppress(Exception):
                describe()
        samples.first_array = None
        return facts

    def _optimizer(self) -> dict[str, Any]:
        optimizers = [one for one in (held() for held in self.optimizers) if one is not None]
        if not optimizers:
            return {"optimizer": None}
        first = optimizers[0]
        is_fused = bool(first.defaults.get("fused")) or "Fused" in type(first).__name__
        return {"optimizer": type(first).__name__, "optimizer_fused": is_fused}

    def _precision(self, torch: Any, autocast: str | None) -> dict[str, Any]:
        found = {"compiled": self.is_compiled, "cudnn_benchmark": torch.backends.cudnn.benchmark}
        if autocast or not self.is_compiled:
            found["autocast"] = autocast
        # This raises once a script has used the newer switch.
        with contextlib.suppress(RuntimeError):
            found["tf32"] = torch.backends.cuda.matmul.allow_tf32
        return found

    def _sharing(
        self, world: int, ddp: Any, modules: list[Any], weights: list[Any], batch: Any
    ) -> dict[str, Any]:
        """Say how many replicas the ranks make up, or give what the reader needs to find out."""
        if self.replicas or world == 1:
            return {"replicas": self.replicas or 1}
        if ddp is not None:
            return {"replicas": ddp.process_group.size()}
        sharing = _ranks_sharing_a_layer(modules, weights)
        if (fsdp := _first_of(modules, "FullyShardedDataParallel", "world_size")) is not None:
            copies = getattr(fsdp, "_inter_node_pg", None)
            return {"replicas": fsdp.world_size * (copies.size() if copies else 1)}
        if sharing or self.pipeline_ranks > 1:
            return {"replicas": max(1, world // ((sharing or 1) * self.pipeline_ranks))}
        found: dict[str, Any] = {"is_earlier_stage": self.is_earlier_stage}
        if process_group() and self.optimizers and weights and batch is not None:
            found["fingerprints"] = [_fingerprint(batch), _fingerprint(weights[0])]
        return found


def _first_of(modules: list[Any], class_name: str, attribute: str) -> Any:
    for module in modules:
        is_kind = any(kind.__name__ == class_name for kind in type(module).__mro__)
        if is_kind and hasattr(module, attribute):
            return module
    return None


def _data_parallel(ddp: Any, modules: list[Any]) -> dict[str, Any]:
    is_sharded = any(
        type(module).__name__.startswith(("FSDP", "FullySharded")) for module in modules
    )
    if ddp is None:
        return {"ddp": False, "fsdp": is_sharded}
    return {
        "ddp": True,
        "fsdp": is_sharded,
        "ddp_bucket_cap_mb": ddp.bucket_bytes_cap / 2**20,
        "ddp_gradient_as_bucket_view": ddp.gradient_as_bucket_view,
    }


def _model(torch: Any, modules: list[Any], weights: list[Any]) -> dict[str, Any]:
    kernels = [w for w in weights if w.dim() == 4 and w.shape[1] > 1 and w.shape[2] > 1]
    configs = [getattr(module, "config", None) for module in modules[:4]]
    attention = [getattr(config, "_attn_implementation", None) for config in configs]
    floats = [weight for weight in weights if weight.is_floating_point()]
    return {
        # ZeRO 3 keeps the whole size beside a weight's empty shard.
        "parameters": sum(getattr(weight, "ds_numel", weight.numel()) for weight in weights),
        "dtype": str(max(floats, key=torch.numel).dtype).rpartition(".")[2] if floats else None,
        "convolutions": any(isinstance(m, torch.nn.modules.conv._ConvNd) for m in modules),
        "channels_last": any(w.is_contiguous(memory_format=torch.channels_last) for w in kernels),
        "embeddings": any("Embedding" in type(module).__name__ for module in modules),
        "attention": next((name for name in attention if isinstance(name, str)), None),
    }


def _ranks_sharing_a_layer(modules: list[Any], weights: list[Any]) -> int | None:
    """Read the weights' device meshes for ranks that work on the same samples. None without one."""
    is_fsdp = any(type(module).__name__.startswith("FSDP") for module in modules)
    counts = [1] if is_fsdp else []
    for mesh in {weight.device_mesh for weight in weights if hasattr(weight, "device_mesh")}:
        root = mesh._get_root_mesh() if hasattr(mesh, "_get_root_mesh") else mesh
        count = 1
        for name, size in zip(root.mesh_dim_names or (), root.shape):
            count *= size if _SHARED_DIMENSION.match(name) else 1
        holds_replicas = is_fsdp or _REPLICA_DIMENSION.search(" ".join(mesh.mesh_dim_names or ()))
        counts.append(count if count > 1 or holds_replicas else mesh.size())
    return max(counts, default=None)


def _fingerprint(tensor: Any) -> list[Any] | None:
    """Tell one tensor from another. A constant one, as in a benchmark, tells nothing."""
    values = tensor.detach().flatten()[:_FINGERPRINT_ELEMENTS].double()
    low, high, total = (float(value) for value in (values.min(), values.max(), values.sum()))
    return [list(tensor.shape), f"{total:.5g}", f"{high:.5g}"] if low < high else None
