"""Ops with recorded arguments, and small traces made of them."""

import json

from leverbook.traces.model import Inputs
from support.traces import launched, span, write

BF16, FP8, INT = "c10::BFloat16", "c10::Float8_e4m3fn", "int"
MI300X = [{"id": 0, "name": "AMD Instinct MI300X", "numSms": 304}]


def arguments(*given):
    """A tuple is a tensor's sizes, then perhaps its type; a list of tuples is a list of them."""
    dims, types, values = [], [], []
    for each in given:
        is_tensors = isinstance(each, list) and bool(each) and isinstance(each[0], tuple)
        if isinstance(each, tuple):
            has_type = bool(each) and isinstance(each[-1], str)
            dims.append(list(each[: -1 if has_type else None]))
            types.append(each[-1] if has_type else BF16)
        else:
            dims.append([list(sizes) for sizes in each if sizes] if is_tensors else [])
            types.append("TensorList" if is_tensors else "" if each is None else "Scalar")
        values.append("" if isinstance(each, tuple) or is_tensors or each is None else str(each))
    return {"Input Dims": dims, "Input type": types, "Concrete Inputs": values}


def inputs(*given):
    return Inputs(b"\0".join(json.dumps(part).encode() for part in arguments(*given).values()))


class Recorder:
    """Lays ops end to end on the host, each with one kernel that waits for the one before."""

    def __init__(self):
        self.events, self.host_us, self.gpu_us = [], 1000, 1000

    def op(self, name, *given, kernel="kernel", us=1000, inside=(), tid=1, grid=None, **args):
        at = self.host_us
        self.events.append(span("cpu_op", name, at, 40, tid=tid, **arguments(*given), **args))
        for offset, (inner, *values) in enumerate(inside):
            self.events.append(span("cpu_op", inner, at + 1 + 2 * offset, 1, **arguments(*values)))
        self.gpu_us = max(self.gpu_us, at + 35)
        launch, event = launched(kernel, at + 30, self.gpu_us, us, len(self.events))
        event["args"]["grid"] = grid
        self.events += [launch | {"tid": tid}, event]
        self.host_us, self.gpu_us = at + 50, self.gpu_us + us

    def wrap(self, name, since_us, category="user_annotation"):
        self.events.append(span(category, name, since_us - 2, self.host_us - since_us - 1))

    def write(self, path):
        return write(path, self.events, deviceProperties=MI300X)
