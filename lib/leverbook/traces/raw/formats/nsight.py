"""Nsight Systems: the SQLite export, and the `.nsys-rep` that `nsys` turns into one."""

from __future__ import annotations

import re
import shlex
import shutil
import subprocess
from typing import Any

import numpy as np

from leverbook.errors import InputError
from leverbook.traces.raw.formats.database import Database, open_database
from leverbook.traces.raw.formats.records import GpuInfo, Records, copy_name, distinct
from leverbook.traces.raw.formats.unpack import scratch_folder, unpacked

MAX_EXPORT_S = 3600
RECORD = "nsys profile --trace=cuda,nvtx --cuda-graph-trace=node --pytorch=autograd-shapes-nvtx"
_KNOWN_SCHEMAS = ("2", "3")
_CUPTI = "CUPTI_ACTIVITY_KIND_"
_COPY_KINDS = "? HtoD DtoH HtoA AtoH AtoA AtoD DtoA DtoD HtoH PtoP HtoD DtoH DtoD".split()  # noqa: SIM905
_MEMORY_KINDS = ("Pageable", "Pinned", "Device", "Array", "Managed", "Device", "Managed")
# Pushed and popped, or started and ended; the second pair are those of NVTXT files.
_RANGE_TYPES = "59, 60, 70, 71"
_CALL_VERSION = re.compile(r"(?:_v\d+|_pt(?:sz|ds))+$")


def is_export(database: Database) -> bool:
    # nvprof's databases have the CUPTI tables too, in another layout, and a StringTable.
    is_nvprof = database.has("StringTable")
    return database.has("StringIds") or (database.has(_CUPTI + "RUNTIME") and not is_nvprof)


def read_report(records: Records) -> None:
    """Export a `.nsys-rep` to a temporary folder, and read that."""
    path = records.path
    if not (nsys := shutil.which("nsys")):
        raise InputError(
            f"{path}: only nsys can open it, and nsys is not on the PATH; where it is installed, "
            f"run `nsys export --type=sqlite {shlex.quote(path.name)}` and give the .sqlite file."
        )
    with scratch_folder() as folder, unpacked(path) as file:
        report, export = folder / "report.nsys-rep", folder / "report.sqlite"
        report.symlink_to(file.absolute())
        command = [nsys, "export", "--type=sqlite", f"--output={export}", str(report)]
        try:
            done = subprocess.run(
                command, capture_output=True, stdin=subprocess.DEVNULL, timeout=MAX_EXPORT_S
            )
            said = (done.stderr.strip() or done.stdout).decode(errors="replace")
            failure = None if export.exists() and not done.returncode else said or "no output"
        except (OSError, subprocess.TimeoutExpired) as error:
            failure = str(error)
        if failure:
            raise InputError(
                f"{path}: nsys could not export it ({' '.join(failure.split())[-300:]}); run "
                "`nsys export --type=sqlite` on it with an nsys at least as new as the recording's."
            )
        with open_database(export, path) as database:
            read(records, database)


def read(records: Records, database: Database) -> None:
    # Only the names of work are fetched: other strings hold the job's environment.
    _gpu_work(records, database)
    version = _schema_version(database)
    if version and version.partition(".")[0] not in _KNOWN_SCHEMAS:
        records.warnings.append(
            f"Its export schema, {version}, is unknown to Leverbook, which knows 2 and 3; "
            "it was read by column name, so check a figure against `nsys stats`."
        )
    if not any(map(records.has, ("kernel", "copy", "fill"))):
        raise _no_gpu_work(records, database)
    for table in filter(database.has, (_CUPTI + "RUNTIME", _CUPTI + "DRIVER")):
        strings = _Strings(database, _CALL_VERSION)
        for start, end, name, thread, ids in database.integers(
            "start; end; nameId; globalTid; correlationId", table
        ):
            names = records.named(name, strings)
            records.add("call", start, end, names, thread >> 24, thread, correlation=ids)
    if database.has("NVTX_EVENTS"):
        text_id = database.column("NVTX_EVENTS", "textId", default="NULL")
        for start, end, thread, texts in database.texts(
            "start; end; globalTid",
            f"ifnull(text, (SELECT value FROM StringIds WHERE id = {text_id}))",
            f"NVTX_EVENTS WHERE eventType IN ({_RANGE_TYPES}) AND end IS NOT NULL",
        ):
            records.add_ranges(start, end, texts, thread >> 24, thread)
    _describe(records, database)


class _Strings(dict[int, str]):
    def __init__(self, database: Database, drop: re.Pattern[str] | None = None) -> None:
        self._database, self._drop = database, drop

    def get(self, key: int, default: Any = None) -> Any:
        if key not in self:
            found = self._database.rows("SELECT value FROM StringIds WHERE id = ?", key)
            text = str(found[0][0]) if found else ""
            self[key] = self._drop.sub("", text) if self._drop else text
        return self[key] or default


