"""Saving and loading trained models."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from hpc_retina.builtin import locate
from hpc_retina.config.method import MethodSpec
from hpc_retina.config.placement import PluginSettings
from hpc_retina.errors import UserError
from hpc_retina.registry import load_plugins, method_specs
from hpc_retina.store.runs import MODEL, Run
from hpc_retina.store.tensors import read_tensors, write_tensors
from hpc_retina.training.method import Model

ModelT = TypeVar("ModelT", bound=Model)


def save_model(run: Path, model: Model) -> None:
    header = {"architecture": model.architecture, "spec": model.spec}
    write_tensors(run / MODEL, "model", model.state_dict(), header)


def load_model(run: str | Path, plugin: str | Path | Sequence[str | Path] = ()) -> Any:
    """The model of a run, `builtin:NAME` or a `model.safetensors`: on the CPU, in eval mode.

    It is a torch module with one of these calls, so its type is known only once it is loaded:

        model.grade(picture)     a grader: each class's probability
        model.enhance(picture)   an enhancer: a uint8 array of the picture's size
        model.segment(picture)   a segmenter: a bool array for each mask
        model.segment(scans)     a layer model: boundaries and flags
        model.sample(numbers)    a generative model: uint8 pictures

    `plugin` is the file that declares the model's method, if that is not built in or installed.
    """
    load_plugins(PluginSettings.check({"plugin": plugin}).plugin)
    path = locate(run)
    file = path if path.is_file() else path / MODEL
    if not file.exists():
        raise UserError(f"{file} does not exist. Give the folder of a finished `train` command.")
    weights, header = read_tensors(file, "model")
    model = _model_class(file, header.get("architecture"))(**header["spec"])
    model.load_state_dict(weights)
    return model.eval()


def _model_class(file: Path, architecture: Any) -> type[Model]:
    for spec in method_specs():
        for method in spec.method_classes():
            for model in method.models:
                if getattr(model, "architecture", None) == architecture:
                    return model
    raise UserError(
        f"{file} holds a model that this hpc-retina does not know ({architecture}).\n"
        "If a plug-in trained it, give that file as --plugin. Otherwise check the path, or upgrade."
    )


def check_architectures(spec: MethodSpec) -> None:
    """Refuse, before training, a method whose models could not be saved or told from others."""
    for method in spec.method_classes():
        for model in getattr(method, "models", ()) or [None]:
            name = getattr(model, "architecture", None)
            if not name or _model_class(Path(MODEL), name) is not model:
                raise UserError(
                    f"{method.__name__}.models must list its model classes, each with an "
                    "`architecture` name that no other model has."
                )


def model_of(run: Run, capability: type[ModelT]) -> ModelT:
    """The model of `run`, which must be a `capability`: the base class that a command needs."""
    model = load_model(run.path)
    if Run(run.path).identity != run.identity:
        raise UserError(
            f"The model in {run.path} changed while in use. Start again with a new --out."
        )
    if not isinstance(model, capability):
        able = [
            f"`train {spec.name}`"
            for spec in method_specs()
            if any(issubclass(m, capability) for c in spec.method_classes() for m in c.models)
        ]
        raise UserError(
            f"{run.path} holds a model from `train {run.method}`. "
            f"This command needs one from {' or '.join(able)}."
        )
    return model
