"""One simulated job, written as each profiler writes it. The layouts follow real recordings.

A step waits 4 ms for a batch, copies it in, and runs its layers, an all-reduce and Adam back to
back. All times are in ns.
"""

import csv
import json
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

GEMM, GELU = "Cijk_Ailk_Bljk_BBS_MT256x256", "void gelu_kernel<float, 4>(float*, int)"
ALL_REDUCE, ADAM, COPY = "ncclDevKernel_AllReduce_Sum_f32", "fused_adam_kernel", "copy"
LENGTHS = {COPY: 200_000, GEMM: 400_000, GELU: 100_000, ALL_REDUCE: 500_000, ADAM: 300_000}
OPS = {GEMM: "aten::mm", GELU: "aten::gelu", ALL_REDUCE: "c10d::allreduce_", ADAM: "aten::_adam_"}
KERNELS = list(OPS)
WAIT_NS, BOOT_NS, SECRET = 4_000_000, 7 * 10**13, "hunter2-token"


class Work(NamedTuple):
    gpu: int
    id: int
    name: str
    called: int
    start: int
    end: int


@dataclass
class Job:
    steps: int = 6
    layers: int = 4
    gpus: int = 1
    marks: bool = True
    launches: bool = True

    @property
    def names(self):
        return [COPY, *[GEMM, GELU] * self.layers, ALL_REDUCE, ADAM]

    @property
    def busy_ns(self):
        return sum(LENGTHS[name] for name in self.names)

    @property
    def step_ns(self):
        return WAIT_NS + self.busy_ns

    def work(self):
        """Every process numbers its launches from 1, as real ones do."""
        names, step_ns = self.names, self.step_ns
        for gpu in range(self.gpus):
            for step in range(self.steps):
                called = start = BOOT_NS + step * step_ns + WAIT_NS
                for place, name in enumerate(names):
                    end = start + LENGTHS[name]
                    yield Work(gpu, step * len(names) + place + 1, name, called - 9_000, start, end)
                    called, start = called + 10_000, end

    def calls(self):
        for work in self.work() if self.launches else ():
            yield work, "MemcpyAsync" if work.name == COPY else "LaunchKernel"

    def ranges(self):
        for gpu in range(self.gpus if self.marks else 0):
            for step in range(self.steps):
                start = BOOT_NS + step * self.step_ns
                yield gpu, f"train step {step}", start, start + self.step_ns
                yield gpu, "get_batch", start, start + WAIT_NS - 10_000
        for work, _ in self.calls() if self.marks else ():
            if work.name in OPS:
                text = f"{OPS[work.name]}, seq = 1, op_id = {work.id}, sizes = [[64, 32], [32, 8]]"
                yield work.gpu, text, work.called - 500, work.called + 5_500


def _database(path, tables):
    with closing(sqlite3.connect(path)) as database, database:
        for head, rows in tables.items():
            name, _, columns = head.partition(" ")
            database.execute(f"CREATE TABLE {name} ({columns})")
            marks = ", ".join("?" * (columns.count(",") + 1))
            database.executemany(f"INSERT INTO {name} VALUES ({marks})", rows)
    return path


_ID = "id INTEGER PRIMARY KEY"


def nsight(folder, job):
    def pid(gpu):
        return 1 << 48 | (500 + gpu) << 24

    def common(w):
        return w.start, w.end, w.gpu, 7, w.id, pid(w.gpu)

    texts = [*KERNELS, "cudaLaunchKernel_v7000", "cudaMemcpyAsync_v3020", f"TOKEN={SECRET}"]
    place = "start, end, deviceId, streamId, correlationId, globalPid"
    return _database(
        folder / "report.sqlite",
        {
            f"StringIds {_ID}, value": enumerate(texts),
            "META_DATA_EXPORT name, value": [("EXPORT_SCHEMA_VERSION", "3.17.2")],
            "TARGET_INFO_GPU id, name, smCount, totalMemory, cuDevice": [
                (gpu, "NVIDIA H100 80GB HBM3", 132, 80 * 2**30, gpu) for gpu in range(8)
            ],
            f"CUPTI_ACTIVITY_KIND_KERNEL {place}, demangledName": (
                (*common(w), KERNELS.index(w.name)) for w in job.work() if w.name != COPY
            ),
            f"CUPTI_ACTIVITY_KIND_MEMCPY {place}, bytes, copyKind, srcKind, dstKind": (
                (*common(w), 4096, 1, 1, 2) for w in job.work() if w.name == COPY
            ),
            "CUPTI_ACTIVITY_KIND_RUNTIME start, end, globalTid, correlationId, nameId": (
                (w.called, w.called + 5_000, pid(w.gpu) + 9, w.id, 4 + (w.name == COPY))
                for w, _ in job.calls()
            ),
            "NVTX_EVENTS start, end, eventType, text, textId, globalTid": (
                (start, end, 59, text, None, pid(gpu) + 9) for gpu, text, start, end in job.ranges()
            ),
        },
    )


