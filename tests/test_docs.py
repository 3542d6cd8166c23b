import doctest
import inspect
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

import lightning_freq
from lightning_freq import cli, load_config
from lightning_freq.parsing import from_argument
from lightning_freq.studies.definition import load_study
from tests import tiny

DOCS = tiny.CHECKOUT / "docs"
PAGES = [*sorted(tiny.CHECKOUT.glob("*.md")), *sorted(DOCS.glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=str)
def test_the_python_examples_run_and_their_assertions_hold(page):
    torch.manual_seed(0)
    code = "\n".join(blocks(page, "python"))
    assert "assert " in code
    exec(code, {"__name__": "example"})


def test_every_command_has_valid_settings():
    text = "\n".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    commands = re.findall(r"^lightning-freq (.*)", text, re.M)
    assert len(commands) > 10
    Path("my.py").touch()
    np.save("cross.npy", np.ones((32, 32)))
    for command in commands:
        arguments, rest = cli._parser().parse_known_args(shlex.split(command, comments=True))
        settings, files = (
            getattr(arguments, "settings", []) + rest,
            getattr(arguments, "config", []),
        )
        files = [name for name in files if not name.endswith(".yaml")]
        if command.startswith("study"):
            load_study(arguments.name, files, [*map(from_argument, settings)])
        else:
            load_config(*settings, files=files)


def test_the_example_study_has_an_evaluation_for_each_model():
    Path("widths.yaml").write_text(*blocks(DOCS / "studies.md", "yaml"))
    assert [[run.command for run in job] for job in load_study("widths.yaml", [], []).jobs] == [
        ["train", "eval"]
    ] * 2


def test_every_link_leads_to_a_file():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), (page, target)


def test_the_settings_page_is_what_the_code_says(capsys):
    runpy.run_path(str(DOCS / "settings.py"), run_name="__main__")
    page = capsys.readouterr().out
    assert (DOCS / "settings.md").read_text() == page, "run `make docs`"
    assert set(re.findall(r"^\| `([\w.]+)` \|", page, re.M)) == set(load_config().flat())


def test_every_public_name_imports():
    assert all(getattr(lightning_freq, name).__name__ == name for name in lightning_freq.__all__)
    assert "train" in dir(lightning_freq)


def test_the_api_page_names_every_public_name():
    assert set(re.findall(r"`(\w+)[`(]", (DOCS / "api.md").read_text())) >= {
        *lightning_freq.__all__
    }


@pytest.mark.parametrize("name", lightning_freq.__all__)
def test_a_public_name_explains_each_argument_and_has_an_example_that_runs(name):
    public = getattr(lightning_freq, name)
    text = inspect.getdoc(public)
    if not (inspect.isclass(public) and issubclass(public, Exception)):
        assert [one for one in inspect.signature(public).parameters if f"{one}:" not in text] == []
    names = vars(inspect.getmodule(public)) | {"torch": torch}
    example = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    assert example.examples
    assert doctest.DocTestRunner().run(example).failed == 0
