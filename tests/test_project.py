"""Promises about the code as a whole, and the docs' examples."""

import ast
import importlib.metadata
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer.main
from typer.testing import CliRunner

from sealfed import Config, __version__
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


def test_a_site_starts_without_the_servers_libraries_or_the_charts():
    loaded = loaded_by("import sealfed.runtime.deploy.client")
    assert not loaded & {"sqlalchemy", "uvicorn", "matplotlib", "sklearn", "torch._dynamo"}


def test_help_imports_nothing_heavy():
    assert not loaded_by("import sealfed.cli") & {"torch", "numpy", "pydantic", "tenseal"}


def test_a_worker_that_decodes_images_needs_no_torch():
    assert not loaded_by("import sealfed.data.pixels") & {"torch", "pandas"}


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


def commands(text):
    """The arguments of each sealfed command in a shell block, and of each `.venv/bin/sealfed`."""
    blocks = "".join(re.findall(r"(?s)```(?:sh|bash|console)\n(.*?)```", text)).replace("\\\n", "")
    program = r"(?:\$ )?(?:\w+=\S+ )*(?:\S*/|python3? -m )?sealfed "
    lines = re.findall(rf"(?m)^ *{program}(.*)", blocks)
    lines += re.findall(r"`\.venv/bin/sealfed ([^`]+)`", text)
    return [shlex.split(line, comments=True) for line in lines]


def parse(arguments):
    """Raises unless the command, its options and the settings of --set all exist."""
    name, *words = arguments
    if name not in ("--help", "--version"):
        context = typer.main.get_command(app).commands[name].make_context(name, words)
        reference = "".join(page.read_text(encoding="utf-8") for page in PAGES)
        for setting in context.params.get("overrides") or ():
            assert f"| `{'.'.join(setting.partition('=')[0].split('.')[:2])}` |" in reference


COMMANDS = {page.stem: commands(page.read_text(encoding="utf-8")) for page in PAGES}
RUNNABLE = {"audit", "compare", "privacy"}


@pytest.mark.parametrize("page", sorted({"README", *RUNNABLE, *filter(COMMANDS.get, COMMANDS)}))
def test_a_pages_commands_are_valid(page, tmp_path, monkeypatch):
    """They are run too, unless they need a download, a user's data or several terminals."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    assert COMMANDS[page]
    for arguments in COMMANDS[page]:
        parse(arguments)
        if page in RUNNABLE:
            assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0


@pytest.mark.parametrize(
    "form",
    [
        "```sh\nsealfed {}\n```",
        "```sh\nmake install\n.venv/bin/sealfed \\\n  {}  # A comment.\n```",
        "```sh\nOMP_NUM_THREADS=1 python -m sealfed {}\n```",
        "Then run `.venv/bin/sealfed {}`.",
    ],
)
@pytest.mark.parametrize(
    ("wrong", "error"),
    [("trian", "trian"), ("run --outt x", "outt"), ("run --set train.rl=1", "train.rl")],
)
def test_a_wrong_command_in_the_docs_is_caught(form, wrong, error):
    [arguments] = commands(form.format(wrong))
    with pytest.raises(Exception, match=error):
        parse(arguments)


def test_the_dependencies_are_exactly_what_the_source_imports():
    def names(packages):
        return {re.match(r"[\w-]+", name)[0].lower().replace("_", "-") for name in packages}

    modules = set()
    for node in (node for text in SOURCES.values() for node in ast.walk(ast.parse(text))):
        if isinstance(node, ast.Import):
            modules.update(alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module.partition(".")[0])
    providers = importlib.metadata.packages_distributions()
    imported = names(providers[name][0] for name in modules - sys.stdlib_module_names - {"sealfed"})
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    # torch's exporter imports onnxscript.
    extras = project["optional-dependencies"]
    optional = names(extras["export"] + extras["cluster"] + extras["tensorboard"]) - {"onnxscript"}
    optional |= names(extras["mlflow"]) - {"alembic", "sqlalchemy"}  # MLflow's database needs them.
    # transformers imports sentencepiece, for a tokenizer that has no tokenizer.json.
    assert (names(project["dependencies"]) - {"sentencepiece"}) | optional == imported


def test_the_command_shows_the_packages_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"sealfed {__version__}\n"


@pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")
@pytest.mark.parametrize("status", [0, 1])
def test_make_shows_pips_output_only_on_failure(status, tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    pip = tmp_path / "pip"
    pip.write_text(f"#!/bin/sh\necho Collecting a; echo Collecting b; echo why >&2; exit {status}")
    pip.chmod(0o755)
    (tmp_path / ".venv").mkdir()
    command = ["make", "--no-print-directory", "install", "PYTHON=true", "BIN=."]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.endswith(".. failed\n" if status else ".. done\n")
    assert done.stdout.count("\n") == 1
    assert ("why" in done.stderr) == bool(done.returncode) == bool(status)
    assert (tmp_path / ".venv/installed").exists() == (not status)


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


def test_flowers_private_modules_are_imported_in_two_files():
    private = r"(import|from) flwr\.(?!(app|clientapp|serverapp|serverapp\.strategy)\s)"
    users = {path.name for path, text in SOURCES.items() if re.search(private, text)}
    assert users == {"flwr_internals.py", "flwr_server_internals.py"}
