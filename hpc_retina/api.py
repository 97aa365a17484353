"""What a plug-in imports. docs/examples/flow_matching.py is a whole method written with it."""

from hpc_retina.config.base import Added
from hpc_retina.config.meanings import Meaning
from hpc_retina.config.method import FundusConfig, MethodConfig, MethodSpec, Objective, Pretrained
from hpc_retina.errors import UserError
from hpc_retina.nn.schedules import cosine, set_learning_rate
from hpc_retina.store.image_dataset import ImageDataset
from hpc_retina.tasks.enhancement.networks import Enhancer
from hpc_retina.tasks.grading.networks import Grader
from hpc_retina.tasks.synthesis.config import SYNTHESIS_OBJECTIVES
from hpc_retina.tasks.synthesis.meanings import TRAINING as SYNTHESIS_MEANINGS
from hpc_retina.tasks.synthesis.method import SynthesisMethod
from hpc_retina.tasks.synthesis.model import GenerativeModel
from hpc_retina.training.data import TrainingData
from hpc_retina.training.devices import freeze, frozen, to_pictures, to_unit
from hpc_retina.training.method import Method, Model, Sampler
from hpc_retina.training.precision import mixed_precision
from hpc_retina.training.step import Losses, Step

__all__ = [
    "SYNTHESIS_MEANINGS",
    "SYNTHESIS_OBJECTIVES",
    "Added",
    "Enhancer",
    "FundusConfig",
    "GenerativeModel",
    "Grader",
    "ImageDataset",
    "Losses",
    "Meaning",
    "Method",
    "MethodConfig",
    "MethodSpec",
    "Model",
    "Objective",
    "Pretrained",
    "Sampler",
    "Step",
    "SynthesisMethod",
    "TrainingData",
    "UserError",
    "cosine",
    "freeze",
    "frozen",
    "mixed_precision",
    "set_learning_rate",
    "to_pictures",
    "to_unit",
]
