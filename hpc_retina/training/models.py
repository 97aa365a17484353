"""Every method by name, and saving and loading their models."""

from pathlib import Path
from typing import Any

from hpc_retina.errors import UserError
from hpc_retina.store.runs import MODEL, Run
from hpc_retina.store.tensors import read_tensors, write_tensors
from hpc_retina.tasks.enhancement.method import EnhancerMethod
from hpc_retina.tasks.grading.method import GraderMethod
from hpc_retina.tasks.oct_layers.method import LayersMethod
from hpc_retina.tasks.synthesis.gan import Gan
from hpc_retina.tasks.synthesis.vae import Vae
from hpc_retina.training.method import Method, Model, ModelT

METHODS: dict[str, type[Method[Any, Any]]] = {
    "gan": Gan,
    "vae": Vae,
    "enhancer": EnhancerMethod,
    "grader": GraderMethod,
    "layers": LayersMethod,
}
_MODELS = {model.architecture: model for method in METHODS.values() for model in method.models}


def save_model(run: Path, model: Model) -> None:
    header = {"architecture": model.architecture, "spec": model.spec}
    write_tensors(run / MODEL, model.state_dict(), header)


def load_model(run: str | Path) -> Model:
    """The model of a run folder, or of a `model.safetensors` alone: on the CPU, in eval mode."""
    path = Path(run).expanduser()
    file = path if path.is_file() else path / MODEL
    if not file.exists():
        raise UserError(f"{file} does not exist. Give the folder of a finished `train` command.")
    weights, header = read_tensors(file)
    if header.get("architecture") not in _MODELS:
        raise UserError(
            f"{file} holds no model that this hpc-retina knows. Check the path, or upgrade."
        )
    model = _MODELS[header["architecture"]](**header["spec"])
    model.load_state_dict(weights)
    return model.eval()


def model_of(run: Run, kind: type[ModelT]) -> ModelT:
    """The model that `run` recorded when it was opened."""
    model = load_model(run.path)
    if Run(run.path).identity != run.identity:
        raise UserError(
            f"The model in {run.path} changed while in use. Start again with a new --out."
        )
    assert isinstance(model, kind)
    return model
