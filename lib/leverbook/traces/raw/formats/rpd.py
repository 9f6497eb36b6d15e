"""RPD, the database that rocmProfileData's `runTracer.sh` writes for a process and its children."""

from __future__ import annotations

import numpy as np

from leverbook.traces.raw.formats.database import Database
from leverbook.traces.raw.formats.records import Records, copy_name

_KNOWN_SCHEMAS = ("1", "2", "3")


def is_rpd(database: Database) -> bool:
    return database.has("rocpd_op") or database.has("rocpd_api")


def read(records: Records, database: Database) -> None:
    query = "SELECT value FROM rocpd_metadata WHERE tag = 'schema_version'"
    for version in {str(row[0])[:20] for row in database.optional(query)} - {*_KNOWN_SCHEMAS}:
        records.warnings.append(
            f"Its RPD schema, {version}, is unknown to Leverbook, which knows 1 to 3; "
            "it was read by column name, so check a figure against its `top` view."
        )
    strings = {key: str(text) for key, text in database.rows("SELECT id, string FROM rocpd_string")}
    calls, owners = _host(records, database, strings)
    _gpu_work(records, database, strings, calls, owners)


def _host(
    records: Records, database: Database, strings: dict[int, str]
) -> tuple[np.ndarray, np.ndarray]:
    """Add calls and ranges. Return the calls' ids in order, and each one's process."""

    def among(*prefixes: str) -> str:
        ids = (str(int(key)) for key, text in strings.items() if text.startswith(prefixes))
        return f"rocpd_api WHERE apiName_id IN ({', '.join(ids)})"

    # Ids carry the session in their upper half, so each call goes by its place among them.
    batches = list(
        database.integers(
            "start; end; apiName_id; pid; tid; id", among("hip", "cu") + " ORDER BY id"
        )
    )
    done = 0
    for start, end, name, process, thread, ids in batches:
        place = np.arange(done + 1, (done := done + len(ids)) + 1)
        names = records.named(name, strings)
        records.add("call", start, end, names, process, thread, correlation=place)
    texts = "rocpd_ustring" if database.has("rocpd_ustring") else "rocpd_string"
    for start, end, process, thread, words in database.texts(
        "start; end; pid; tid",
        f"(SELECT string FROM {texts} WHERE id = args_id)",
        among("UserMarker"),
    ):
        records.add_ranges(start, end, words, process, thread)
    calls, owners = (np.concatenate([np.empty(0, int), *(b[i] for b in batches)]) for i in (5, 3))
    return calls, owners


def _gpu_work(
    records: Records,
    database: Database,
    strings: dict[int, str],
    calls: np.ndarray,
    owners: np.ndarray,
) -> None:
    links = np.concatenate(
        [np.empty((2, 0), int), *database.integers("op_id; api_id", "rocpd_api_ops")], axis=1
    )
    links = links[:, np.argsort(links[0], kind="stable")]
    sizes = {
        call: size
        for call, size in database.optional("SELECT api_ptr_id, size FROM rocpd_copyapi")
        if isinstance(size, int)
    }
    for start, end, name, kind, gpu, queue, op in database.integers(
        "start; end; description_id; opType_id; gpuId; queueId; id", "rocpd_op"
    ):
        call = np.append(links[1], 0)[_position(links[0], op)]
        place = _position(calls, call)
        # Work whose call was not recorded has no known process.
        process = np.append(owners, -1)[place]
        for number in np.unique(kind).tolist():
            rows, text = kind == number, strings.get(number, "")
            details = {"gpu": gpu[rows], "correlation": place[rows] + 1}
            if text.startswith("Copy"):
                role, names = "copy", np.array(records.names[copy_name(text)])
                details["bytes"] = np.array([sizes.get(key, -1) for key in call[rows].tolist()])
            elif text.startswith(("Fill", "Memset")):
                role, names = "fill", np.array(records.names["Memset (Device)"])
            elif text.startswith(("Barrier", "Marker")):
                continue
            else:
                role, names = "kernel", records.named(name[rows], strings, "kernel")
            records.add(role, start[rows], end[rows], names, process[rows], queue[rows], **details)


def _position(ordered: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return where each wanted id is, or -1."""
    place = np.searchsorted(ordered, wanted)
    return np.where(np.append(ordered, -1)[place] == wanted, place, -1)
