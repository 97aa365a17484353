"""Flags from the settings' own declarations.

Only what the user typed is passed on, as text: the settings convert and check it, with the same
messages as for a TOML file or a call from Python.
"""

import argparse
import types
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Annotated, Any, Literal, NoReturn, Union, get_args, get_origin

from hpc_retina.cli.config import MonitorSettings
from hpc_retina.config.base import Positional, Settings, flag
from hpc_retina.config.placement import Placement
from hpc_retina.errors import UserError, suggest
from hpc_retina.registry import COMMANDS
from hpc_retina.training.presets import CONFIGS


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}.\nSee `{self.prog} --help`.")


def parse(arguments: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command's name and its keywords."""
    root = _Parser(prog="hpc-retina", description="Retinal imaging on a laptop or a Slurm cluster.")
    root.add_argument("--version", action="version", version=version("hpc-retina"))
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, settings in COMMANDS.items():
        parser = _add_command(commands, name, settings)
        if name != "train":
            _add_flags(parser, [settings])
            continue
        methods = parser.add_subparsers(dest="method", required=True, metavar="METHOD")
        for method, config in CONFIGS.items():
            trainer = _add_command(methods, method, config)
            trainer.epilog = f"Presets: {', '.join(config.presets)}."
            _add_flags(trainer, [settings, config])
    parsed, unknown = root.parse_known_args(arguments or ["--help"])
    options = vars(parsed)
    parser, flags = options.pop("_parser")
    if unknown:
        word = unknown[0].partition("=")[0]
        hint = suggest(word, flags) if word.startswith("-") else "Quote a name that has spaces."
        raise UserError(f"`{parser.prog}` does not take {word}. {hint}")
    return options.pop("command"), options


def _add_command(commands: Any, name: str, settings: type[Settings]) -> argparse.ArgumentParser:
    about = settings.__doc__ or ""
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=about.splitlines()[0].replace("%", "%%"), description=about
    )
    return parser


def _add_flags(parser: argparse.ArgumentParser, declarations: Sequence[type[Settings]]) -> None:
    owners = {name: settings for settings in declarations for name in settings.model_fields}
    parser.set_defaults(_parser=(parser, [flag(name) for name in owners]))
    placement = parser.add_argument_group("where it runs")
    for name, owner in owners.items():
        field = owner.model_fields[name]
        group = placement if name in Placement.model_fields else parser
        kinds = list(_kinds(field.annotation))
        default = field.default
        shown = (
            not (field.is_required() or field.default_factory)
            and default is not False
            and default not in (None, [], {})
        )
        about = owner.about(name) + (f" Default: {_typed(default)}." if shown else "")
        options: dict[str, Any] = {"help": about.replace("%", "%%")}
        if bool in kinds:
            plain = issubclass(owner, MonitorSettings) or group is placement
            options["action"] = "store_true" if plain else argparse.BooleanOptionalAction
        else:
            options["metavar"] = _metavar(name, kinds)
        if any(get_origin(kind) in (list, tuple, dict) for kind in kinds):
            options |= {"nargs": "+", "action": "extend"}
        if Positional in field.metadata:
            options |= {} if field.is_required() else {"nargs": "*", "action": "store"}
            group.add_argument(name, **options)
        else:
            group.add_argument(flag(name), required=field.is_required(), **options)


def _kinds(annotation: Any) -> Iterator[Any]:
    """The alternatives of a type, without their constraints."""
    if get_origin(annotation) is Annotated:
        yield from _kinds(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, types.UnionType):
        for alternative in get_args(annotation):
            yield from _kinds(alternative)
    else:
        yield annotation


def _metavar(name: str, kinds: Sequence[Any]) -> str:
    if get_origin(kinds[0]) is Literal:
        return "|".join(map(str, get_args(kinds[0])))
    return {int: "N", float: "X"}.get(kinds[0], name.upper())


def _typed(value: Any) -> str:
    """A value as it would be typed."""
    if isinstance(value, dict):
        return " ".join(f"{key}={','.join(items)}" for key, items in value.items())
    return " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
