"""One of several workers, without Ray: saves each method's first measures and gradients, and its
later state."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
from support import training_data

from hpc_retina.registry import method_spec
from hpc_retina.training import overlap
from hpc_retina.training.config import RuntimeConfig
from hpc_retina.training.distributed import DistributedContext, process_group
from hpc_retina.training.loop import TrainingLoop
from hpc_retina.training.presets import resolve_config
from hpc_retina.training.state import TrainState


def work(sets, out, distributed):
    """`sets` has the set that each method trains on."""
    size = distributed.world_size
    for name, data in sets.items():
        micro_batch = 2 if name == "enhancer" and size > 1 else None  # one worker then has two
        runtime = RuntimeConfig(precision="float32", micro_batch=micro_batch)
        config = resolve_config(name, "smoke", None, {"batch_size": 5, "images": 20})
        torch.manual_seed(0)
        chosen = training_data(name, config, Path(data))
        method = method_spec(name).method_class(config)(config, chosen)
        method.optimizers = method.make_optimizers()
        loop = TrainingLoop(out / f"{name}{size}", TrainState(method), distributed, runtime)
        with torch.no_grad():
            measures = method.eval().validate(loop.state.ema)
        method.train()
        loop.run(lambda: True)
        gradients = {key: p.grad.clone() for key, p in method.named_parameters() if p.requires_grad}
        loop.run(lambda: False)
        loop.close()
        state = {key: t for key, t in method.state_dict().items() if t.is_floating_point()}
        torch.save(
            (gradients, state, json.dumps(measures)),
            out / f"{name}-{distributed.rank}-of-{size}.pt",
        )


if __name__ == "__main__":
    sets, out, rank = json.loads(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
    overlap.BUCKET_BYTES = 512
    worker = DistributedContext(torch.device("cpu"), rank, 2)
    with process_group(worker, out / "store", False, timedelta(minutes=5)):
        work(sets, out, worker)
