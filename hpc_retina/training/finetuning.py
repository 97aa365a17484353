"""`train --init`: starting a run from the weights of an earlier one, its parent."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from hpc_retina.config.base import read_toml
from hpc_retina.config.method import Pretrained
from hpc_retina.errors import UserError
from hpc_retina.metrics.leakage import OverlapFinder
from hpc_retina.registry import method_spec
from hpc_retina.store.runs import CONFIG, Run, Seen
from hpc_retina.store.sets import ShardedSet
from hpc_retina.store.tensors import read_tensors
from hpc_retina.training import checkpoints
from hpc_retina.training.data import TrainingData
from hpc_retina.training.method import Method, Model
from hpc_retina.training.models import model_of


def open_parent(path: Path, method: str) -> Run:
    parent = Run(path)
    if parent.method != method:
        raise UserError(
            f"--init {path} is from `train {parent.method}`, so it cannot start `train {method}`."
        )
    return parent


def parent_settings(parent: Run) -> dict[str, Any]:
    """The method's settings as the parent had them. Its config.toml names pretrained weights."""
    spec = method_spec(parent.method)
    declaration = spec.config
    recorded = parent.manifest["recipe"]["settings"] | {"size": parent.manifest["size"]}
    settings = declaration.values_before_added() | recorded
    if (file := parent.path / CONFIG).is_file():
        written = read_toml(file)
        settings |= {
            name: written[name] for name in declaration.marked(Pretrained) if name in written
        }
    inherited = declaration.model_fields.keys() - spec.not_inherited
    return {name: value for name, value in settings.items() if name in inherited}


def without_parents_patients(
    sets: Sequence[ShardedSet], data: TrainingData, parent: Run
) -> tuple[TrainingData, list[str]]:
    """`data` without the val images that the parent may have trained on, and a note on them."""
    inputs = parent.manifest["recipe"]["inputs"]
    # In the parent's own sets, the val split is still the one that it did not train on.
    own_sets = set() if "init" in inputs else set(inputs["data"])
    val, overlapping = data.val.table, set[str]()
    for source in sets:
        if own_sets.isdisjoint(map(source.identity_of_first, range(1, len(source.shards) + 1))):
            finder = OverlapFinder([inherited_patients(parent)], source.cohort)
            finder.search(source.table)
            overlapping.update(source.table["patient"][finder.overlaps(source.table) > 0])
    if not (leaked := val["patient"].isin(overlapping).to_numpy()).any():
        return data, []
    note = f"Val images left out, since the --init run has seen their patient: {leaked.sum():,}."
    return replace(data, val=data.val.subset(~leaked)), [note]


def inherited_patients(parent: Run) -> Seen:
    """The parent's patients, marked as incomplete if it was shared without that list."""
    return parent.seen or Seen([], [], others=True)


@torch.no_grad()
def initialize_from_parent(method: Method[Any, Any], parent: Run) -> None:
    """Copy the parent's weights into `method`. The optimisers and the schedule start afresh.

    Networks that are not part of the model, such as a discriminator, come from the parent's last
    checkpoint, if it has one and their shapes fit.
    """
    model = model_of(parent, Model)
    fitted = method.not_inherited(model)
    ours = {n: t for n, t in method.model.state_dict().items() if not n.startswith(fitted)}
    theirs = {n: t for n, t in model.state_dict().items() if not n.startswith(fitted)}
    if {n: t.shape for n, t in ours.items()} != {n: t.shape for n, t in theirs.items()}:
        raise UserError(
            f"The model of --init {parent.path} has another architecture than these settings "
            f"give.\nLeave out --preset, --config and the flags that shape the network: the "
            "parent's settings are the default."
        )
    method.model.load_state_dict(theirs, strict=False)
    if saved := checkpoints.saved(parent.path):
        stored = read_tensors(saved[-1], "checkpoint")[0]
        for child, network in method.named_children():
            if network is method.model:
                continue
            for name, tensor in network.state_dict(prefix=f"method.{child}.").items():
                if name in stored and stored[name].shape == tensor.shape:
                    tensor.copy_(stored[name])
