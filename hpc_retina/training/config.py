"""The settings of `train` that do not belong to a method."""

import re
from importlib.util import find_spec
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from hpc_retina.builtin import RunLocation
from hpc_retina.config.base import Added, Input, Location, OneOrMany, Settings
from hpc_retina.config.placement import PluginSettings, SetCommand

MAX_FOLDS = 100


def _check_fold(typed: str) -> str:
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", typed)
    number, count = map(int, match.groups()) if match else (0, 0)
    if not (1 <= number <= count and 2 <= count <= MAX_FOLDS):
        raise ValueError(
            f"write it as K/N, such as 2/5, with 2 to {MAX_FOLDS} folds that are counted from 1"
        )
    return f"{number}/{count}"


def _check_installed(tracker: str) -> str:
    if not find_spec(tracker):
        raise ValueError(f"it is not installed; run pip install 'hpc-retina[{tracker}]'")
    return tracker


Fold = Annotated[str, AfterValidator(_check_fold)]
Tracker = Annotated[Literal["wandb", "mlflow"], AfterValidator(_check_installed)]


class RuntimeConfig(Settings):
    """How training is computed. These settings may change when a command is repeated."""

    checkpoint_minutes: PositiveFloat = 5
    """Minutes between checkpoints: the most training that a sudden crash can lose."""
    micro_batch: PositiveInt | None = None
    """To save memory, pass at most this many images at a time and accumulate their gradients."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Mixed precision for the networks. `auto` is bfloat16 where the GPU or CPU has it."""
    loader_workers: Annotated[NonNegativeInt | None, Added(before=None)] = None
    """DataLoader processes for each worker (default: its spare cores beside a GPU, and else 0)."""
    compile: bool | None = None
    """Use torch.compile (default: on a recent GPU, for 5,000 steps or more, if it is faster)."""
    track: Annotated[Tracker | None, Added(before=None)] = None
    """Also send the losses, validation measures and numeric settings to Weights & Biases or MLflow.
    Nothing else is sent (default: nothing is sent)."""


class TrainSettings(RuntimeConfig, PluginSettings, SetCommand):
    """Train a model on the train patients of one or more sets."""

    example = "gan --data sets/clinic --preset cpu --out runs/gan"

    data: Annotated[list[Location], OneOrMany, Input, Field(min_length=1)]
    """The sets to train on."""
    preset: str | None = None
    """The preset that the method's settings start from (default: `default`, or with --init the
    settings of that run)."""
    config: Location | None = None
    """A TOML file of settings, applied after the preset and before the flags."""
    init: Annotated[RunLocation | None, Input] = None
    """Fine-tune: start from the weights of this earlier run. Scores leave out its patients too."""
    fold: Annotated[Fold | None, Added(before=None)] = None
    """Cross-validate: K/N, such as 2/5, holds out the Kth of N folds of the train and val patients.
    Test patients are in no fold."""
