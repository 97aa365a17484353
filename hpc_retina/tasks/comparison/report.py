"""A comparison's report: its tables and, for runs, their curves and the settings that differ."""

from pathlib import Path

from hpc_retina.report.page import figure_uri, write_page
from hpc_retina.tasks.comparison.comparison import Comparison
from hpc_retina.tasks.comparison.runs import differing_settings, overlaid_curves
from hpc_retina.tasks.comparison.tables import ARROWS, lines_of

CURVES = "curves.pdf"


def write_comparison_report(path: Path, comparison: Comparison) -> None:
    settings, curves = {}, None
    if comparison.is_of_runs:
        settings = differing_settings(comparison.given)
        if figure := overlaid_curves(comparison.given, list(comparison.columns)):
            curves = figure_uri(figure, path.with_name(CURVES))
    write_page(
        path,
        "tasks/comparison/report.html",
        title=f"Comparison: {path.parent.name}",
        comparison=comparison,
        lines_of=lines_of,
        arrows=ARROWS,
        settings=settings,
        curves=curves,
    )
