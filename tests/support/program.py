"""A small simulator of one rank, to write a job with one fault and the same job without it.

The host runs the calls in order. Each kernel starts when it has been launched and its stream is
free, a blocking call waits for the GPU, and a launch waits while the queue is full.
"""

from contextlib import contextmanager

from support.traces import span, write

H100 = "NVIDIA H100 80GB HBM3"
BF16 = "c10::BFloat16"
# A product of this shape takes 175 µs at an H100's attainable rate.
SQUARE = [[4096, 4096], [4096, 4096]]
QUEUE_DEPTH = 1024


class Program:
    def __init__(self, device=H100, host_us=8):
        self.api = "hip" if "AMD" in device else "cuda"
        self.device, self.host_us = device, host_us
        self.events, self.starts = [], []
        self.now, self.free = 1000.0, 0.0

    @contextmanager
    def within(self, category, name, **args):
        start = self.now
        self.now += 0.1
        yield
        self.now += 0.1
        self.events.append(span(category, name, start, self.now - start, **args))

    def note(self, name):
        return self.within("user_annotation", name)

    def line(self, name):
        return self.within("python_function", name)

    def host_op(self, name, dims=(), dtype=BF16, **args):
        shapes = {"Input Dims": list(dims), "Input type": [dtype] * len(dims)}
        return self.within("cpu_op", name, **shapes, **args)

    def launch(self, kernel, us, category="kernel", call="LaunchKernel", blocks=False):
        correlation = len(self.starts) + 1
        with self.within("cuda_runtime", self.api + call, correlation=correlation):
            self.now += 3
            if len(self.starts) >= QUEUE_DEPTH:
                self.now = max(self.now, self.starts[-QUEUE_DEPTH])
            self.starts.append(start := max(self.now + 4, self.free + 1))
            self.free = start + us
            self.now = self.free + 2 if blocks else self.now
        self.events.append(span(category, kernel, start, us, 7, 0, correlation=correlation))

    def op(self, name, dims, us, kernel=None, dtype=BF16, **args):
        with self.host_op(name, dims, dtype, **args):
            self.now += self.host_us
            self.launch(kernel or f"void at::native::{name[6:]}_elementwise_kernel", us)

    def products(self, count, us=175):
        for _ in range(count):
            self.op("aten::mm", SQUARE, us, "nvjet_tst_bf16_256x128")

    def wait(self, call="StreamSynchronize", us=2):
        with self.within("cuda_runtime", self.api + call):
            self.now = max(self.now, self.free) + us

    def item(self):
        with self.host_op("aten::item"), self.host_op("aten::_local_scalar_dense"):
            self.launch("Memcpy DtoH (Device -> Pinned)", 2, "gpu_memcpy", "MemcpyAsync")
            self.wait()

    def copy_in(self, us, memory="Pageable", blocks=True):
        with self.host_op("aten::copy_"):
            name = f"Memcpy HtoD ({memory} -> Device)"
            self.launch(name, us, "gpu_memcpy", "MemcpyAsync", blocks)

    def all_reduce(self, elements, us):
        details = {"Collective name": "allreduce", "In msg nelems": elements, "dtype": "Float"}
        self.op("record_param_comms", [], us, "ncclDevKernel_AllReduce_Sum_f32", **details)

    def load(self, us, kind="SingleProcess"):
        with self.note(f"enumerate(DataLoader)#_{kind}DataLoaderIter.__next__"):
            self.now += us


def record(path, step, steps=4, **machine):
    """Write the trace of a program that calls `step(program, number)` in each of its steps."""
    program = Program(**machine)
    for number in range(steps):
        with program.note(f"ProfilerStep#{number}"):
            step(program, number)
    program.wait("DeviceSynchronize")
    device = {"id": 0, "name": program.device, "numSms": 304 if "AMD" in program.device else 132}
    return write(path, program.events, synthetic=True, deviceProperties=[device])
