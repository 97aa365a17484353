"""The text of hpc_retina/cli/commands.py: each command as a typed function, from its settings."""

import inspect
import subprocess
import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from hpc_retina.cli.flags import alternatives
from hpc_retina.config.base import OneOrMany, Positional, Settings
from hpc_retina.config.method import MethodConfig
from hpc_retina.config.placement import Placement
from hpc_retina.registry import BUILT_IN_METHODS, COMMANDS, method_spec

_HEADER = '''\
"""The commands as typed functions, for editors and `help()`.

`make generated` writes this file from the settings' declarations. Do not edit it.
"""

# mypy: disable-error-code="empty-body"
# ruff: noqa: B006

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from hpc_retina.registry import UNSET, runs_command

if TYPE_CHECKING:
    from hpc_retina.cluster.status import JobStatus
'''
_DOCSTRING_WIDTH = 96


def command_functions() -> str:
    source = "\n".join([_HEADER, *map(_function, COMMANDS)])
    formatter = [sys.executable, "-m", "ruff", "format", "--line-length=100", "-"]
    return subprocess.check_output(formatter, input=source, encoding="utf-8")


def _function(command: str) -> str:
    settings = COMMANDS[command].settings
    fields, positional = settings.model_fields, settings.marked(Positional)
    names = _in_order(settings)
    leading = [_parameter(name, fields[name]) for name in positional]
    keywords = [_parameter(name, fields[name]) for name in names if name not in positional]
    sections = [inspect.cleandoc(settings.__doc__ or ""), _returns(command)]
    entries = [_entry(name, settings.about(name)) for name in names]
    method_sections: list[str] = []
    if command == "train":
        leading = ["method: str"]
        keywords += [*_method_parameters(), "**plugin_settings: Any"]
        entries.insert(0, _entry("method", f"{', '.join(BUILT_IN_METHODS)}, or a plug-in's."))
        method_sections = list(_method_sections())
    sections += ["\n".join(["Args:", *entries]), *method_sections]
    docstring = "\n\n".join(filter(None, sections)).replace("\\", "\\\\")
    parameters = ", ".join([*leading, "*", *keywords] if keywords else leading)
    body = textwrap.indent(f'"""{docstring}\n"""', "    ")
    return f"@runs_command\ndef {command}({parameters}) -> {_return_type(command)}:\n{body}\n"


def _in_order(settings: type[Settings]) -> list[str]:
    """The required settings, the command's own, the inherited ones, and last where it runs."""
    declared = [name for owner in settings.__mro__ for name in inspect.get_annotations(owner)]
    fields, positional = settings.model_fields, settings.marked(Positional)

    def rank(name: str) -> tuple[bool, bool, bool, int]:
        is_optional, is_placement = not fields[name].is_required(), name in Placement.model_fields
        return name not in positional, is_optional, is_placement, declared.index(name)

    return sorted(fields, key=rank)


def _returns(command: str) -> str:
    """What the function does beyond the command. One that writes a folder returns it."""
    if "out" in COMMANDS[command].settings.model_fields:
        return "Returns `out`, and raises `UserError` for what you can put right."
    return inspect.getdoc(COMMANDS[command].function) or ""


def _return_type(command: str) -> str:
    returned = inspect.signature(COMMANDS[command].function).return_annotation
    if get_origin(returned) is list:
        (item,) = get_args(returned)
        return "list[Path]" if item is Path else f'list["{item.__name__}"]'
    return "None" if returned is None else returned.__name__


def _parameter(name: str, field: FieldInfo) -> str:
    typed = f"{name}: {_union(_accepted_types(field))}"
    if field.is_required():
        return typed
    if field.default_factory:
        return f"{typed} = UNSET"
    return f"{typed} = {str(field.default) if isinstance(field.default, Path) else field.default!r}"


def _method_parameters() -> list[str]:
    """The settings of every built-in method. Their defaults depend on the preset."""
    types: dict[str, list[str]] = {}
    for method in BUILT_IN_METHODS:
        for name, field in method_spec(method).config.model_fields.items():
            types.setdefault(name, []).extend(_accepted_types(field))
    return [f"{name}: {_union(accepted)} = UNSET" for name, accepted in types.items()]


def _method_sections() -> Iterator[str]:
    shared = MethodConfig.model_fields
    yield _section(
        "Settings of every method, whose defaults come from the preset:", MethodConfig, shared
    )
    for method in BUILT_IN_METHODS:
        config = method_spec(method).config
        names = [name for name in config.model_fields if name not in shared]
        yield _section(f"Settings of {method}:", config, names)


def _section(heading: str, settings: type[Settings], names: Iterable[str]) -> str:
    return "\n".join([heading, *(_entry(name, settings.about(name)) for name in names)])


def _entry(name: str, about: str) -> str:
    return textwrap.fill(
        f"{name}: {' '.join(about.split())}",
        _DOCSTRING_WIDTH,
        initial_indent=" " * 4,
        subsequent_indent=" " * 8,
        break_on_hyphens=False,
    )


def _accepted_types(field: FieldInfo) -> list[str]:
    """The types that a caller may give, which the settings then convert."""
    if OneOrMany in field.metadata and get_origin(field.annotation) is list:
        return [*_type_names(get_args(field.annotation)[0]), *_type_names(field.annotation)]
    return _type_names(field.annotation)


def _type_names(annotation: Any) -> list[str]:
    return [name for alternative in alternatives(annotation) for name in _names_of(alternative)]


def _names_of(annotation: Any) -> list[str]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return [f"Literal[{value!r}]" for value in arguments]
    if origin in (list, tuple):
        items = [name for item in arguments if item is not ... for name in _type_names(item)]
        return [f"Sequence[{_union(items)}]"]
    if origin is dict:  # each of these also takes the terms that are typed after its flag
        return ["str", "Sequence[str]", "dict[str, Any]"]
    if annotation is Path:
        return ["str", "Path"]
    if annotation is NoneType:
        return ["None"]
    if annotation in (bool, int, float, str):
        return [annotation.__name__]
    raise TypeError(f"Add the type {annotation} to {__file__}.")


def _union(types: list[str]) -> str:
    """Without repeats, with the literals as one, and with None last."""
    names = sorted(dict.fromkeys(types), key=lambda name: name == "None")
    values = [name[len("Literal[") : -1] for name in names if name.startswith("Literal[")]
    others = [name for name in names if not name.startswith("Literal[")]
    return " | ".join([f"Literal[{', '.join(values)}]", *others] if values else others)
