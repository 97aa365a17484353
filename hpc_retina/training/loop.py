"""The one training loop. It knows neither Ray nor Slurm, and runs as it is in a notebook."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hpc_retina.config.method import MethodConfig
from hpc_retina.console import say
from hpc_retina.errors import TrainingFailed
from hpc_retina.training import checkpoints
from hpc_retina.training.compilation import choose_precision, verify_compile
from hpc_retina.training.config import RuntimeConfig
from hpc_retina.training.data import TrainingData
from hpc_retina.training.distributed import DistributedContext
from hpc_retina.training.finetuning import initialize_from_parent
from hpc_retina.training.loader import batches
from hpc_retina.training.method import Method
from hpc_retina.training.metric_logger import MetricLogger
from hpc_retina.training.models import save_model
from hpc_retina.training.precision import FLOAT32, Precision
from hpc_retina.training.state import TrainState
from hpc_retina.training.step import Losses, Step

_GO_ON, _SAVE, _STOP = range(3)
_LOG_STEPS, _LOG_POINTS = 50, 200

Observer = Callable[[int, Mapping[str, float]], None]
"""The leader calls it at each validation, with the images seen and the measures."""


def fit(
    run: Path,
    method_class: type[Method[Any, Any]],
    config: MethodConfig,
    data: TrainingData,
    distributed: DistributedContext,
    should_stop: Callable[[], bool] = lambda: False,
    runtime: RuntimeConfig | None = None,
    observe: Observer | None = None,
) -> bool:
    """Train from the newest checkpoint in `run`. True once the model is saved; False if stopped."""
    try:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(config.seed)
            method = method_class(config, data)
        if data.parent:
            initialize_from_parent(method, data.parent)
        method.train()
        method.optimizers = method.to(distributed.device).make_optimizers()
        with closing(
            TrainingLoop(run, TrainState(method), distributed, runtime or RuntimeConfig(), observe)
        ) as loop:
            return loop.run(should_stop)
    except (MemoryError, RuntimeError) as error:
        on_gpu = isinstance(error, torch.OutOfMemoryError)
        # On the CPU, torch has no class for it.
        if not (on_gpu or isinstance(error, MemoryError) or "allocate memory" in str(error)):
            raise
        raise TrainingFailed(
            f"The {'GPU' if on_gpu else 'process'} ran out of memory with {config.batch_size} "
            f"images of {data.size} px over {distributed.world_size} workers.\n"
            "Repeat with a small --micro-batch or with more workers, or train a smaller network."
        ) from None


class TrainingLoop:
    def __init__(
        self,
        folder: Path,
        state: TrainState,
        distributed: DistributedContext,
        runtime: RuntimeConfig,
        observe: Observer | None = None,
    ) -> None:
        self.folder, self.state, self.distributed, self.observe = (
            folder,
            state,
            distributed,
            observe,
        )
        self.method, self.config, self.runtime = state.method, state.method.config, runtime
        resumed = checkpoints.resume(folder, state, distributed)
        self.logger = MetricLogger(folder, self.images_seen) if distributed.is_main else None
        if distributed.is_main and resumed:
            say(f"Resuming at {self.images_seen:,} images.")
        elif distributed.is_main:
            checkpoints.save(folder, state)  # this fixes the length of the schedules
        self.noise = torch.Generator(distributed.device)
        self.precision = self._choose_precision()
        self.saved_images, self.saved_at = self.images_seen, time.monotonic()
        self.logged_at = time.monotonic()
        self.losses: list[Losses] = []
        self.batch_statistics = [
            buffer
            for module in self.method.modules()
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training
            for buffer in (module.running_mean, module.running_var)
            if buffer is not None
        ]

    @property
    def images_seen(self) -> int:
        return self.state.counters.images_seen

    def _choose_precision(self) -> Precision:
        distributed, steps = (
            self.distributed,
            (self.config.images - self.images_seen) // self.config.batch_size,
        )
        torch.backends.cudnn.benchmark = True  # every step has the same shapes
        precision = choose_precision(self.runtime, distributed.device, steps)
        if precision.compiled:
            (batch,) = batches(self.method, distributed, range(1))
            precision = verify_compile(
                precision, self.method, partial(self._rehearse, batch), self.runtime
            )
        if distributed.is_main and precision != FLOAT32:
            say(f"The networks compute in {precision}.")
        return precision

    def _rehearse(self, batch: Mapping[str, Tensor], precision: Precision) -> list[Tensor]:
        # Not number 0, which is one of a GAN's few steps with a penalty.
        step = replace(
            self._next_step(), number=1, all_reduce_mean=lambda tensors: None, updates_weights=False
        )
        with precision.applied():
            self.method.step(batch, step)
        return [
            torch.cat(
                [
                    p.grad.flatten()
                    for group in one.param_groups
                    for p in group["params"]
                    if p.requires_grad
                ]
            )
            for one in self.method.optimizers.values()
        ]

    def run(self, should_stop: Callable[[], bool]) -> bool:
        total = math.ceil(self.config.images / self.config.batch_size)
        steps = range(self.images_seen // self.config.batch_size, total)
        log_steps = min(_LOG_STEPS, math.ceil(total / _LOG_POINTS))
        validation_steps = math.ceil(total / self.config.validations)
        with closing(batches(self.method, self.distributed, steps)) as stream:
            for done, batch in enumerate(stream, steps.start + 1):
                self.step(batch)
                order = _GO_ON
                if self.distributed.is_main and should_stop():
                    order = _STOP
                elif time.monotonic() - self.saved_at >= 60 * self.runtime.checkpoint_minutes:
                    order = _SAVE
                order = self.distributed.broadcast(order)
                validating = done % validation_steps == 0 or done == total
                if validating or order != _GO_ON:
                    self._log()
                    self._checkpoint(validating)
                elif done % log_steps == 0:
                    self._log()
                if order == _STOP and done < total:
                    return False
        if self.distributed.is_main:
            if self.state.counters.validated_images < self.images_seen:  # the run was cut shorter
                self._checkpoint(validating=True)
            save_model(self.folder, self.state.best)
        return True

    def _next_step(self) -> Step:
        size, distributed = self.config.batch_size, self.distributed
        seeds = np.random.SeedSequence(self.config.seed, spawn_key=[0, self.images_seen])
        self.noise.manual_seed(int(seeds.generate_state(1, np.uint64)[0]))
        return Step(
            number=self.images_seen // size,
            progress=min(1.0, self.images_seen / self.state.counters.schedule_images),
            batch_size=size,
            share=distributed.share(size),
            micro_batch=self.runtime.micro_batch,
            generator=self.noise,
            max_grad_norm=self.config.max_grad_norm,
            all_reduce_mean=lambda tensors: distributed.all_reduce_mean(tensors, size),
        )

    def step(self, batch: Mapping[str, Tensor]) -> None:
        step = self._next_step()
        with self.precision.applied():
            losses = self.method.step(batch, step)
        norms = {
            f"{name}_grad_norm": step.grad_norms[optimizer]
            for name, optimizer in self.method.optimizers.items()
            if optimizer in step.grad_norms
        }
        self.losses.append({**losses, **norms})
        step.all_reduce_mean(
            self.batch_statistics
        )  # so that the leader's checkpoint is everyone's state
        self.state.advance()

    def _log(self) -> None:
        """The only place where the host waits for the losses."""
        values = self.distributed.mean_losses(self.losses, self.config.batch_size)
        for name, value in values.items():
            if not math.isfinite(value):
                raise self._diverged(f"{name} became {value}")
        rate = len(self.losses) * self.config.batch_size / (time.monotonic() - self.logged_at)
        if self.logger:
            self.logger.log(self.images_seen, {**values, "images_per_second": round(rate, 2)})
        self.losses, self.logged_at = [], time.monotonic()

    def _checkpoint(self, validating: bool) -> None:
        if not all(tensor.isfinite().all() for tensor in self.state.tensors().values()):
            raise self._diverged("the weights became non-finite")
        if self.logger:
            if validating:
                self._validate(self.logger)
            checkpoints.save(self.folder, self.state)
        self.saved_images = self.images_seen
        self.saved_at = self.logged_at = time.monotonic()

    @torch.no_grad()
    def _validate(self, logger: MetricLogger) -> None:
        method, model, score = self.method.eval(), self.state.ema, None
        if len(method.data.val):
            measures = method.validate(model)
            logger.log(self.images_seen, {f"val_{name}": v for name, v in measures.items()})
            score = method.score(measures)
            if self.observe:
                self.observe(self.images_seen, measures)
            for warning in method.warnings(measures):
                say(f"At {self.images_seen:,} images: {warning}")
        self.state.keep_if_best(score if score is not None and math.isfinite(score) else None)
        logger.show(self.images_seen, method.samples(model))
        method.train()

    def _diverged(self, what: str) -> TrainingFailed:
        saved = self.saved_images
        ending = f" To keep the best model so far, repeat with --images {saved}." if saved else ""
        return TrainingFailed(
            f"{self.folder}: training diverged. By {self.images_seen:,} images, {what}.\n"
            f"The last good checkpoint is "
            f"{checkpoints.checkpoint_path(self.folder, self.saved_images)}.\n"
            "Train into a new --out with a lower learning rate or another --seed." + ending
        )

    def close(self) -> None:
        if self.logger:
            self.logger.close()
