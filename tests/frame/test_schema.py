from dataclasses import dataclass, field
from typing import Literal

import pytest

from leverbook import InputError
from leverbook.files import read_stored, replacing, write_json
from leverbook.schema import load


@dataclass
class Inner:
    rate: float = 1.0


@dataclass
class Outer:
    name: str
    count: int = 1
    fast: bool = True
    mode: Literal["SPX", "CPX"] = "SPX"
    env: dict[str, str] = field(default_factory=dict)
    inner: str | list[Inner] | None = None


TYPED = """\
name: 12345_6  # é
count: 010
fast: no
mode: cpx
env: {TIME: 12:30:00, COUNTRY: no, VERSION: 6.10}
inner:
  - &base {rate: 1e-4}
  - <<: *base
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_values_are_read_as_meant(tmp_path, encoding, line_end):
    (tmp_path / "a.yaml").write_bytes(TYPED.replace("\n", line_end).encode(encoding))
    env = {"TIME": "12:30:00", "COUNTRY": "no", "VERSION": "6.10"}
    assert load(tmp_path / "a.yaml", Outer) == Outer(
        "12345_6", 10, False, "CPX", env, [Inner(1e-4)] * 2
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: a\ncuont: 2", "unknown key 'cuont'; did you mean 'count'"),
        ("count: 2", "'name' is missing"),
        ("name: a\ncount: 2.5", "'count' must be a whole number"),
        ("name: a\nname: b", "line 2: 'name' is given twice"),
        ("name: a\ninner:\n  - rate: nan", r"'inner\[0\].rate' must be a number"),
        ("name: a\nenv:\n\tA: b", "line 3: .*indent with spaces"),
        ("name: a\ncount:\N{NO-BREAK SPACE}2\nfast: no", "remove the no-break spaces"),
        ("- a", "the file must be a mapping"),
        ("name: a\n---\nname: b", "several YAML documents"),
        ("name: &a [*a]", "refers to itself"),
    ],
)
def test_mistakes_name_the_file_and_the_key(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=f"a.yaml.*{message}"):
        load(tmp_path / "a.yaml", Outer)


def test_stored_files_are_strict_versioned_and_atomic(tmp_path):
    path = tmp_path / "result.json"
    write_json(path, {"format": 1, "x": float("nan")})
    with pytest.raises(RuntimeError), replacing(path) as scratch:
        scratch.write_text("half")
        raise RuntimeError
    assert list(tmp_path.iterdir()) == [path]
    assert read_stored(path) == {"format": 1, "x": None}
    write_json(path, {"format": 2})
    with pytest.raises(InputError, match="upgrade Leverbook"):
        read_stored(path)
