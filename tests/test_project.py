"""Promises about the code as a whole."""

import ast
import importlib.metadata
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from sealfed import __version__
from sealfed.cli import app

ROOT = Path(__file__).parents[1]
SOURCES = {path: path.read_text() for path in (ROOT / "src").rglob("*.py")}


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


def test_flowers_private_modules_are_imported_in_two_files():
    private = r"(import|from) flwr\.(?!(app|clientapp|serverapp|serverapp\.strategy)\s)"
    users = {path.name for path, text in SOURCES.items() if re.search(private, text)}
    assert users == {"flwr_internals.py", "flwr_server_internals.py"}
