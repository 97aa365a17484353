"""Rewrites the files that are generated from the settings' declarations: `make generated`."""

from collections.abc import Callable
from pathlib import Path

from tools.settings_reference import settings_reference
from tools.signatures import command_functions

ROOT = Path(__file__).parent.parent

GENERATED: dict[str, Callable[[], str]] = {
    "docs/settings.md": settings_reference,
    "hpc_retina/cli/commands.py": command_functions,
}
"""For each generated file, the function that gives its text."""

if __name__ == "__main__":
    for name, make_text in GENERATED.items():
        (ROOT / name).write_text(make_text(), encoding="utf-8")
