"""Training steps at 256 px, beside a plain float32 loop in the order of OTE-GAN's authors."""

import contextlib
import copy
import io
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from inputs import Inputs
from timing import GPU, check, race, report, seconds
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from hpc_retina.metrics.fidelity import ms_ssim
from hpc_retina.registry import method_spec
from hpc_retina.store import pretrained
from hpc_retina.tasks.enhancement.losses import gradient_penalty
from hpc_retina.training.config import RuntimeConfig
from hpc_retina.training.devices import pick_device, to_unit
from hpc_retina.training.distributed import DistributedContext
from hpc_retina.training.loader import batches
from hpc_retina.training.loop import TrainingLoop
from hpc_retina.training.precision import has_fast_bfloat16
from hpc_retina.training.presets import resolve_config
from hpc_retina.training.state import TrainState

DEVICE = pick_device()
BATCH = 16 if GPU else 1
ROUNDS, REPEATS = (5, 5) if GPU else (2, 1)


def loop_of(
    inputs: Inputs, method: str, preset: str, data: Path | None = None, **options: Any
) -> TrainingLoop:
    runtime = RuntimeConfig(
        **{name: options.pop(name) for name in RuntimeConfig.model_fields if name in options}
    )
    config = resolve_config(method, preset, None, options)
    torch.manual_seed(0)
    kind = method_spec(method).method_class(config)
    selected = kind.select_data(config, [kind.open_set(data or inputs.large, {})])[0]
    weights = {name: pretrained.fetch(source) for name, source in config.pretrained().items()}
    trained = kind(config, replace(selected, pretrained=weights))
    trained.optimizers = trained.to(DEVICE).make_optimizers()
    with contextlib.redirect_stdout(io.StringIO()):
        return TrainingLoop(
            inputs.empty("loop"), TrainState(trained), DistributedContext(DEVICE), runtime
        )


def first_batch(loop: TrainingLoop) -> dict[str, Tensor]:
    (batch,) = batches(loop.method, loop.distributed, range(1))
    return batch


class PlainLoop:
    """The same networks. The generator runs twice, and the critic takes two steps."""

    def __init__(self, loop: TrainingLoop) -> None:
        self.config = config = loop.config
        self.generator, self.critic = map(copy.deepcopy, (loop.method.model, loop.method.critic))
        self.improve = torch.optim.RMSprop(self.generator.parameters(), config.generator_lr)
        self.sharpen = torch.optim.RMSprop(self.critic.parameters(), config.critic_lr)

    def step(self, batch: dict[str, Tensor]) -> list[float]:
        mask = batch["sources_mask"].float()
        poor, good = to_unit(batch["sources"]), to_unit(batch["targets"])
        enhanced = self.generator(poor, mask).detach()
        gap = self.critic(good).mean() - self.critic(enhanced).mean()
        self._descend(self.sharpen, -gap)
        mix = torch.rand(len(good), 1, 1, 1, device=DEVICE)
        penalty = gradient_penalty(self.critic, good, enhanced, mix).mean()
        self._descend(self.sharpen, self.config.penalty_weight * penalty)
        enhanced = self.generator(poor, mask)
        transport = 1 - ms_ssim(enhanced, poor).mean()
        loss = self.config.transport_weight * transport - self.critic(enhanced).mean()
        self._descend(self.improve, loss)
        return [gap.item(), penalty.item(), transport.item()]

    @staticmethod
    def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def _gradient(network: torch.nn.Module) -> Tensor:
    return torch.cat([weight.grad.flatten() for weight in network.parameters()])


