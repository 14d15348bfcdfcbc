"""Promises about the code as a whole, and the docs' examples."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main
from typer.testing import CliRunner

from sealfed import Config
from sealfed.cli import app

ROOT = Path(__file__).parents[1]
SOURCES = {path: path.read_text() for path in (ROOT / "src").rglob("*.py")}
PAGES = [*ROOT.glob("*.md"), *sorted((ROOT / "docs").glob("*.md"))]


def loaded_by(statement):
    code = f"import sys; {statement}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_the_server_needs_neither_torch_nor_the_code_that_holds_a_key():
    loaded = loaded_by("import sealfed.runtime.deploy.server; from sealfed import add")
    assert not loaded & {"torch", "sealfed.protection.ckks.key"}


def test_help_imports_nothing_heavy():
    assert not loaded_by("import sealfed.cli") & {"torch", "numpy", "pydantic", "tenseal"}


def test_only_the_ckks_package_imports_tenseal():
    users = [path for path, text in SOURCES.items() if re.search(r"(import|from) tenseal", text)]
    assert {path.parent.name for path in users} == {"ckks"}


def test_nothing_is_unpickled():
    assert not [
        path
        for path, text in SOURCES.items()
        if re.search(
            r"(import|from) pickle|allow_pickle|read_pickle|(?<!safetensors\.)torch\.load", text
        )
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere_and_its_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {}
    for link in re.findall(r"\]\((?!https:)([^)#]+)", text):
        assert (page.parent / link).exists()
    for language, code in re.findall(r"(?s)```(python|toml)\n(.*?)```", text):
        if language == "python":
            exec(code, names)
        else:
            Path("study.toml").write_text(code)
            Config.load("study.toml")


def commands(page):
    blocks = re.findall(r"(?s)```sh\n(.*?)```", page.read_text(encoding="utf-8"))
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("sealfed ")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_are_valid(page, tmp_path, monkeypatch):
    """They are run too, unless they need a download, a user's data or several terminals."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    for name, *words in commands(page):
        assert typer.main.get_command(app).commands[name].make_context(name, list(words)).params
        if page.stem in ("audit", "compare", "privacy"):
            assert CliRunner().invoke(app, [name, *words], catch_exceptions=False).exit_code == 0


def test_the_reference_lists_every_setting():
    reference = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    for name, value in Config().model_dump().items():
        for key in [f"{name}.{inner}" for inner in value] if isinstance(value, dict) else [name]:
            assert f"| `{key}` |" in reference


@pytest.mark.parametrize(
    "example", sorted((ROOT / "examples").glob("*.toml")), ids=lambda file: file.name
)
def test_an_example_is_a_valid_config(example):
    assert Config.load(example).data.path


def test_flowers_private_modules_are_imported_in_one_place():
    private = r"(import|from) flwr\.(?!(app|clientapp|serverapp|serverapp\.strategy)\s)"
    assert [path.name for path, text in SOURCES.items() if re.search(private, text)] == [
        "flwr_internals.py"
    ]
