"""rocprofv3's database, rocpd. A merged file holds several recordings, each with its `guid`."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

import numpy as np

from leverbook.traces.raw.formats.database import Database
from leverbook.traces.raw.formats.records import GpuInfo, Records, copy_name

_KNOWN_SCHEMAS = ("3", "4")
_JOINED = "{} R JOIN rocpd_event E ON E.id = R.event_id AND E.guid = R.guid WHERE R.guid = ?"
# Schema 4 keeps a record's times and its place in tables of their own.
_AS_SCHEMA_3 = """(
    SELECT X.*, S.value AS start, F.value AS end, T.pid, T.tid, T.agent_id, T.stream_id FROM {} X
    JOIN rocpd_timestamp S ON S.id = X.start_id AND S.guid = X.guid
    JOIN rocpd_timestamp F ON F.id = X.end_id AND F.guid = X.guid
    JOIN rocpd_track T ON T.id = X.track_id AND T.guid = X.guid
)"""
_MESSAGE = "CASE WHEN json_valid({0}) THEN json_extract({0}, '$.message') END"


def is_rocpd(database: Database) -> bool:
    return any(name.startswith(("rocpd_kernel_dispatch", "rocpd_info")) for name in database.tables)


def read(records: Records, database: Database) -> None:
    query = "SELECT value FROM rocpd_metadata WHERE tag = 'schema_version'"
    for version in {str(row[0])[:20] for row in database.optional(query)}:
        if version.partition(".")[0] not in _KNOWN_SCHEMAS:
            records.warnings.append(
                f"Its rocpd schema, {version}, is unknown to Leverbook, which knows 3 and 4; "
                "it was read by column name, so check a figure against `rocpd summary`."
            )
    guids = [guid for (guid,) in database.rows("SELECT DISTINCT guid FROM rocpd_info_process")]
    for number, guid in enumerate(guids):
        _Recording(records, database, guid, number << 32).read()


class _Recording:
    def __init__(self, records: Records, database: Database, guid: str, base: int) -> None:
        self._records, self._database, self._guid = records, database, guid
        # Process ids repeat between hosts.
        self._base = base
        self._strings = dict(self._rows("id, string", "rocpd_string"))

    def read(self) -> None:
        gpus = self._describe()
        self._kernels()
        self._copies(gpus)
        self._regions()
        self._counters()

    def _rows(self, columns: str, table: str) -> list[Any]:
        return self._database.rows(f"SELECT {columns} FROM {table} WHERE guid = ?", self._guid)

    def _timed(self, table: str) -> str:
        """Return a table of records as SQL, with the columns that schema 3 gives it."""
        is_split = self._database.column(table, "start_id", default="")
        return _AS_SCHEMA_3.format(table) if is_split else table

    def _integers(self, columns: str, table: str, condition: str = "") -> Any:
        source = _JOINED.format(self._timed(table)) + condition
        return self._database.integers(columns, source, self._guid)

    def _describe(self) -> list[int]:
        records, database = self._records, self._database
        hosts = database.optional("SELECT guid, hostname FROM rocpd_info_node")
        host = dict(hosts).get(self._guid)
        place = f" on {host}" if len({name for _, name in hosts}) > 1 else ""
        gpus = {}
        for agent, kind, index, name, more in self._rows(
            "id, type, type_index, product_name, extdata", "rocpd_info_agent"
        ):
            if kind == "GPU":
                units = _object(more).get("cu_count")
                gpus[agent] = GpuInfo(f"{index}{place}", name and str(name), units and int(units))
        for process, environment in self._rows("id, environment", "rocpd_info_process"):
            info = records.processes[self._base + process]
            info.host = host and str(host)
            # Only these two are taken from the environment, which can hold secrets.
            rank, size = (str(_object(environment).get(key)) for key in ("RANK", "WORLD_SIZE"))
            if rank.isdecimal() and size.isdecimal():
                info.rank, info.world_size = int(rank), int(size)
            records.gpus |= {(self._base + process, agent): gpu for agent, gpu in gpus.items()}
        return list(gpus)

    def _symbols(self) -> dict[int, str]:
        return dict(self._rows("id, ifnull(display_name, kernel_name)", "rocpd_info_kernel_symbol"))

    def _kernels(self) -> None:
        records, symbols = self._records, self._symbols()
        for start, end, kernel, process, lane, gpu, ids in self._integers(
            "R.start; R.end; kernel_id; pid; stream_id; agent_id; E.stack_id",
            "rocpd_kernel_dispatch",
        ):
            name = records.named(kernel, symbols, "kernel")
            records.add(
                "kernel", start, end, name, self._base + process, lane, gpu=gpu, correlation=ids
            )

    def _copies(self, gpus: list[int]) -> None:
        if not self._database.has("rocpd_memory_copy"):
            return
        for batch in self._integers(
            "R.start; R.end; name_id; pid; stream_id; src_agent_id; dst_agent_id; size; E.stack_id",
            "rocpd_memory_copy",
        ):
            on_gpu = np.isin(batch[5], gpus) | np.isin(batch[6], gpus)
            start, end, name, process, lane, source, target, size, ids = batch[:, on_gpu]
            texts = {key: copy_name(str(self._strings.get(key))) for key in set(name.tolist())}
            self._records.add(
                "copy",
                *(start, end, self._records.named(name, texts), self._base + process, lane),
                gpu=np.where(np.isin(source, gpus), source, target),
                correlation=ids,
                bytes=size,
            )

    def _regions(self) -> None:
        if not self._database.has("rocpd_region"):
            return

        categories = self._strings
        if self._database.has("rocpd_info_category"):
            categories = dict(self._rows("id, upper(name)", "rocpd_info_category"))

        def among(*prefixes: str) -> str:
            ids = (int(i) for i, text in categories.items() if str(text).startswith(prefixes))
            return f" AND E.category_id IN ({', '.join(map(str, ids))})"

        records = self._records
        for start, end, name, process, thread, ids in self._integers(
            "R.start; R.end; name_id; pid; tid; E.stack_id",
            "rocpd_region",
            among("HIP_RUNTIME_API"),
        ):
            names = records.named(name, self._strings)
            records.add("call", start, end, names, self._base + process, thread, correlation=ids)
        for start, end, name, process, thread, texts in self._database.texts(
            "R.start; R.end; name_id; pid; tid",
            f"ifnull({_MESSAGE.format('E.extdata')}, {_MESSAGE.format('R.extdata')})",
            _JOINED.format(self._timed("rocpd_region")) + among("MARKER_CORE", "RCCL_API"),
            self._guid,
        ):
            texts = [
                t or self._strings.get(i, "") for t, i in zip(texts, name.tolist(), strict=True)
            ]
            records.add_ranges(start, end, texts, self._base + process, thread)

    def _counters(self) -> None:
        database = self._database
        if not database.optional("SELECT 1 FROM rocpd_pmc_event LIMIT 1"):
            return
        # A counter has a row for each block of the chip that counts.
        rows = database.rows(
            "SELECT K.kernel_id, I.name, total(P.value), K.end - K.start FROM rocpd_pmc_event P "
            "JOIN rocpd_info_pmc I ON I.id = P.pmc_id AND I.guid = P.guid "
            f"JOIN {self._timed('rocpd_kernel_dispatch')} K "
            "ON K.event_id = P.event_id AND K.guid = P.guid "
            "WHERE P.guid = ? GROUP BY K.id, I.name",
            self._guid,
        )
        if rows:
            kernel, counter, value, duration = map(np.array, zip(*rows, strict=True))
            names = self._records.named(kernel, self._symbols(), "kernel")
            self._records.add_counters(names, counter, value, duration)


def _object(text: Any) -> dict[str, Any]:
    with suppress(TypeError, ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    return {}
