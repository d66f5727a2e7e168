"""An error names the argument to a Python caller, and the key to a command's user."""

import ast
import re
from pathlib import Path

import pytest

import torchbandits
from torchbandits.environments import Table
from torchbandits.harness import cli, rank
from torchbandits.harness.errors import in_command_words

TABLE = ["env=table", "env.path=rows.csv", "env.label=side"]


@pytest.mark.parametrize(
    ("library", "command"),
    [
        ("set `header=False`, or `skip_rows=2`", "set env.header=false, or env.skip_rows=2"),
        ('the file\'s `decimal=","`', "the file's \"env.decimal=','\""),
        ('use `policy="ucb"` with `map=NAME`', "use policy=ucb with policy.map=NAME"),
        ("`Images`, or `features=text_maps()`", "env=images, or features=text"),
        ("the column '`text`' (`text`)", "the column '`text`' (env.text)"),
        ("torch says `weights_only=True`", "torch says `weights_only=True`"),
    ],
)
def test_names_become_overrides(library, command):
    assert in_command_words(library, "env") == command


def test_one_fault_is_told_in_each_callers_words(shell):
    with pytest.raises(FileNotFoundError, match="`path`"):
        Table("missing.csv", "side")
    assert "env.path" in shell.refusal(*TABLE, "env.path=missing.csv", main=cli.main)
    assert "log.path" in shell.refusal("log.path=missing.csv", main=rank.main)


def test_no_message_below_the_commands_is_in_their_words():
    override = re.compile(
        r"\b(env|log)\.(?!arms)[a-z_]++(?!\()|\benv=|\b(policy|features)=[a-z_]++(?!\()"
    )
    package, found = Path(torchbandits.__file__).parent, []
    for path in set(package.rglob("*.py")) - set(package.glob("harness/**/*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = [str(n.value) for n in nodes if isinstance(n, ast.Constant) and n not in docstrings]
        found += [f"{path.name}: {text}" for text in texts if override.search(text)]
    assert not found
