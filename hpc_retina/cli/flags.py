"""Flags from the settings' own declarations.

Only what the user typed is passed on, as text: the settings convert and check it, with the same
messages as for a TOML file or a call from Python.
"""

import argparse
import inspect
import textwrap
import types
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Annotated, Any, Literal, NoReturn, Union, get_args, get_origin

from hpc_retina.config.base import Positional, Settings, flag
from hpc_retina.config.method import MethodConfig
from hpc_retina.config.placement import Placement, PluginSettings
from hpc_retina.errors import UserError, suggest_setting
from hpc_retina.registry import COMMANDS, load_plugins, method_spec, method_specs
from hpc_retina.training.config import RuntimeConfig

PRESET_HELP = {
    "default": "The full-size model, for a GPU.",
    "cpu": "A small model that trains in minutes on a few CPU cores.",
    "smoke": "A tiny model that checks the setup in seconds. Its results mean nothing.",
}
_GROUPS: dict[type[Settings], str] = {
    MethodConfig: "the method's settings (defaults are those of the default preset)",
    RuntimeConfig: "speed and memory",
    Placement: "where it runs",
}
"""The groups of flags that follow a command's own, in order."""


class _Parser(argparse.ArgumentParser):
    """Raises `UserError`, and opens its help with an example."""

    example = ""

    def __init__(self, **options: Any) -> None:
        super().__init__(
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            **options,
        )

    def format_help(self) -> str:
        opening = f"example: {self.prog} {self.example}\n\n" if self.example else ""
        return opening + super().format_help()

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}.\nSee `{self.prog} --help`.")


def parse(arguments: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command's name and its keywords."""
    plugins, arguments = _take_plugins(arguments)
    root = _Parser(prog="hpc-retina", description="Retinal imaging on a laptop or a Slurm cluster.")
    root.example = "demo"
    root.add_argument("--version", action="version", version=version("hpc-retina"))
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND", prog=root.prog)
    for name, command in COMMANDS.items():
        parser = _add_command(commands, name, command.settings)
        if name == "train":
            _add_methods(parser, command.settings, arguments)
        else:
            _add_flags(parser, [command.settings])
    parsed, unknown = root.parse_known_args(arguments or ["--help"])
    options = vars(parsed)
    parser, settings = options.pop("_parser")
    if plugins:
        options["plugin"] = plugins
        unknown += [] if "plugin" in settings else ["--plugin"]
    if unknown:
        word = unknown[0].partition("=")[0]
        is_flag = word.startswith("-")
        hint = suggest_setting(word, settings) if is_flag else "Quote a name that has spaces."
        raise UserError(f"`{parser.prog}` does not take {word}. {hint}")
    return options.pop("command"), options


def _take_plugins(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Load the plug-ins first, since they add methods and flags. Returns them, and the rest."""
    parser = _Parser(prog="hpc-retina", add_help=False)
    parser.add_argument("--plugin", action="append", default=[])
    parsed, rest = parser.parse_known_args(arguments)
    load_plugins(PluginSettings.check({"plugin": parsed.plugin}).plugin)
    return parsed.plugin, rest


def _add_command(commands: Any, name: str, settings: type[Settings]) -> _Parser:
    about = inspect.cleandoc(settings.__doc__ or name)
    parser: _Parser = commands.add_parser(
        name, help=about.splitlines()[0].replace("%", "%%"), description=textwrap.fill(about, 80)
    )
    parser.example = settings.example
    return parser


def _add_methods(train: _Parser, settings: type[Settings], arguments: Sequence[str]) -> None:
    """Only `train` looks at the methods, since an installed one may import torch."""
    methods = train.add_subparsers(dest="method", required=True, metavar="METHOD", prog=train.prog)
    if arguments[:1] != ["train"]:
        return
    is_named = len(arguments) > 1 and not arguments[1].startswith("-")
    for spec in [method_spec(arguments[1])] if is_named else method_specs():
        parser = _add_command(methods, spec.name, spec.config)
        parser.example = parser.example or f"--data sets/clinic --out runs/{spec.name}"
        about = {**PRESET_HELP, **spec.config.preset_help}
        names = dict.fromkeys(["default", *spec.config.presets])
        lines = [f"  {name:10} {about.get(name, '')}".rstrip() for name in names]
        parser.description = "\n".join([f"{parser.description}\n\npresets (--preset):", *lines])
        _add_flags(parser, [settings, spec.config])


def _add_flags(parser: _Parser, declarations: Sequence[type[Settings]]) -> None:
    owners = {name: settings for settings in declarations for name in settings.model_fields}
    parser.set_defaults(_parser=(parser, list(owners)))
    groups = {base: parser.add_argument_group(title) for base, title in _GROUPS.items()}
    required = [name for name, owner in owners.items() if owner.model_fields[name].is_required()]
    positional = [name for settings in declarations for name in settings.marked(Positional)]
    words = [name.upper() for name in positional]
    words += [f"{flag(name)} {name.upper()}" for name in required if name not in positional]
    parser.usage = " ".join(["%(prog)s", *words, "[options]"])
    for name in sorted(owners, key=lambda name: name not in required):
        owner, group = owners[name], None
        if issubclass(owner, MethodConfig):
            group = groups[MethodConfig]
        elif bases := [base for base in (RuntimeConfig, Placement) if name in base.model_fields]:
            group = groups[bases[0]] if issubclass(owner, bases[0]) else None
        _add_flag(group or parser, owner, name)


def _add_flag(group: Any, owner: type[Settings], name: str) -> None:
    field, is_method = owner.model_fields[name], issubclass(owner, MethodConfig)
    kinds, default = list(alternatives(field.annotation)), field.default
    has_default = not (field.is_required() or field.default_factory)
    shown = has_default and default is not False and default not in (None, [], {})
    about = owner.about(name) + (f" Default: {as_typed(default)}." if shown else "")
    options: dict[str, Any] = {"help": about.replace("%", "%%")}
    if bool in kinds:
        # A preset may have turned on a method's switch, so each of those has a --no- form too.
        is_switch = default is False and not is_method
        options["action"] = "store_true" if is_switch else argparse.BooleanOptionalAction
    else:
        options["metavar"] = _metavar(name, kinds)
    if name != "plugin" and any(get_origin(kind) in (list, tuple, dict) for kind in kinds):
        options |= {"nargs": "+", "action": "extend"}
    if Positional in field.metadata:
        options |= {} if field.is_required() else {"nargs": "*", "action": "store"}
        group.add_argument(name, **options)
    else:
        group.add_argument(flag(name), required=field.is_required() and not is_method, **options)


def alternatives(annotation: Any) -> Iterator[Any]:
    """The alternatives of a type, without their constraints."""
    if get_origin(annotation) is Annotated:
        yield from alternatives(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, types.UnionType):
        for alternative in get_args(annotation):
            yield from alternatives(alternative)
    else:
        yield annotation


def _metavar(name: str, kinds: Sequence[Any]) -> str:
    if get_origin(kinds[0]) is Literal:
        return "|".join(map(str, get_args(kinds[0])))
    return {int: "N", float: "X"}.get(kinds[0], name.upper())


def as_typed(value: Any) -> str:
    """A value as it would be typed."""
    if isinstance(value, dict):
        return " ".join(f"{key}={','.join(items)}" for key, items in value.items())
    return " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
