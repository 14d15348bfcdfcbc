"""Filling a template. Everything is escaped, apart from the pictures made here."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2

from sealfed.checkpoints import write_whole

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("sealfed.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write(path: Path, template: str, private: bool = False, **content: Any) -> Path:
    page = _TEMPLATES.get_template(template).render(release=version("sealfed"), **content)
    write_whole(path, page.encode(errors="replace"), private)
    return path
