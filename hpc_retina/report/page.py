"""One self-contained HTML file from a template and figures."""

import base64
import io
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib import rc_context
from matplotlib.figure import Figure
from PIL import Image

from hpc_retina.config.meanings import Meaning, Meanings, meaning_of
from hpc_retina.metrics.bootstrap import Estimate
from hpc_retina.report.wording import counted, interval, title
from hpc_retina.store.atomic import atomic_write, write_text

_TEMPLATES = Environment(
    loader=PackageLoader("hpc_retina", "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
)
_PICTURE = re.compile(r'<img [^>]*?src="data:image/\w+;base64,([^"]+)"[^>]*>')


def _stacked(estimate: Estimate, digits: int, sign: str = "") -> Markup:
    """For a table's cell: the interval goes under its value."""
    value, _, bounds = interval(estimate, digits, sign).partition(" ")
    return Markup("{}<small>{}</small>").format(value, bounds)


def _meaning(name: str, meanings: Meanings) -> Meaning | None:
    """A missing meaning must not cost a finished job its report. The tests make it an error."""
    meaning = meaning_of(meanings, name)
    if meanings and not meaning:
        warnings.warn(f"No meaning is declared for the measure {name}.", stacklevel=1)
    return meaning


def _by_meaning(names: Iterable[str], meanings: Meanings) -> dict[Meaning, list[str]]:
    groups: dict[Meaning, list[str]] = {}
    for name in names:
        if meaning := _meaning(name, meanings):
            groups.setdefault(meaning, []).append(name)
    return groups


_TEMPLATES.filters |= {
    "heading": title,
    "interval": interval,
    "stacked": _stacked,
    "meaning": _meaning,
    "by_meaning": _by_meaning,
    "counted": counted,
}


def png_uri(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def picture_uri(picture: np.ndarray) -> str:
    buffer = io.BytesIO()
    Image.fromarray(picture).save(buffer, "PNG")
    return png_uri(buffer.getvalue())


def photograph_uri(picture: np.ndarray) -> str:
    """As JPEG, which makes a page of many photographs a sixth of the size."""
    buffer = io.BytesIO()
    Image.fromarray(picture).save(buffer, "JPEG", quality=88, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def save_pdf(figure: Figure, path: Path) -> None:
    """Save a figure as PDF, with the embedded fonts that journals ask for."""
    with atomic_write(path) as scratch, rc_context({"pdf.fonttype": 42}):
        figure.savefig(scratch, format="pdf")


def figure_uri(figure: Figure, pdf: Path | None = None) -> str:
    """A figure as a data URI. With `pdf`, it is also saved there."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150)
    if pdf:
        figure.set_layout_engine("none")  # laying out takes longer than drawing, and it is done
        save_pdf(figure, pdf)
    return png_uri(buffer.getvalue())


def write_page(path: Path, template: str, **values: Any) -> None:
    """Render `template`, a path within the package. A click enlarges any picture on the page."""
    page = _TEMPLATES.get_template(template).render(**values)
    write_text(path, _PICTURE.sub(_enlargeable, page))


def _enlargeable(picture: re.Match[str]) -> str:
    """Wrap an `img` in a checkbox's label. The page's style enlarges it while that is ticked."""
    with Image.open(io.BytesIO(base64.b64decode(picture[1]))) as image:
        width, height = image.size
    return (
        f'<label class="zoom" style="--pixels: {width}px; --shape: {width / height:.4f}">'
        f'<input type="checkbox"><span>{picture[0]}</span></label>'
    )
