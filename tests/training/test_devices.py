"""Each fast way of computing against the plain one, on the GPU if there is one."""

import os
from contextlib import closing
from datetime import timedelta
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from support import cli, images_of, json_of, training_data

import hpc_retina
from hpc_retina.registry import BUILT_IN_METHODS, method_spec
from hpc_retina.store.volumes import VolumeSet
from hpc_retina.tasks.enhancement.losses import gradient_penalty
from hpc_retina.tasks.enhancement.networks import Critic
from hpc_retina.training.compilation import choose_precision
from hpc_retina.training.config import RuntimeConfig
from hpc_retina.training.devices import pick_device
from hpc_retina.training.distributed import DistributedContext, process_group
from hpc_retina.training.loader import batches
from hpc_retina.training.loop import TrainingLoop
from hpc_retina.training.method import Sampler
from hpc_retina.training.precision import Precision, feature_precision
from hpc_retina.training.presets import resolve_config
from hpc_retina.training.state import TrainState
from hpc_retina.training.step import Step

CPU, DEVICE = torch.device("cpu"), pick_device(exact=True)
gpu = pytest.mark.skipif(DEVICE == CPU, reason="needs a GPU")
KAPLAN = {"architecture": "kaplan"}
RESIDUAL = {"generator": "residual", "augment": "full", "optimizer": "rmsprop"}
VARIANTS = [*((name, {}) for name in BUILT_IN_METHODS), ("gan", KAPLAN), ("vae", KAPLAN)]
VARIANTS += [("enhancer", RESIDUAL)]


@pytest.fixture
def built(data_for):
    def method(name, flags, device=DEVICE):
        config = resolve_config(name, "smoke", None, {"batch_size": 5, **flags})
        torch.manual_seed(0)
        chosen = training_data(name, config, data_for(name))
        return method_spec(name).method_class(config)(config, chosen).to(device)

    return method


@pytest.fixture
def stepped(built, tmp_path_factory):
    """Each optimiser's gradients in two steps that move no weight, and their losses."""

    def gradients(name, flags, training=True, **runtime):
        method = built(name, flags).train(training)
        method.optimizers = method.make_optimizers()
        for optimizer in method.optimizers.values():
            optimizer.step = lambda: None
        runtime = RuntimeConfig(**{"precision": "float32", "compile": False, **runtime})
        with closing(
            TrainingLoop(
                tmp_path_factory.mktemp("run"),
                TrainState(method),
                DistributedContext(DEVICE),
                runtime,
            )
        ) as loop:
            found = []
            for batch in batches(
                method, loop.distributed, range(2)
            ):  # a GAN's first has the penalty
                loop.step(batch)
                found += [
                    torch.cat([p.grad.flatten() for g in one.param_groups for p in g["params"]])
                    for one in method.optimizers.values()
                ]
            return found, loop.losses

    return gradients


def errors(ours, plain):
    return [((a - b).norm() / b.norm()).item() for a, b in zip(ours[0], plain[0], strict=True)]


