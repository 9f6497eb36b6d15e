import errno
import os
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leverbook import InputError
from leverbook.files import (
    append_record,
    read_records,
    read_stored,
    read_text,
    writable_cache_folder,
    write_json,
    write_text,
)
from leverbook.schema import read_yaml
from leverbook.stage import stage_folder
from leverbook.text.hosts import expand_hosts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_text_is_read_however_it_was_saved(tmp_path, encoding):
    text = "name: café – 5 µs\r\nnodes: 2\r\n"
    (tmp_path / "a").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a") == text.replace("\r", "")


@pytest.mark.parametrize("text", ["n01 n02", "n01, n02", "n[01-02]", "n01\nn02", ["n01", "n02"]])
def test_a_host_list_is_read_however_it_was_typed(text):
    assert expand_hosts(text) == ["n01", "n02"]


def test_a_trace_given_as_yaml_is_refused_by_its_size(tmp_path):
    (tmp_path / "trace.json").write_text("[" + "1," * 2**20)
    with pytest.raises(InputError, match=r"trace.json: is over 1 MiB"):
        read_yaml(tmp_path / "trace.json")


def test_a_missing_field_is_a_sentence_at_any_depth(tmp_path):
    write_json(tmp_path / "a.json", {"format": 1, "jobs": [{"id": 1}]})
    stored = read_stored(tmp_path / "a.json")
    with pytest.raises(InputError, match=r"a.json: lacks the field 'state'; restore it"):
        stored["jobs"][0]["state"]
    assert pickle.loads(pickle.dumps(stored)) == stored


@given(st.integers(0, 50))
def test_a_journal_cut_anywhere_keeps_its_whole_lines_and_goes_on(tmp_path_factory, size):
    path = tmp_path_factory.mktemp("journal") / "a.jsonl"
    records = [{"format": 1, "n": n} for n in range(3)]
    for record in records[:2]:
        append_record(path, record)
    whole = path.read_bytes()[:size].count(b"}")
    os.truncate(path, min(size, path.stat().st_size))
    append_record(path, records[2])
    assert read_records(path, remedy="mend it") == [*records[:whole], records[2]]


def test_a_result_cut_anywhere_does_not_keep_its_stage_out(tmp_path):
    write_json(tmp_path / "result.json", {"format": 1, "stage": "plan", "summary": "Fine."})
    whole = (tmp_path / "result.json").read_bytes()
    for size in range(len(whole)):
        (tmp_path / "result.json").write_bytes(whole[:size])
        assert stage_folder("plan", tmp_path) == tmp_path
    for theirs in ('{"accuracy": 0.9}', "accuracy 0.9", "[1]"):
        (tmp_path / "result.json").write_text(theirs)
        with pytest.raises(InputError, match="is not Leverbook's; move it"):
            stage_folder("plan", tmp_path)


@pytest.mark.parametrize(
    ("number", "remedy"),
    [(errno.ENOSPC, "free some space"), (errno.EDQUOT, "quota"), (errno.EFBIG, "ulimit")],
)
def test_a_failed_write_is_a_sentence_and_keeps_the_old_file(tmp_path, monkeypatch, number, remedy):
    def fail(_):
        raise OSError(number, os.strerror(number))

    write_text(tmp_path / "a", "old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(InputError, match=f"a: cannot be written .*{remedy}"):
        write_text(tmp_path / "a", "new")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_without_a_cache_the_sample_goes_to_a_temporary_folder(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    write_text(path := writable_cache_folder("samples") / "a", "fine")
    assert path.read_text() == "fine"
