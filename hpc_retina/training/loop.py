"""The training loop, for every method. It knows neither Ray nor Slurm."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpc_retina.config.method import MethodConfig
from hpc_retina.console import say
from hpc_retina.errors import TrainingFailed
from hpc_retina.training import batch_norm, checkpoints
from hpc_retina.training.compilation import choose_precision, verify_compile
from hpc_retina.training.config import RuntimeConfig
from hpc_retina.training.data import TrainingData
from hpc_retina.training.devices import keep_freed_memory
from hpc_retina.training.distributed import DistributedContext
from hpc_retina.training.finetuning import initialize_from_parent
from hpc_retina.training.loader import Batch, batches, default_loader_workers
from hpc_retina.training.method import Method
from hpc_retina.training.metric_logger import MetricLogger
from hpc_retina.training.models import save_model
from hpc_retina.training.precision import FLOAT32, Precision
from hpc_retina.training.state import TrainState
from hpc_retina.training.step import Losses, Step

_CONTINUE, _SAVE, _STOP = range(3)
_LOG_STEPS, _LOG_POINTS = 50, 200

Observer = Callable[[int, Mapping[str, float]], None]
"""Rank 0 calls it at each validation, with the images seen and the measures."""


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
    if distributed.device.type == "cpu":
        keep_freed_memory()
    try:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(config.seed)
            method = method_class(config, data)
        if data.parent:
            initialize_from_parent(method, data.parent)
        if not method.prepare(distributed, should_stop):
            return False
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
    """One worker's steps, with logging, validation and checkpoints between them."""

    def __init__(
        self,
        folder: Path,
        state: TrainState,
        distributed: DistributedContext,
        runtime: RuntimeConfig,
        observe: Observer | None = None,
    ) -> None:
        self.folder, self.state, self.distributed = folder, state, distributed
        self.method, self.config = state.method, state.method.config
        self.method.distributed = distributed
        self.runtime, self.observe = runtime, observe
        resumed = checkpoints.resume(folder, state, distributed)
        self.logger = MetricLogger(folder, self.images_seen) if distributed.is_main else None
        self.writer = checkpoints.CheckpointWriter(folder)
        if distributed.is_main and resumed:
            say(f"Resuming at {self.images_seen:,} images.")
        elif distributed.is_main:
            self.writer.save(state)  # this fixes the length of the learning-rate schedules
            self.writer.wait()
        self.noise = torch.Generator(distributed.device)
        self.sync_batch_norm = batch_norm.synchronise_if_needed(
            self.method, distributed, self.config.batch_size, runtime.micro_batch
        )
        self.running_statistics = (
            [] if self.sync_batch_norm else batch_norm.running_statistics(self.method)
        )
        self.precision = self._choose_precision()
        self.saved_images, self.saved_at = self.images_seen, time.monotonic()
        self.logged_at = time.monotonic()
        self.losses: list[Losses] = []

    @property
    def images_seen(self) -> int:
        return self.state.counters.images_seen

    def _all_reduce_mean(self, tensors: Sequence[Tensor]) -> None:
        self.distributed.all_reduce_mean(tensors, self.config.batch_size)

    def _choose_precision(self) -> Precision:
        torch.backends.cudnn.benchmark = True  # every step has the same shapes
        device, runtime = self.distributed.device, self.runtime
        steps = (self.config.images - self.images_seen) // self.config.batch_size
        precision = choose_precision(runtime, device, steps)
        used = {record["precision"] for record in self.state.counters.computation}
        begun_in_float32 = self.images_seen > 0 and "bfloat16" not in used
        if runtime.precision == "auto" and device.type == "cpu" and begun_in_float32:
            precision = replace(precision, bfloat16=False)
        if precision.compiled and self.sync_batch_norm:
            say("Training without torch.compile, since BatchNorm is synchronised between workers.")
            precision = replace(precision, compiled=False)
        if precision.compiled:
            (batch,) = batches(self.method, self.distributed, range(1))
            trial_step = partial(self._trial_step, batch)
            precision = verify_compile(precision, self.method, trial_step, runtime)
        if self.distributed.is_main and precision != FLOAT32:
            say(f"The networks compute in {precision}.")
        return precision

    def _trial_step(self, batch: Batch, precision: Precision) -> list[Tensor]:
        """Each optimiser's gradient, from a step that updates nothing."""
        # Not number 0, which is one of a GAN's few steps with a penalty.
        step = replace(
            self._next_step(),
            number=1,
            all_reduce_mean=lambda tensors: None,
            start_all_reduce_mean=None,
            updates_weights=False,
        )
        with precision.applied():
            self.method.step(batch, step)
        gradients = []
        for optimizer in self.method.optimizers.values():
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            gradients.append(torch.cat([w.grad.flatten() for w in weights if w.requires_grad]))
        return gradients

    def _record_computation(self) -> None:
        """Note, for run.json, what is not a setting and yet changes the result a little."""
        device, history = self.distributed.device, self.state.counters.computation
        record = {
            "precision": self.precision.dtype_name,
            "compiled": self.precision.compiled,
            "workers": self.distributed.world_size,
            "threads": torch.get_num_threads(),
            "micro_batch": self.runtime.micro_batch,
            "sync_batch_norm": self.sync_batch_norm,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        }
        if not history or not record.items() <= history[-1].items():
            history.append({"from_images": self.images_seen, **record})

    def run(self, should_stop: Callable[[], bool]) -> bool:
        total = math.ceil(self.config.images / self.config.batch_size)
        steps = range(self.images_seen // self.config.batch_size, total)
        if steps:
            self._record_computation()
        log_steps = min(_LOG_STEPS, math.ceil(total / _LOG_POINTS))
        validation_steps = math.ceil(total / self.config.validations)
        loader_workers = self.runtime.loader_workers
        if loader_workers is None:
            loader_workers = default_loader_workers(self.distributed.device)
        elif loader_workers and self.method.batch_in_one_process and self.distributed.is_main:
            say("--loader-workers is not used: this method reads its batches in one process.")
        with closing(batches(self.method, self.distributed, steps, loader_workers)) as stream:
            for done, batch in enumerate(stream, steps.start + 1):
                self.step(batch)
                self.writer.raise_if_failed()
                action = _CONTINUE
                if self.distributed.is_main and should_stop():
                    action = _STOP
                elif time.monotonic() - self.saved_at >= 60 * self.runtime.checkpoint_minutes:
                    action = _SAVE
                action = self.distributed.broadcast(action)
                validating = done % validation_steps == 0 or done == total
                if validating or action != _CONTINUE:
                    self._log()
                    self._checkpoint(validating)
                elif done % log_steps == 0:
                    self._log()
                if action == _STOP and done < total:
                    self.writer.wait()
                    return False
        if self.state.counters.validated_images < self.images_seen:  # the run was cut shorter
            self._checkpoint(validating=True)
        if self.distributed.is_main:
            self.writer.wait()
            save_model(self.folder, self.state.best)
        return True

    def _next_step(self) -> Step:
        size, distributed = self.config.batch_size, self.distributed
        seeds = np.random.SeedSequence(self.config.seed, spawn_key=[0, self.images_seen])
        self.noise.manual_seed(int(seeds.generate_state(1, np.uint64)[0]))
        # Synchronised BatchNorm has all-reduces of its own in the backward pass. Workers whose
        # gradients are ready at other moments would put the two kinds in different orders.
        overlapped = distributed.world_size > 1 and not self.sync_batch_norm
        start = partial(distributed.start_all_reduce_mean, batch_size=size)
        return Step(
            number=self.images_seen // size,
            progress=min(1.0, self.images_seen / self.state.counters.schedule_images),
            batch_size=size,
            share=distributed.share(size),
            micro_batch=self.runtime.micro_batch,
            generator=self.noise,
            max_grad_norm=self.config.max_grad_norm,
            all_reduce_mean=self._all_reduce_mean,
            start_all_reduce_mean=start if overlapped else None,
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
        step.all_reduce_mean(self.running_statistics)  # so that rank 0's checkpoint serves all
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
        if validating:
            self._validate()
        if self.distributed.is_main:
            self.writer.save(self.state)
        self.saved_images = self.images_seen
        self.saved_at = self.logged_at = time.monotonic()

    @torch.no_grad()
    def _validate(self) -> None:
        """On every worker, so that a method can divide the work. Rank 0 reports the result."""
        method, model, score = self.method.eval(), self.state.ema, None
        if len(method.data.val):
            measures = method.validate(model)
            score = method.score(measures)
            if self.logger:
                self._report(self.logger, measures)
        self.state.keep_if_best(score if score is not None and math.isfinite(score) else None)
        if self.logger:
            self.logger.show(self.images_seen, method.samples(model))
        method.train()

    def _report(self, logger: MetricLogger, measures: Mapping[str, float]) -> None:
        logger.log(self.images_seen, {f"val_{name}": value for name, value in measures.items()})
        if self.observe:
            self.observe(self.images_seen, measures)
        for warning in self.method.warnings(measures):
            say(f"At {self.images_seen:,} images: {warning}")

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
        self.writer.close()
        if self.logger:
            self.logger.close()
