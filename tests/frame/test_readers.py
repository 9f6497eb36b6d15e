"""The shared readers give a result or an InputError on damaged input, and nothing else."""

import gzip
import json
import shutil
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from isal import isal_zlib

from leverbook import InputError
from leverbook.commands.common import StageOptions
from leverbook.files import read_records
from leverbook.reports.history import read_history
from leverbook.text.gunzip import inflate
from leverbook.text.hosts import collect_hosts, expand_hosts
from support import ROOT
from support.mutations import mutated_bytes, mutated_json

PROVENANCE = {
    "format": 1,
    "created": "2026-01-02T03:04:05+00:00",
    "directory": "/project",
    "commit": "abc1234",
    "parameters": {"workload": "job.yaml", "command": ["python", "train.py"]},
}


@pytest.mark.parametrize("stage", ["analyze", "plan", "sweep"])
@given(data=st.data())
def test_a_file_of_parameters(tmp_path_factory, stage, data):
    lines = (ROOT / "parameters" / f"{stage}.yaml").read_text().splitlines(True)
    path = tmp_path_factory.getbasetemp() / "parameters.yaml"
    path.write_bytes(data.draw(mutated_bytes("".join(x for x in lines if x[0] != "#"))))
    try:
        assert isinstance(StageOptions(None, (str(path),), (), None).parameters(stage), dict)
    except InputError as error:
        assert str(path) in str(error)


@given(mutated_bytes("node[01-03,7],gpu7 rack[1-2]-n[1-2]"))
def test_a_host_list(data):
    with suppress(InputError):
        hosts = expand_hosts(data.decode(errors="replace"))
        assert set(expand_hosts(collect_hosts(hosts))) == set(hosts)


def test_a_host_list_too_long_for_any_cluster_is_refused():
    with pytest.raises(InputError, match="over 100,000 hosts"):
        expand_hosts("a[1-99999]b[1-99999]")


@given(mutated_bytes('{"format": 1, "event": "start"}\n{"event": "pair", "ratio": [1.5]}\n'))
def test_a_journal(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "ledger.jsonl"
    path.write_bytes(data)
    with suppress(InputError):
        assert all(isinstance(record, dict) for record in read_records(path, 1, "start again"))


@given(mutated_bytes(gzip.compress(b"one\n" * 50, mtime=0) + gzip.compress(b"two\n", mtime=0)))
def test_gzip_is_unpacked_as_the_standard_library_does_or_said_to_be_damaged(data):
    with suppress(EOFError, isal_zlib.error):
        unpacked = b"".join(inflate([data], "x.gz"))
        assert unpacked == gzip.decompress(data)


@pytest.mark.parametrize("name", ["result.json", "manifest.json", "provenance.json"])
@settings(max_examples=100)
@given(data=st.data())
def test_history_lists_a_folder_whatever_its_files_hold(tmp_path_factory, name, data):
    folder = tmp_path_factory.mktemp("history")
    for stored in ("result.json", "manifest.json"):
        shutil.copy(ROOT / "tests/released/v1/folders/run" / stored, folder)
    (folder / "provenance.json").write_text(json.dumps(PROVENANCE))
    sample = json.loads((folder / name).read_text())
    (folder / name).write_text(json.dumps(data.draw(mutated_json(sample))))
    has_a_stage = json.loads((folder / "result.json").read_text()).get("stage") is not None
    assert len(read_history(folder)) == has_a_stage
