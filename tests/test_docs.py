"""The manual's links, examples and commands, and the generated reference."""

import re
import runpy
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
import typer.main
from typer.testing import CliRunner

from sealfed import Config
from sealfed.cli import app
from sealfed.config.section import Section
from sealfed.runtime.deploy.policy import Policy

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *sorted((ROOT / "docs").glob("*.md"))]
TUTORIALS = sorted((ROOT / "docs/tutorials").glob("*.md"))  # test_tutorials.py runs these.
REFERENCE = (ROOT / "docs/settings.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(ROOT / "docs/generate_settings.py")


def test_the_reference_is_up_to_date(generator):
    assert generator["page"]() == REFERENCE, "Run `make docs`."


def test_the_reference_lists_every_setting():
    config = Config()
    keys = [*Policy.model_fields]
    for name, value in (config.model_dump() | {"sweep": config.sweep.model_dump()}).items():
        keys += [f"{name}.{inner}" for inner in value] if isinstance(value, dict) else [name]
    assert sorted(re.findall(r"(?m)^\| `(\S+)` \|", REFERENCE)) == sorted(keys)


class HalfDescribed(Section):
    first: int = 1
    """A sentence."""
    second: int = 2


def test_a_setting_without_a_description_is_refused(generator):
    rows = generator["rows"](HalfDescribed)
    assert next(rows) == "| `first` | integer | `1` | A sentence. |"
    with pytest.raises(ValueError, match=r"HalfDescribed\.second needs a docstring"):
        next(rows)


def anchors(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor, if any, of each link within the repository."""
    found = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


@pytest.mark.parametrize("page", PAGES + TUTORIALS, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    assert not [
        (file.name, anchor)
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    linked = {file for file, _ in links(readme)}
    assert not {page.resolve() for page in PAGES + TUTORIALS if page != readme} - linked


def test_the_pages_that_the_source_names_exist():
    source = "".join(file.read_text(encoding="utf-8") for file in (ROOT / "src").rglob("*.py"))
    named = set(re.findall(r"docs/[\w/-]+\.md", source))
    assert named and not [name for name in named if not (ROOT / name).exists()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {}
    for language, code in re.findall(r"(?s)```(python|toml|toml policy)\n(.*?)```", text):
        if language == "python":
            exec(code, names)
        elif language == "toml policy":
            Policy.of(tomllib.loads(code))
        else:
            Path("study.toml").write_text(code)
            Config.load("study.toml")


def commands(text):
    """The arguments of each sealfed command in a shell block, and of each run in a sentence."""
    blocks = "".join(re.findall(r"(?s)```(?:sh|bash|console)\n(.*?)```", text)).replace("\\\n", "")
    program = r"(?:\$ )?(?:\w+=\S+ )*(?:\S*/|python3? -m )?sealfed "
    lines = re.findall(rf"(?m)^ *{program}(.*)", blocks)
    lines += re.findall(r"[Rr]un `sealfed ([^`]+)`", text)
    return [shlex.split(line, comments=True) for line in lines]


def parse(arguments):
    """Raises unless the command, its options and the settings of --set all exist."""
    name, *words = arguments
    if name not in ("--help", "--version"):
        context = typer.main.get_command(app).commands[name].make_context(name, words)
        for setting in context.params.get("overrides") or ():
            assert f"| `{'.'.join(setting.partition('=')[0].split('.')[:2])}` |" in REFERENCE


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
        "Then run `sealfed {}`.",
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


@pytest.mark.parametrize(
    "example", sorted((ROOT / "examples").glob("*.toml")), ids=lambda file: file.name
)
def test_an_example_is_a_valid_config(example):
    assert Config.load(example).data.path
