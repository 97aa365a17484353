"""`python -m hpc_retina.builtin.package RUN NAME` ships a finished run as `builtin:NAME`."""

import argparse
import json
import shutil
from pathlib import Path

from hpc_retina.builtin import CARD, FOLDER

_COPIED = ("model.safetensors", "config.toml", "run.json")
_SEEN = "patient_data/seen.json"


def package(run: Path, folder: Path) -> None:
    """Copy the model, its settings and the fingerprints of its photographs into `folder`.

    The patients' names are left out. Names such as `01_h` may be another person's in a user's set.
    """
    (folder / _SEEN).parent.mkdir(parents=True, exist_ok=True)
    for name in _COPIED:
        shutil.copyfile(run / name, folder / name)
    seen = json.loads((run / _SEEN).read_text()) | {"patients": [], "cohorts": {}}
    (folder / _SEEN).write_text(json.dumps(seen, indent=1) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("name")
    arguments = parser.parse_args()
    package(arguments.run, FOLDER / arguments.name)
    print(f"Now bring {FOLDER / arguments.name / CARD} up to date.")