@pytest.mark.parametrize(("name", "flags"), VARIANTS)
def test_micro_batches_give_the_gradients_and_losses_of_the_whole_batch(name, flags, stepped):
    # In eval mode, since batch normalisation does see only its micro-batch.
    whole, parts = (stepped(name, flags, False, micro_batch=size) for size in (None, 2))
    assert max(errors(parts, whole)) < 1e-3
    torch.testing.assert_close(parts[1], whole[1], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(("name", "flags"), [v for v in VARIANTS if v[1] is not KAPLAN])
def test_bfloat16_gives_nearly_the_gradients_of_float32(name, flags, stepped):
    reduced = stepped(name, flags, precision="bfloat16")
    assert 0 < max(errors(reduced, stepped(name, flags))) < 0.15
    assert {loss.dtype for losses in reduced[1] for loss in losses.values()} == {torch.float32}


def test_the_penalty_stays_in_float32():
    critic, (real, fake) = Critic(32, [4, 8]).to(DEVICE), torch.rand(2, 3, 3, 32, 32).to(DEVICE)
    plain = gradient_penalty(critic, real, fake, 0.5)
    with Precision(bfloat16=True, compiled=True).applied():
        torch.testing.assert_close(gradient_penalty(critic, real, fake, 0.5), plain)


@pytest.mark.parametrize("name", BUILT_IN_METHODS)
def test_compiling_takes_each_network_whole_and_changes_no_gradient(
    name, stepped, monkeypatch, capsys
):

    def strictly(forward):
        backend = os.environ.get("HPC_RETINA_TEST_COMPILER", "aot_eager")  # inductor takes minutes
        return torch.compile(forward, fullgraph=True, dynamic=False, backend=backend)

    monkeypatch.setattr("hpc_retina.training.precision.compiled", strictly)
    plain = stepped(name, {})
    assert max(errors(stepped(name, {}, compile=True), plain)) < 1e-3
    assert max(errors(stepped(name, {}, compile=True, precision="bfloat16"), plain)) < 0.15
    assert capsys.readouterr().out.count(", compiled.") == 2


def test_a_compiler_with_wrong_gradients_is_not_used_and_leaves_no_trace(
    data, trained, tmp_path, monkeypatch, capsys
):
    def faulty(forward):
        def run(network, *inputs):  # its fault lies behind a layer that starts at zero
            stem = getattr(network, "stem", None)
            hooks = [stem.register_forward_hook(steeper)] if stem else []
            outputs = forward(network, *inputs)
            for hook in hooks:
                hook.remove()
            return outputs

        return run

    def steeper(module, inputs, features):
        return features + 1000 * (features - features.detach())

    monkeypatch.setattr("hpc_retina.training.precision.compiled", faulty)
    run = hpc_retina.train("enhancer", data=data, preset="smoke", compile=True, out=tmp_path)
    assert "gives other gradients" in capsys.readouterr().out
    plain = hpc_retina.load_model(trained("enhancer")).state_dict()
    exact = {"rtol": 0, "atol": 0 if DEVICE == CPU else 0.05}
    torch.testing.assert_close(hpc_retina.load_model(run).state_dict(), plain, **exact)


def test_a_node_without_a_compiler_still_trains(data, tmp_path):
    env = os.environ | {"CC": "absent", "CXX": "absent", "CUDA_VISIBLE_DEVICES": ""}
    env["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path)
    words = ["--data", data, "--preset", "smoke", "--images", 32, "--out", tmp_path / "run"]
    assert "without torch.compile" in cli("train", "grader", *words, "--compile", env=env)
    assert json_of(tmp_path / "run/run.json")["images_seen"] == 32


@pytest.mark.parametrize(
    ("capability", "steps", "wanted"),
    [((9, 0), 10**5, (True, True)), ((8, 0), 100, (True, False)), ((7, 0), 10**5, (False, False))],
)
def test_the_fast_path_is_the_default_on_a_gpu_that_has_it(capability, steps, wanted, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert choose_precision(RuntimeConfig(), torch.device("cuda"), steps) == Precision(*wanted)


@pytest.mark.parametrize("has_it", [True, False])
def test_bfloat16_is_the_default_on_a_cpu_that_has_it(has_it, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_it)
    assert choose_precision(RuntimeConfig(), CPU, 10**5) == Precision(has_it, compiled=False)
    assert feature_precision(CPU) == Precision(has_it)


@pytest.mark.parametrize(("name", "flags"), VARIANTS)
def test_a_step_reads_no_value_and_leaves_no_tensor_on_the_host(name, flags, built, monkeypatch):
    """Tensors on the `meta` device have no values, so either fault raises."""
    meta = torch.device("meta")
    method = built(name, flags, CPU)
    arrays = method.batch(Sampler(0, range(5)))
    pixels = arrays.get("images", arrays.get("sources", arrays.get("masks")))
    assert pixels.dtype == ("f4" if name == "layers" else "u1")
    method.optimizers = {
        key: Mock(torch.optim.Optimizer, param_groups=one.param_groups)
        for key, one in method.to(meta).make_optimizers().items()
    }
    monkeypatch.setattr(
        Step,
        "_noise",
        lambda self, draw, shape: draw(self.batch_size, *shape, device=meta)[self.share],
    )
    batch = {key: torch.from_numpy(array).to(meta) for key, array in arrays.items()}
    step = Step(0, 0, 5, slice(0, 5), None, torch.Generator(), lambda tensors: None)
    losses = method.step(batch, step)
    assert {loss.device for loss in losses.values()} == {meta}


@gpu
@pytest.mark.parametrize(("name", "flags"), VARIANTS)
def test_the_host_never_waits_for_the_gpu_in_a_step(name, flags, built, tmp_path):
    method = built(name, flags)
    method.optimizers = method.make_optimizers()
    with closing(
        TrainingLoop(tmp_path, TrainState(method), DistributedContext(DEVICE), RuntimeConfig())
    ) as loop:
        first, second = batches(method, loop.distributed, range(2))
        loop.step(first)
        torch.cuda.set_sync_debug_mode("error")
        try:
            loop.step(second)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(loss.isfinite() for loss in loop.losses[-1].values())


@gpu
def test_nccl_carries_gradients_and_gloo_the_broadcasts(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    with process_group(DistributedContext(DEVICE), tmp_path, True, timedelta(minutes=1)):
        distributed = DistributedContext(DEVICE, 0, 2)
        gradient = torch.ones(2, 3, 4, 4, device=DEVICE)
        distributed.all_reduce_mean([gradient], 4)
        assert (gradient == 0.5).all() and distributed.broadcast(2) == 2


@pytest.mark.parametrize("name", BUILT_IN_METHODS)
def test_a_run_continues_in_another_precision_and_in_micro_batches(name, data_for, tmp_path):
    options = {"data": data_for(name), "preset": "smoke", "batch_size": 4, "out": tmp_path}
    hpc_retina.train(name, images=8, **options)
    hpc_retina.train(name, images=16, precision="bfloat16", micro_batch=3, **options)
    assert json_of(tmp_path / "run.json")["images_seen"] == 16
    assert {p.dtype for p in hpc_retina.load_model(tmp_path).parameters()} == {torch.float32}


def test_arrays_on_many_threads_give_the_images_of_one_cpu_core(data, trained, tmp_path):
    lines = [
        ["generate", trained("gan"), "--count", 600],
        ["enhance", trained("enhancer"), "--data", data],
    ]
    for words in lines:
        plain, fast = tmp_path / f"{words[0]}-plain", tmp_path / f"{words[0]}-fast"
        cli(*words, "--out", plain, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
        cli(*words, "--out", fast, env=os.environ | {"OMP_NUM_THREADS": "2"})
        assert np.abs(images_of(fast) - images_of(plain)).max() <= 1


@gpu
def test_grades_and_boundaries_on_the_gpu_are_those_on_the_cpu(data, scans, trained):
    grader, layers = (hpc_retina.load_model(trained(name)) for name in ("grader", "layers"))
    pictures, volume = images_of(data).astype(np.uint8), VolumeSet(scans).volume(0)
    odds = [grader.to(device).probabilities(pictures) for device in (CPU, DEVICE)]
    lines = [layers.to(device).segment(volume).boundaries for device in (CPU, DEVICE)]
    np.testing.assert_allclose(*odds, atol=1e-3)
    np.testing.assert_allclose(*lines, atol=0.05)
