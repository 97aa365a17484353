"""The models that ship with the package, which `builtin:NAME` stands for.

Each is an ordinary run folder in this package, with a card that says how it was trained.
"""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from hpc_retina.errors import UserError, suggest

PREFIX = "builtin:"
FOLDER = Path(__file__).parent
CARD = "CARD.md"


def names() -> list[str]:
    """The built-in models, as a user types them."""
    return sorted(PREFIX + card.parent.name for card in FOLDER.glob(f"*/{CARD}"))


def locate(run: str | Path) -> Path:
    """The absolute path of a run that is given as `builtin:NAME` or as a path."""
    name = str(run).lower()
    if not name.startswith(PREFIX):
        return Path(run).expanduser().absolute()
    if name not in names():
        raise UserError(f"There is no built-in model {run}. {suggest(name, names())}")
    return FOLDER / name.removeprefix(PREFIX)


def display_name(run: Path) -> str:
    """The reverse of `locate`, for messages and reports."""
    return PREFIX + run.name if run.parent == FOLDER else str(run)


RunLocation = Annotated[Path, AfterValidator(locate)]
"""The type of a setting that names a run."""