def rocpd(folder, job, counters=None):
    """`counters` gives each kernel's values for one call. They are stored in two halves."""
    texts = ["hipLaunchKernel", "hipMemcpyAsync", "MEMORY_COPY_HOST_TO_DEVICE", "roctxThreadRangeA"]
    texts += ["HIP_RUNTIME_API_EXT", "MARKER_CORE_RANGE_API", "KERNEL_DISPATCH"]
    count, counters = job.gpus * job.steps * len(job.names), counters or {}
    counted = sorted({name for values in counters.values() for name in values})

    def events():
        yield from ((n, "g", 6, w.id, 0, "{}") for n, w in enumerate(job.work()))
        yield from ((n, "g", 4, w.id, 0, "{}") for n, (w, _) in enumerate(job.calls(), count))
        for n, (_, text, _, _) in enumerate(job.ranges(), 2 * count):
            yield n, "g", 5, n, 0, json.dumps({"message": text})

    def regions():
        for n, (w, _) in enumerate(job.calls(), count):
            yield "g", 500 + w.gpu, 9, w.called, w.called + 5_000, int(w.name == COPY), n, "{}"
        for n, (gpu, _, start, end) in enumerate(job.ranges(), 2 * count):
            yield "g", 500 + gpu, 9, start, end, 3, n, "{}"

    place = "guid, pid, stream_id, start, end, event_id"
    tables = {
        "rocpd_metadata tag, value": [("schema_version", "3")],
        f"rocpd_string {_ID}, guid, string": [(n, "g", text) for n, text in enumerate(texts)],
        "rocpd_info_node guid, hostname": [("g", "node1")],
        "rocpd_info_process id, guid, environment": [
            (500 + gpu, "g", json.dumps({"TOKEN": SECRET})) for gpu in range(job.gpus)
        ],
        "rocpd_info_agent id, guid, type, type_index, product_name, extdata": [
            (0, "g", "CPU", 0, "EPYC", "{}"),
            *((2 + n, "g", "GPU", n, "AMD Instinct MI300X", '{"cu_count":304}') for n in range(8)),
        ],
        "rocpd_info_kernel_symbol id, guid, kernel_name, display_name": [
            (n, "g", "_Z", name) for n, name in enumerate(KERNELS)
        ],
        f"rocpd_event {_ID}, guid, category_id, stack_id, correlation_id, extdata": events(),
        "rocpd_region guid, pid, tid, start, end, name_id, event_id, extdata": regions(),
        f"rocpd_kernel_dispatch {place}, id, agent_id, kernel_id": (
            ("g", 500 + w.gpu, 0, w.start, w.end, n, n, 2 + w.gpu, KERNELS.index(w.name))
            for n, w in enumerate(job.work())
            if w.name != COPY
        ),
        f"rocpd_memory_copy {place}, name_id, src_agent_id, dst_agent_id, size": (
            ("g", 500 + w.gpu, 0, w.start, w.end, n, 2, 0, 2 + w.gpu, 4096)
            for n, w in enumerate(job.work())
            if w.name == COPY
        ),
        "rocpd_info_pmc id, guid, name": [(n, "g", name) for n, name in enumerate(counted)],
        "rocpd_pmc_event guid, event_id, pmc_id, value": (
            ("g", n, counted.index(name), value / 2)
            for n, w in enumerate(job.work() if counters else ())
            for name, value in [*counters.get(w.name, {}).items()] * 2
        ),
    }
    path = _database(
        folder / "500_results.db", {h.replace(" ", "_g ", 1): r for h, r in tables.items()}
    )
    with closing(sqlite3.connect(path)) as database, database:
        for name in (head.split()[0] for head in tables):
            database.execute(f"CREATE VIEW {name} AS SELECT * FROM {name}_g")
    return path


