"""Every command, method and assessment, by name. Each is imported when it is first needed.

A built-in method is one line of `BUILT_IN_METHODS`. A method from outside is a `MethodSpec` in a
file given as `--plugin`, or behind an entry point of the group `hpc_retina.methods`.
"""

import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, wraps
from importlib.machinery import SourceFileLoader
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ParamSpec, TypeVar

from hpc_retina.config.base import Settings
from hpc_retina.config.method import MethodSpec
from hpc_retina.errors import UserError, suggest

ENTRY_POINTS = "hpc_retina.methods"

Parameters = ParamSpec("Parameters")
ResultT = TypeVar("ResultT")


def resolve(name: str) -> Any:
    """The object that `name`, "module:attribute" within this package, stands for."""
    return resolve_name(f"hpc_retina.{name}")


@dataclass(frozen=True)
class CommandSpec:
    """Where a command's settings and its function are."""

    settings_name: str
    function_name: str

    @property
    def settings(self) -> type[Settings]:
        return resolve(self.settings_name)

    @property
    def function(self) -> Callable[..., Any]:
        return resolve(self.function_name)


class _Unset:
    def __repr__(self) -> str:
        return "<unset>"


UNSET: Any = _Unset()
"""In a signature, a default that is known only when the command runs, such as a preset's."""


