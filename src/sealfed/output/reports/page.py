"""Filling a template. Everything is escaped, apart from the pictures made here."""

from pathlib import Path
from typing import Any

import jinja2

from sealfed import __version__
from sealfed.base.files import write_atomically

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("sealfed.output.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write(path: Path, template: str, private: bool = False, **content: Any) -> Path:
    page = _TEMPLATES.get_template(template).render(release=__version__, **content)
    write_atomically(path, page.encode(errors="replace"), private)
    return path