def rpd(folder, job, schema=2):
    texts = ["", *KERNELS, "KernelExecution", "CopyHostToDevice", "UserMarker"]
    texts += ["hipLaunchKernel", "hipMemcpyAsync"]
    ranges, count = list(job.ranges()), job.gpus * job.steps * len(job.names)
    notes = list(enumerate((text for _, text, _, _ in ranges), len(texts)))

    def api():
        for n, (w, _) in enumerate(job.calls(), 2**32):
            yield n, 500 + w.gpu, 9, w.called, w.called + 5_000, 8 + (w.name == COPY), 0
        for n, (gpu, _, start, end) in enumerate(ranges):
            yield 2**33 + n, 500 + gpu, 9, start, end, 7, len(texts) + n

    return _database(
        folder / "trace.rpd",
        {
            "rocpd_metadata tag, value": [("schema_version", str(schema))],
            f"rocpd_string {_ID}, string": [*enumerate(texts), *(notes if schema == 2 else ())],
            **({f"rocpd_ustring {_ID}, string": notes} if schema == 3 else {}),
            f"rocpd_api {_ID}, pid, tid, start, end, apiName_id, args_id": api(),
            f"rocpd_op {_ID}, gpuId, queueId, start, end, description_id, opType_id": (
                (
                    n,
                    w.gpu,
                    0,
                    w.start,
                    w.end,
                    *((0, 6) if w.name == COPY else (texts.index(w.name), 5)),
                )
                for n, w in enumerate(job.work())
            ),
            "rocpd_api_ops api_id, op_id": ((2**32 + n, n) for n in range(count * job.launches)),
        },
    )