def _gpu_work(records: Records, database: Database) -> None:
    def batches(kind: str, *more: tuple[str, ...]) -> Any:
        if not database.has(table := _CUPTI + kind):
            return
        absent = "-1"
        optional = "".join(f"; {database.column(table, *c, default=absent)}" for c in more)
        for start, end, gpu, stream, ids, process, *rest in database.integers(
            f"start; end; deviceId; streamId; correlationId; globalPid{optional}", table
        ):
            place = {"process": process >> 24, "lane": stream, "gpu": gpu, "correlation": ids}
            yield {"start": start, "end": end, **place}, rest

    strings = _Strings(database)
    for common, (name,) in batches("KERNEL", ("demangledName", "shortName", "mangledName")):
        records.add("kernel", name=records.named(name, strings, "kernel"), **common)
    for common, (size, *kinds) in batches(
        "MEMCPY", ("bytes",), ("copyKind",), ("srcKind",), ("dstKind",)
    ):
        keys, group = distinct(*kinds)
        names = records.names.encode(
            copy_name(_at(_COPY_KINDS, kind), _at(_MEMORY_KINDS, src), _at(_MEMORY_KINDS, dst))
            for kind, src, dst in keys
        )
        records.add("copy", name=names[group], bytes=size, **common)
    for common, (size,) in batches("MEMSET", ("bytes",)):
        records.add("fill", name=records.names["Memset (Device)"], bytes=size, **common)
    graphs = 0
    for common, (graph,) in batches("GRAPH_TRACE", ("graphId",)):
        graphs += len(graph)
        records.add("kernel", name=records.named(graph, {}, "CUDA graph"), **common)
    if graphs:
        records.warnings.append(
            f"{graphs:,} CUDA graph launches were recorded without their kernels, so each counts "
            "as one kernel that is busy throughout; record with --cuda-graph-trace=node."
        )


def _at(names: Any, number: int) -> str:
    return names[number] if 0 <= number < len(names) else ""


def _describe(records: Records, database: Database) -> None:
    for (epoch_ns,) in database.optional("SELECT utcEpochNs FROM TARGET_INFO_SESSION_START_TIME"):
        records.epoch_ns = int(epoch_ns or 0)
    hosts = database.optional("SELECT value FROM TARGET_INFO_SYSTEM_ENV WHERE name = 'Hostname'")
    # Display adapters are listed too, without multiprocessors.
    cards = {
        number: (str(name), int(units), memory if isinstance(memory, int) else None)
        for number, name, units, memory in database.optional(
            "SELECT id, name, smCount, totalMemory FROM TARGET_INFO_GPU WHERE smCount > 0"
        )
    }
    physical = {
        (pid, seen_as): number
        for number, seen_as, pid in database.optional(
            "SELECT gpuId, cudaId, pid FROM TARGET_INFO_CUDA_DEVICE"
        )
    }
    by_ordinal = dict(
        database.optional("SELECT cuDevice, id FROM TARGET_INFO_GPU WHERE smCount > 0")
    )
    collective_users = _collective_users(records)
    used = {track[:2] for track in records.tracks if track[1] >= 0}
    pairs = {(gpu, physical.get((process & 0xFFFFFF, gpu))) for process, gpu in used}
    # The job's own numbers are kept, unless its processes number the GPUs differently.
    agree = len(pairs) == len({gpu for gpu, _ in pairs}) == len({number for _, number in pairs})
    for process, gpu in used:
        pid = process & 0xFFFFFF
        number = physical.get((pid, gpu))
        label = str(gpu if agree or number is None else number)
        # NCCL refuses two ranks on one GPU, so these each saw only their own, as the same number.
        rivals = {user for user, on in collective_users if on == gpu}
        if number is None and process in rivals and len(rivals) > 1:
            label = f"{gpu} of process {pid}"
        card = cards.get(by_ordinal.get(gpu) if number is None else number)
        if len(set(cards.values())) == 1:
            card = next(iter(cards.values()))
        records.gpus[process, gpu] = GpuInfo(label, *(card or ()))
        records.processes[process].host = str(hosts[0][0]) if hosts else None


def _collective_users(records: Records) -> set[tuple[int, int]]:
    kernels, tracks = records.table("kernel"), list(records.tracks)
    is_nccl = np.array([name.startswith("nccl") for name in records.names], bool)
    return {tracks[track][:2] for track in np.unique(kernels["track"][is_nccl[kernels["name"]]])}


def _schema_version(database: Database) -> str | None:
    for table in ("META_DATA_EXPORT", "EXPORT_META_DATA"):
        query = f"SELECT value FROM {table} WHERE name = 'EXPORT_SCHEMA_VERSION'"
        if rows := database.optional(query):
            return str(rows[0][0])[:20]
    return None


def _no_gpu_work(records: Records, database: Database) -> InputError:
    query = "SELECT text FROM DIAGNOSTIC_EVENT WHERE severity IN (2, 3) AND text LIKE '%CUDA%'"
    said = " ".join(
        dict.fromkeys(" ".join(str(row[0]).split()) for row in database.optional(query))
    )
    return InputError(
        f"{records.path}: has no table of CUDA kernels, so it shows no GPU work"
        + (f' (Nsight Systems noted: "{said[:400]}")' if said else "")
        + "; check that the job reaches the GPU and that nsys is as new as the driver, "
        f"and record again with `{RECORD}`."
    )
