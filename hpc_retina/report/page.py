"""One self-contained HTML file from a template and figures."""

import base64
import io
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from hpc_retina.store.atomic import write_text

_TEMPLATES = Environment(
    loader=PackageLoader("hpc_retina.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
)


def png_uri(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def figure_uri(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150)
    return png_uri(buffer.getvalue())


def write_page(path: Path, template: str, **values: Any) -> None:
    write_text(path, _TEMPLATES.get_template(template).render(**values))