def _sheet(path, header, rows):
    with path.open("w", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerow(header.split())
        writer.writerows(rows)
    return path


def rocprof_csv(folder, job):
    """One process, so the GPUs' launches are numbered apart."""
    times = "Correlation_Id Start_Timestamp End_Timestamp"

    def common(w):
        return w.gpu * 10**8 + w.id, w.start, w.end

    _sheet(
        folder / "500_agent_info.csv",
        "Node_Id Logical_Node_Id Agent_Type Cu_Count Product_Name",
        [
            (0, 0, "CPU", 64, "EPYC"),
            *((n, n, "GPU", 304, "AMD Instinct MI300X") for n in range(2, 10)),
        ],
    )
    calls = (
        ("HIP_RUNTIME_API", f"hip{name}", 9 + w.gpu, common(w)[0], w.called, w.called + 5_000)
        for w, name in job.calls()
    )
    marks = (("MARKER_CORE_API", text, 9 + gpu, 0, *span) for gpu, text, *span in job.ranges())
    _sheet(folder / "500_hip_api_trace.csv", f"Domain Function Thread_Id {times}", calls)
    _sheet(folder / "500_marker_api_trace.csv", f"Domain Function Thread_Id {times}", marks)
    _sheet(
        folder / "500_memory_copy_trace.csv",
        f"Kind Direction Stream_Id Source_Agent_Id Destination_Agent_Id {times}",
        (
            (
                "MEMORY_COPY",
                "MEMORY_COPY_HOST_TO_DEVICE",
                0,
                "Agent 0",
                f"Agent {2 + w.gpu}",
                *common(w),
            )
            for w in job.work()
            if w.name == COPY
        ),
    )
    return _sheet(
        folder / "500_kernel_trace.csv",
        f"Kind Agent_Id Queue_Id Stream_Id Kernel_Name {times}",
        (
            ("KERNEL_DISPATCH", f"Agent {2 + w.gpu}", 1, 0, w.name, *common(w))
            for w in job.work()
            if w.name != COPY
        ),
    )


def counter_csv(path, job, counters):
    path.parent.mkdir(exist_ok=True)
    return _sheet(
        path,
        "Dispatch_Id Agent_Id Kernel_Name Counter_Name Counter_Value Start_Timestamp End_Timestamp",
        (
            (w.id, "Agent 2", w.name, name, float(value), w.start, w.end)
            for w in job.work()
            for name, value in counters.get(w.name, {}).items()
        ),
    )


def _write_json(path, outline, lists):
    """Write `outline`, with each "@N" in it replaced by a list of texts."""
    first, *parts = json.dumps(outline, separators=(",", ":")).split('"@')
    with path.open("w") as file:
        file.write(first)
        for part in parts:
            number, _, rest = part.partition('"')
            items = iter(lists[int(number)])
            file.write("[" + next(items, ""))
            file.writelines("," + item for item in items)
            file.write("]" + rest)
    return path


def rocprof_json(folder, job):
    def record(kind, operation, gpu, number, start, end, more=""):
        return (
            f'{{"size":184,"kind":{kind},"operation":{operation},"thread_id":{9 + gpu},'
            f'"correlation_id":{{"internal":{gpu * 10**8 + number},"external":0}},'
            f'"start_timestamp":{start},"end_timestamp":{end}{more}}}'
        )

    def on_gpu(w):
        more = (
            f',"src_agent_id":{{"handle":70}},"dst_agent_id":{{"handle":{72 + w.gpu}}},"bytes":4096'
        )
        if w.name != COPY:
            more = (
                f',"dispatch_info":{{"size":72,"agent_id":{{"handle":{72 + w.gpu}}},"queue_id":'
                f'{{"handle":1}},"kernel_id":{KERNELS.index(w.name)},"dispatch_id":{w.id},'
                '"workgroup_size":{"x":256,"y":1,"z":1},"grid_size":{"x":4096,"y":1,"z":1}}'
            )
        return record(2, 0, w.gpu, w.id, w.start, w.end, more + ',"stream_id":{"handle":0}')

    ranges = list(enumerate(job.ranges(), 5 * 10**7))
    card = {"type": 2, "product_name": "AMD Instinct MI300X", "cu_count": 304}
    kinds = {
        "HIP_RUNTIME_API": ["hipLaunchKernel", "hipMemcpyAsync"],
        "MARKER_CORE_RANGE_API": ["roctxThreadRangeA"],
        "MEMORY_COPY": ["MEMORY_COPY_HOST_TO_DEVICE"],
    }
    process = {
        "metadata": {"node": {"hostname": "node1"}, "pid": 500},
        "agents": [{"id": {"handle": 72 + n}, "gpu_index": n, **card} for n in range(8)],
        "strings": {
            "buffer_records": [
                {"kind": kind, "operations": names} for kind, names in kinds.items()
            ],
            "marker_api": [{"key": r[0] * 10**8 + n, "value": r[1]} for n, r in ranges],
        },
        "kernel_symbols": [
            {"kernel_id": n, "formatted_kernel_name": k} for n, k in enumerate(KERNELS)
        ],
        "buffer_records": {
            "kernel_dispatch": "@0",
            "hip_api": "@1",
            "marker_api": "@2",
            "memory_copy": "@3",
        },
    }
    args = ',"args":[{"name":"dim","value":"{1, 1}],{\\"size\\""},{"name":"stream","value":"0"}]'
    lists = [
        (on_gpu(w) for w in job.work() if w.name != COPY),
        (
            record(0, int(w.name == COPY), w.gpu, w.id, w.called, w.called + 5_000, args)
            for w, _ in job.calls()
        ),
        (record(1, 0, gpu, n, start, end) for n, (gpu, _, start, end) in ranges),
        (on_gpu(w) for w in job.work() if w.name == COPY),
    ]
    return _write_json(folder / "500_results.json", {"rocprofiler-sdk-tool": [process]}, lists)


def _xla_lines(job):
    """Yield each line's plane, name and events: a name, a start, an end and stats."""

    def event(w, name, start, end):
        stats = {"correlation_id": w.gpu * 10**8 + w.id}
        if w.name == COPY:
            stats["memcpy_details"] = "kind_src:pinned kind_dst:device size:4096 dest:0 async:1"
        else:
            op = f"{OPS[w.name].partition('::')[2]}.{w.id % len(job.names)}"
            stats |= {"hlo_op": op, "program_id": 3, "name": f"jit(train)/jvp(net)/{op}"}
        if w.name == GELU:
            stats |= {"flops": 8_000, "bytes_accessed": 200_000_000}
        return name, start - BOOT_NS, end - BOOT_NS, stats

    def work(gpu):
        for w in job.work():
            if w.gpu == gpu:
                yield event(w, "MemcpyH2D" if w.name == COPY else w.name, w.start, w.end)

    def host(gpu):
        for w, name in job.calls():
            if w.gpu == gpu:
                yield event(w, f"cuda{name}", w.called, w.called + 5_000)
        for on, text, start, end in job.ranges():
            if on == gpu and "::" not in text:
                stats = {"step_num": int(text.split()[-1])} if "step" in text else {}
                yield text, start - BOOT_NS, end - BOOT_NS, stats

    for gpu in range(job.gpus):
        yield f"/device:GPU:{gpu}", "Stream #14(Compute)", work(gpu)
        yield f"/device:GPU:{gpu}", "XLA Modules", [("jit_train", 0, job.steps * job.step_ns, {})]
        yield "/host:CPU", f"python/{gpu}", host(gpu)


def xla_json(folder, job):
    def events():
        lines, planes = list(_xla_lines(job)), {}
        for tid, (plane, line, _) in enumerate(lines):
            pid = planes.setdefault(plane, len(planes) + 1)
            yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": plane}}
            yield {"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": line}}
        for tid, (plane, _, spans) in enumerate(lines):
            for name, start, end, stats in spans:
                yield {"ph": "X", "pid": planes[plane], "tid": tid, "ts": start / 1e3} | {
                    "dur": (end - start) / 1e3,
                    "name": name,
                    "args": {key: str(value) for key, value in stats.items()},
                }
        yield {}

    outline = {"displayTimeUnit": "ns", "traceEvents": "@0"}
    return _write_json(folder / "node1.trace.json", outline, [map(json.dumps, events())])


