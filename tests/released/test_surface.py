"""What was released stays: commands, flags, notebook parameters, and names with their arguments.

`v1/` was written by commit c62bacf. Nothing in it is ever edited; a release adds a folder.
"""

import json
from pathlib import Path

import pytest

from support import ROOT, surface

RELEASED = json.loads((Path(__file__).parent / "v1" / "surface.json").read_text())


def accepts(now, then):
    """Can every call that suited the signature `then` be made of `now`?"""

    def positional(words):
        named = [word.rstrip("=") for word in words]
        return named[: next((i for i, word in enumerate(named) if word[0] == "*"), len(named))]

    now, then = now.split(), then.split()
    order_holds = positional(now)[: len(positional(then))] == positional(then)
    kept = all(word in now or f"{word}=" in now for word in then if word != "*")
    added_are_optional = all(word in then or word[-1] == "=" or word[0] == "*" for word in now)
    return order_holds and kept and added_are_optional


@pytest.mark.parametrize(
    ("now", "verdict"),
    [
        ("a b= * c=", True),
        ("a= b= d= * c= e=", True),
        ("a b * c=", False),
        ("a d= b= * c=", False),
        ("a * b= c=", False),
        ("a b= * c= d", False),
        ("a b=", False),
    ],
)
def test_the_comparison_of_signatures(now, verdict):
    assert accepts(now, "a b= * c=") is verdict


def test_commands_keep_their_flags():
    now = surface.flags()
    lost = {name: set(flags) - set(now[name]) for name, flags in RELEASED["commands"].items()}
    assert not {name: flags for name, flags in lost.items() if flags}


@pytest.mark.parametrize(("name", "parameters"), RELEASED["parameters"].items())
def test_notebooks_keep_their_parameters(name, parameters):
    assert set(parameters) <= set(surface.parameters(ROOT / "notebooks" / f"{name}.ipynb"))


def test_names_keep_their_arguments():
    tops = [name for name in RELEASED["names"] if ":" not in name]
    now = {key: value for name in tops for key, value in surface.describe(name).items()}
    assert not RELEASED["names"].keys() - now.keys()
    changed = {
        name: (then, now[name])
        for name, then in RELEASED["names"].items()
        if then is not None and not accepts(now[name], then)
    }
    assert not changed