def runs_command(signature: Callable[Parameters, ResultT]) -> Callable[Parameters, ResultT]:
    """Make a function without a body run the command of its name.

    Only the arguments that are given are passed on, since a command tells those from defaults.
    """

    @wraps(signature)
    def run(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> ResultT:
        return COMMANDS[signature.__name__].function(*arguments, **keywords)

    return run


@dataclass(frozen=True)
class AssessmentSpec:
    """Declares one kind of assessment to `assess`."""

    subject: str
    """What it assesses, for messages: "an enhanced set"."""
    flags: type[Settings]
    """The flags that only this kind takes. `AssessSettings` inherits from the class."""
    applies: Callable[[Any, str], bool]
    """Given the command's settings, and what its first set holds: "oct" or "photographs"."""
    job_name: str
    """A function from the command's settings to the job."""
    several_sets: bool = False


COMMANDS = {
    "demo": CommandSpec("cli.config:DemoSettings", "cli.demo:demo"),
    "ingest": CommandSpec("ingest.config:IngestSettings", "ingest.command:ingest"),
    "train": CommandSpec("training.config:TrainSettings", "training.job:train"),
    "tune": CommandSpec("tune.config:TuneSettings", "tune.job:tune"),
    "generate": CommandSpec(
        "tasks.synthesis.config:GenerateSettings", "tasks.synthesis.generate:generate"
    ),
    "degrade": CommandSpec(
        "tasks.enhancement.config:DegradeSettings", "tasks.enhancement.degrade:degrade"
    ),
    "enhance": CommandSpec(
        "tasks.enhancement.config:EnhanceSettings", "tasks.enhancement.enhance:enhance"
    ),
    "grade": CommandSpec("tasks.grading.config:GradeSettings", "tasks.grading.grade:grade"),
    "segment": CommandSpec(
        "tasks.segmentation.config:SegmentSettings", "tasks.segmentation.segment:segment"
    ),
    "assess": CommandSpec(
        "tasks.assessment.config:AssessSettings", "tasks.assessment.command:assess"
    ),
    "compare": CommandSpec(
        "tasks.comparison.config:CompareSettings", "tasks.comparison.command:compare"
    ),
    "export": CommandSpec("ingest.config:ExportSettings", "ingest.export:export"),
    "status": CommandSpec("cli.config:StatusSettings", "cli.status:status"),
    "logs": CommandSpec("cli.config:LogsSettings", "cli.logs:logs"),
    "cancel": CommandSpec("cli.config:CancelSettings", "cli.cancel:cancel"),
    "verify": CommandSpec("cli.config:VerifySettings", "cli.verify:verify"),
    "doctor": CommandSpec("cli.config:DoctorSettings", "cli.doctor:doctor"),
}

BUILT_IN_METHODS = {
    "gan": "tasks.synthesis.config:GAN",
    "vae": "tasks.synthesis.config:VAE",
    "vessel-gan": "tasks.synthesis.vessel_gan.config:VESSEL_GAN",
    "enhancer": "tasks.enhancement.config:ENHANCER",
    "grader": "tasks.grading.config:GRADER",
    "segmenter": "tasks.segmentation.config:SEGMENTER",
    "layers": "tasks.oct_layers.config:LAYERS",
}

ASSESSMENTS = (
    "tasks.oct_thickness.config:THICKNESS_ASSESSMENT",
    "tasks.enhancement.config:ENHANCEMENT_ASSESSMENT",
    "tasks.synthesis.config:SYNTHESIS_ASSESSMENT",
    "tasks.assessment.config:SEGMENTATION_ASSESSMENT",
)
"""`assess` carries out the first of these that applies to its sets."""

RESULT_READERS = {
    "run": "tasks.comparison.runs:read_run",
    "search": "tasks.comparison.runs:read_search",
    "grade": "tasks.grading.comparable:read_grading",
    "segmentation": "tasks.segmentation.comparable:read_segmentation",
    "layers": "tasks.oct_thickness.comparable:read_layers",
    "enhancement assessment": "tasks.enhancement.comparable:read_enhancement",
    "synthesis assessment": "tasks.synthesis.comparable:read_synthesis",
}
"""What reads a folder for `compare`, by the `kind` in its manifest or else by its command."""

APPLYING_COMMANDS = {
    "tasks.grading.networks:Grader": "grade",
    "tasks.enhancement.networks:Enhancer": "enhance",
    "tasks.segmentation.model:Segmenter": "segment",
    "tasks.oct_layers.model:LayerModel": "segment",
}
"""The command that applies each kind of model to a set, for `compare --data`."""

_plugin_methods: dict[str, MethodSpec] = {}


@cache
def _installed_methods() -> dict[str, Any]:
    return {point.name: point for point in entry_points(group=ENTRY_POINTS)}


def method_names() -> list[str]:
    return list({**BUILT_IN_METHODS, **_plugin_methods, **_installed_methods()})


def method_spec(name: str) -> MethodSpec:
    if name in BUILT_IN_METHODS:
        return resolve(BUILT_IN_METHODS[name])
    if name in _plugin_methods:
        return _plugin_methods[name]
    if name in _installed_methods():
        return _installed_methods()[name].load()
    raise UserError(
        f"There is no method {name}. {suggest(name, method_names())}\n"
        "For a method of your own, give its file as --plugin."
    )


def method_specs() -> Iterator[MethodSpec]:
    return map(method_spec, method_names())


def load_plugins(files: Iterable[Path]) -> None:
    """Run each Python file, and register the `MethodSpec`s that it declares."""
    for file in files:
        specs = [item for item in vars(_import_file(file)).values() if isinstance(item, MethodSpec)]
        if not (declared := [spec for spec in specs if not _is_built_in(spec)]):
            raise UserError(
                f"{file} declares no method.\nAdd a line such as "
                'SPEC = MethodSpec("mine", MyConfig, MyMethod).'
            )
        for spec in declared:
            if spec.name in BUILT_IN_METHODS:
                raise UserError(f"{file}: {spec.name} is a built-in method. Choose another name.")
            _plugin_methods[spec.name] = spec


def _is_built_in(spec: MethodSpec) -> bool:
    return spec.name in BUILT_IN_METHODS and spec is method_spec(spec.name)


def _import_file(file: Path) -> Any:
    """The module is named after the file's content, so a job's copy unpickles the same classes."""
    if not file.is_file():
        raise UserError(f"The plug-in {file} does not exist. Give --plugin a Python file.")
    name = f"hpc_retina_plugin_{hashlib.sha256(file.read_bytes()).hexdigest()[:12]}"
    if name not in sys.modules:
        loader = SourceFileLoader(name, str(file))
        spec = spec_from_loader(name, loader)
        assert spec
        sys.modules[name] = module_from_spec(spec)
        try:
            loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