def field(number, value):
    """Encode a protobuf field: an integer, text or bytes."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(value):
    data = bytearray()
    while value > 127:
        data.append(value & 127 | 128)
        value >>= 7
    data.append(value)
    return bytes(data)


def xplane(folder, job):
    planes, types, names, encoded = {}, {}, {}, {}

    def stat(name, value):
        key = field(1, names.setdefault(name, len(names) + 1))
        if isinstance(value, int):
            return key + field(3, value)
        return key + field(7, names.setdefault(value, len(names) + 1))

    def event(name, start, end, stats):
        own = field(4, stat("correlation_id", n)) if (n := stats.pop("correlation_id", 0)) else b""
        if (key := (name, *stats.items())) not in encoded:
            encoded[key] = (
                field(1, types.setdefault(name, len(types) + 1)),
                b"".join(field(4, stat(*item)) for item in stats.items()),
            )
        kind, shared = encoded[key]
        return field(
            4, kind + field(2, start * 1000) + field(3, (end - start) * 1000) + own + shared
        )

    for plane, line, spans in _xla_lines(job):
        events = b"".join(event(*span) for span in spans)
        planes.setdefault(plane, []).append(field(3, field(2, line) + field(3, 1000) + events))
    card = {
        "core_count": 304,
        "memory_size": 192 * 2**30,
        "compute_cap_major": 9,
        "compute_cap_minor": 4,
    }
    tail = b"".join(field(6, stat(*item)) for item in card.items())
    for number, table in ((4, types), (5, names)):
        tail += b"".join(
            field(number, field(1, n) + field(2, field(1, n) + field(2, text)))
            for text, n in table.items()
        )
    with (folder / "node1.xplane.pb").open("wb") as file:
        file.writelines(
            field(1, field(2, name) + b"".join(lines) + tail) for name, lines in planes.items()
        )
        file.write(field(4, "node1"))
    return folder / "node1.xplane.pb"


def pytorch(folder, job):
    def events():
        def span(category, name, pid, start, end, **args):
            times = {"ts": start / 1e3, "dur": (end - start) / 1e3}
            return {
                "ph": "X",
                "cat": category,
                "name": name,
                "pid": pid,
                "tid": 7,
                **times,
                "args": args,
            }

        for w in job.work():
            kind, name = ("gpu_memcpy", "Memcpy HtoD") if w.name == COPY else ("kernel", w.name)
            yield span(
                kind,
                name,
                0,
                w.start,
                w.end,
                device=0,
                context=1,
                stream=7,
                correlation=w.id,
                grid=[16, 1, 1],
                block=[256, 1, 1],
            )
            yield {
                "ph": "f",
                "id": w.id,
                "pid": 0,
                "tid": 7,
                "ts": w.start / 1e3,
                "cat": "ac2g",
                "name": "ac2g",
                "bp": "e",
            }
        for w, name in job.calls():
            yield span(
                "cuda_runtime", f"hip{name}", 500, w.called, w.called + 5_000, correlation=w.id
            )
            yield {
                "ph": "s",
                "id": w.id,
                "pid": 500,
                "tid": 7,
                "ts": w.called / 1e3,
                "cat": "ac2g",
                "name": "ac2g",
            }
        for _, text, start, end in job.ranges():
            text = text.replace("train step ", "ProfilerStep#").replace(
                "get_batch", "enumerate(DataLoader)"
            )
            shapes = {
                "Input Dims": [[4096, 4096], [4096, 4096]],
                "Input type": ["c10::BFloat16"] * 2,
            }
            kind = "cpu_op" if "::" in text else "user_annotation"
            yield span(kind, text.partition(",")[0], 500, start, end, **shapes)

    card = {"id": 0, "name": "AMD Instinct MI300X", "numSms": 304}
    outline = {"schemaVersion": 1, "deviceProperties": [card], "traceEvents": "@0"}
    return _write_json(folder / "job.pt.trace.json", outline, [map(json.dumps, events())])


WRITERS = {w.__name__: w for w in (nsight, rocpd, rpd, rocprof_csv, rocprof_json, xla_json, xplane)}
