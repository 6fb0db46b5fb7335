import re
import shlex

import pytest

import layoutmath
from layoutmath import cli


def test_the_version(capsys):
    assert cli.main(["--version"]) == 0
    assert capsys.readouterr().out == f"layoutmath {layoutmath.__version__}\n"


@pytest.mark.parametrize("words", [[], *([command] for command in cli.COMMANDS)], ids=" ".join)
def test_help_ends_with_examples_that_the_command_accepts(capsys, words):
    assert cli.main([*words, "--help"]) == 0
    examples = capsys.readouterr().out.partition("\nexamples:\n")[2].splitlines()
    assert len(examples) > 1
    for example in examples:
        program, *arguments = shlex.split(re.split(r"\s{2,}", example.strip())[0])
        assert [program, *arguments[: len(words)]] == ["layoutmath", *words]
        if "--help" not in arguments:
            cli._parser(arguments[0]).parse_args(arguments)
