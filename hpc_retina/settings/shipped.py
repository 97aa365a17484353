"""The TOML files that come with the package: site profiles and dataset recipes."""

from pathlib import Path

from hpc_retina.errors import UserError, suggest

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the folders inside the package; a checkout keeps them beside it.
_ROOT = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent


def find_toml(folder: str, name_or_path: str | Path) -> Path:
    """The user's own file, or the one of that name shipped in `folder`."""
    path = Path(name_or_path).expanduser()
    shipped = {file.stem: file for file in (_ROOT / folder).glob("*.toml")}
    if str(name_or_path).lower() in shipped:
        return shipped[str(name_or_path).lower()]
    if path.is_file():
        return path.absolute()
    raise UserError(
        f"{name_or_path} is neither a TOML file nor one of the shipped names. "
        + suggest(str(name_or_path), shipped)
    )
