"""The version that every stored format carries."""

from pathlib import Path

from hpc_retina.errors import UserError

FORMAT = 1


def check_format(path: Path, version: object) -> None:
    if version is None:
        raise UserError(f"{path} was not written by hpc-retina. Check the path.")
    if str(version) != str(FORMAT):
        raise UserError(
            f"{path} has format {version}, and this hpc-retina reads format {FORMAT}.\n"
            "Upgrade hpc-retina to open it."
        )
