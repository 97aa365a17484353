"""One of a team of workers, without Ray: saves each method's first gradients and later state."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from support import training_data

from hpc_retina.registry import BUILT_IN_METHODS, method_spec
from hpc_retina.training.config import RuntimeConfig
from hpc_retina.training.distributed import DistributedContext
from hpc_retina.training.loop import TrainingLoop
from hpc_retina.training.presets import resolve_config
from hpc_retina.training.state import TrainState


def work(data, scans, out, rank, size):
    distributed = DistributedContext(torch.device("cpu"), rank, size)
    if size > 1:
        dist.init_process_group("gloo", f"file://{out}/meeting", rank=rank, world_size=size)
    runtime = RuntimeConfig(precision="float32")
    for name in BUILT_IN_METHODS:
        config = resolve_config(name, "smoke", None, {"batch_size": 5, "images": 20})
        torch.manual_seed(0)
        chosen = training_data(name, config, scans if name == "layers" else data)
        method = method_spec(name).method_class(config)(config, chosen)
        method.optimizers = method.make_optimizers()
        loop = TrainingLoop(out / f"{name}{size}", TrainState(method), distributed, runtime)
        loop.run(lambda: True)
        gradients = {key: p.grad.clone() for key, p in method.named_parameters()}
        loop.run(lambda: False)
        loop.close()
        state = {key: t for key, t in method.state_dict().items() if t.is_floating_point()}
        torch.save((gradients, state), out / f"{name}-{rank}-of-{size}.pt")


if __name__ == "__main__":
    work(*map(Path, sys.argv[1:4]), *map(int, sys.argv[4:]))
