"""A setting is declared once; the declaration is its flag, TOML key, help text and check."""

import re
import tomllib
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from hpc_retina.errors import UserError, suggest, suggest_setting


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | Path) else value


OneOrMany = BeforeValidator(_as_list)
"""Marks a list for which one bare value will do."""

Location = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
"""A path that stays right when a job starts in another folder."""

BACKBONE = "facebook/dinov2-small"

Seed = Annotated[int, Field(ge=0, lt=2**63)]


class Positional:
    """Marks a setting that the command line takes without a flag."""


class Input:
    """Marks the path of something that another command makes. A Slurm job waits for it, and the
    recipe identifies it by its content and not by its path."""


@dataclass(frozen=True)
class Added:
    """Marks a setting that came after the first release, with its value in older folders."""

    before: Any
    """The value, as JSON holds it, that behaves as the code did before the setting existed."""


class Settings(BaseModel):
    """Typed settings. Each field is a flag and a TOML key, and its docstring is its help."""

    example: ClassVar[str] = ""
    """The arguments of the example that opens a command's --help."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        defer_build=True,
    )

    @classmethod
    def about(cls, name: str) -> str:
        """A setting's help. One that is declared again, for a new default, keeps its parent's."""
        owners = (owner for owner in cls.__mro__ if issubclass(owner, Settings))
        fields = (owner.model_fields[name] for owner in owners if name in owner.model_fields)
        return next((field.description for field in fields if field.description), "")

    @classmethod
    def marked(cls, marker: type) -> list[str]:
        """The names of the settings that are annotated with the class `marker`."""
        return [name for name, field in cls.model_fields.items() if marker in field.metadata]

    @classmethod
    def values_before_added(cls) -> dict[str, Any]:
        """For each `Added` setting, its value in the folders that do not record it."""
        return {
            name: marker.before
            for name, field in cls.model_fields.items()
            for marker in field.metadata
            if isinstance(marker, Added)
        }

    @classmethod
    def check(cls, values: Mapping[str, Any], origin: str | Path | None = None) -> Self:
        """Validate `values`, which come from the file `origin` or else from flags."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            faults = [cls._explain(fault, origin) for fault in error.errors()]
            raise UserError("\n".join(dict.fromkeys(faults))) from None

    @classmethod
    def _explain(cls, fault: Mapping[str, Any], origin: str | Path | None) -> str:
        message = fault["msg"].removeprefix("Value error, ").rstrip(".")
        if not fault["loc"]:
            return f"{origin}: {message}." if origin else f"{message}."
        keys = [key for key in fault["loc"] if isinstance(key, str)]
        name = f"{origin}: {'.'.join(keys)}" if origin else flag(keys[0])
        if fault["type"] == "extra_forbidden":
            hint = suggest_setting(keys[0], cls.model_fields) if len(keys) == 1 else ""
            return f"{name} is not a setting. {hint}".rstrip()
        if fault["type"] == "missing":
            return f"{name} is required."
        return f"{name}: {message} (got {fault['input']!r})."


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def plain_name(heading: str) -> str:
    """A heading as a column's name: lower case, with its words joined by underscores."""
    return "_".join(re.findall(r"[^\W_]+", heading.casefold()))


def read_toml(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        typed = tomllib.loads(text)
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}.\n{_toml_hint(text, error)}") from None
    if not text.strip():  # it would stand for every default, which nobody writes a file to get
        raise UserError(f"{path} is empty. Check that it was saved.")
    return plain_keys(typed, path)


def _toml_hint(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Names a character that only looks right, such as a no-break space or a curly quote."""
    if place := re.search(r"line (\d+), column (\d+)", str(error)):
        character = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if not character.isascii() and not character.isalnum():
            name = unicodedata.name(character, ascii(character)).lower()
            return f"The character there is a {name}, as in pasted text. Type the line again."
    return 'Write each line as key = 2 or key = "text".'


def plain_keys(typed: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Keys may be in any letter case, and spelt with hyphens as their flags are."""
    values = {key.lower().replace("-", "_"): value for key, value in typed.items()}
    if len(values) < len(typed):
        raise UserError(f"{path} gives one setting twice, spelt in two ways. Keep one.")
    return values


_PACKAGE = Path(__file__).parent.parent
# A wheel carries the folders inside the package; a checkout keeps them beside it.
_ROOT = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent


def is_shipped(path: Path) -> bool:
    """Whether a path that `find_toml` gave is one of the package's own files."""
    return path.parent.parent == _ROOT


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