def steps(inputs: Inputs) -> None:
    # The critic stands still, or its one step and the plain loop's two would part them.
    still = {"augment": "none", "critic_lr": 1e-30}
    still |= {} if GPU else {"precision": "float32"}
    size = {"size": inputs.amount(256, 32)}
    variants = {"ote-gan": ("ote-gan", still | size), "default": ("default", size)}
    if GPU:
        variants |= {
            f"{name}, {way}": (preset, {**flags, **runtime})
            for name, (preset, flags) in variants.items()
            for way, runtime in (
                ("not compiled", {"compile": False}),
                ("float32", {"compile": False, "precision": "float32"}),
            )
        }
    with ExitStack() as stack:
        loops = {
            name: stack.enter_context(
                closing(loop_of(inputs, "enhancer", preset, batch_size=BATCH, **flags))
            )
            for name, (preset, flags) in variants.items()
        }
        ours, batch = loops["ote-gan"], first_batch(loops["ote-gan"])
        trainers = {"plain": (plain := PlainLoop(ours)), **loops}
        for trainer in trainers.values():
            trainer.step(batch)
        wanted = _gradient(plain.generator)
        gap = (_gradient(ours.method.model) - wanted).norm() / wanted.norm()

        def repeated(trainer: TrainingLoop | PlainLoop) -> Callable[[], object]:
            return lambda: [trainer.step(batch) for _ in range(REPEATS)]

        times = race(ROUNDS, {name: repeated(trainer) for name, trainer in trainers.items()})
    plain_s = np.median(times["plain"]) / REPEATS
    for name, loop in loops.items():
        step_s = np.median(times[name]) / REPEATS
        detail = (
            f"{step_s:.3g} s in {loop.precision}; plain ote-gan {plain_s:.3g} s. Batch {BATCH}."
        )
        if GPU:
            rate = _flops(inputs, "enhancer", variants[name][0]) * BATCH / step_s
            detail += f" {rate / 1e12:.0f} TFLOP/s, {rate / _peak_flops():.0%} of the card's peak."
        report(f"Step, {name}", times["plain"] / times[name], detail)
    check("The generator's gradient, relative error", gap.item(), 0.1 if GPU else 1e-4)


@torch.no_grad()
def _peak_flops() -> float:
    """What the card reaches on a large bfloat16 matrix product."""
    matrix = torch.randn(8192, 8192, device=DEVICE, dtype=torch.bfloat16)
    return 2 * 8192**3 / min(seconds(lambda: matrix @ matrix) for _ in range(5))


class FlopCount(TorchDispatchMode):
    """torch's own counter hooks modules in a way that `autograd.grad` refuses."""

    flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func.overloadpacket):
            self.flops += formula(*args, **(kwargs or {}), out_val=result)
        return result


@cache
def _flops(inputs: Inputs, method: str, preset: str) -> float:
    """For one image, in convolutions and matrix products."""
    with closing(loop_of(inputs, method, preset, batch_size=2, compile=False)) as loop:
        batch = first_batch(loop)
        loop.state.counters.images_seen = 2  # a GAN's first step is one of the few with a penalty
        with FlopCount() as count:
            loop.step(batch)
    return count.flops / 2


def presets(inputs: Inputs) -> None:
    """Each method's `cpu` preset: a step, with the reading of its batch."""
    methods = {
        "gan": {},
        "vae": {},
        "enhancer": {},
        "segmenter": {"data": inputs.vessels},
        "layers": {"data": inputs.scans},
    }
    for method, options in methods.items():
        with closing(loop_of(inputs, method, "cpu", compile=False, **options)) as loop:
            report_steps(method, loop, inputs)


def report_steps(method: str, loop: TrainingLoop, inputs: Inputs) -> None:
    count = inputs.amount(8, 1)  # one in eight of a GAN's steps has the penalty
    with closing(batches(loop.method, loop.distributed, range(10**6))) as stream:
        loop.step(next(stream))
        work = {"": lambda: list(map(loop.step, islice(stream, count)))}
        step_s = race(inputs.amount(2, 1), work)[""] / count
    detail = f"{np.median(step_s):.3g} s for {loop.config.batch_size} in {loop.precision}."
    report(f"Images a second, `cpu` {method}", loop.config.batch_size / step_s, detail)


def bfloat16(inputs: Inputs) -> None:
    """The `cpu` presets' steps in bfloat16 beside float32."""
    if not has_fast_bfloat16(DEVICE):
        print("bfloat16 is not measured, since this machine does not compute in it.")
        return
    for method in ("gan", "enhancer"):
        with ExitStack() as stack:
            loops = [
                stack.enter_context(closing(loop_of(inputs, method, "cpu", precision=precision)))
                for precision in ("float32", "bfloat16")
            ]
            batch, gradients = first_batch(loops[0]), []
            for loop in loops:
                loop.step(batch)
                gradients.append(_gradient(loop.method.model))

            def eight_steps(loop: TrainingLoop) -> Callable[[], object]:
                """One in eight of a GAN's steps has the penalty, in float32."""
                return lambda: [loop.step(batch) for _ in range(8)]  # noqa: B023

            works = {str(loop.precision): eight_steps(loop) for loop in loops}
            times = race(inputs.amount(3, 1), works)
        detail = f"{np.median(times['bfloat16']) / 8:.3g} s a step."
        report(f"bfloat16, `cpu` {method}", times["float32"] / times["bfloat16"], detail)
        gap = (gradients[1] - gradients[0]).norm() / gradients[0].norm()
        check("The generator's gradient, relative error", gap.item(), 0.15)
