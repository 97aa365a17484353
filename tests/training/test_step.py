import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import training_data
from torch import nn

from hpc_retina.store.runs import read_metrics
from hpc_retina.tasks.synthesis.gan import Gan
from hpc_retina.training import overlap
from hpc_retina.training.devices import freeze, frozen
from hpc_retina.training.distributed import DistributedContext
from hpc_retina.training.presets import resolve_config
from hpc_retina.training.step import Step


def make_step(share=slice(0, 6), micro_batch=None, **options):
    generator = torch.Generator().manual_seed(3)
    return Step(0, 0, 6, share, micro_batch, generator, lambda tensors: None, **options)


@given(st.integers(1, 5), st.sampled_from([(), (7,), (2, 50, 50)]))
def test_noise_does_not_depend_on_how_the_batch_is_shared(cut, shape):
    def draws(share):
        step = make_step(share)
        return torch.stack([step.normal(*shape), step.uniform(*shape), step.normal(*shape)], dim=1)

    whole = draws(slice(0, 6))
    assert torch.equal(whole, torch.cat([draws(slice(0, cut)), draws(slice(cut, 6))]))
    assert not torch.equal(whole[0], whole[1])
    assert not torch.equal(whole[:, 0], whole[:, 2])


def test_large_noise_is_drawn_for_a_workers_own_rows_only():
    step = Step(0, 0, 10**9, slice(0, 2), None, torch.Generator(), lambda tensors: None)
    assert step.normal(3, 256, 256).std() == pytest.approx(1, abs=0.01)


def test_gradients_are_clipped_and_their_norm_is_taken_before_that():
    weight = nn.Parameter(torch.zeros(2))
    optimizer, step = torch.optim.SGD([weight], lr=1), make_step(max_grad_norm=1)
    step.update(optimizer, lambda rows: (weight @ torch.tensor([3.0, 4.0]), {}))
    assert step.grad_norms[optimizer] == 5
    assert weight.tolist() == pytest.approx([-0.6, -0.8], abs=1e-5)


@given(st.sampled_from([None, 1, 4]))
def test_gradients_leave_during_the_last_backward_pass_in_a_fixed_order(micro_batch):
    first, unused, last = (nn.Parameter(torch.ones(overlap.BUCKET_BYTES // 4)) for _ in range(3))
    events = []

    def start(tensors):
        events.append(
            [{id(first.grad): "first", id(last.grad): "last"}.get(id(t)) for t in tensors]
        )
        return lambda: torch._foreach_mul_(tensors, 10)

    def loss(rows):
        hidden = 2 * first[0]
        hidden.register_hook(lambda gradient: events.append("hidden"))
        (slope,) = torch.autograd.grad(last[0] ** 2, last, create_graph=True)  # as a penalty does
        return hidden * slope[0], {}

    step = make_step(micro_batch=micro_batch, start_all_reduce_mean=start)
    step.update([torch.optim.SGD([first, unused]), torch.optim.SGD([last])], loss)
    assert events[-4:] == [["last"], "hidden", [None], ["first"]]
    assert [weight.grad[0].item() for weight in (first, unused, last)] == pytest.approx([40, 0, 40])


def test_a_run_logs_each_optimisers_gradient_norm(trained):
    first = read_metrics(trained("gan"))[0]
    assert first["generator_grad_norm"] > 0
    assert first["discriminator_grad_norm"] > 0


def test_a_loss_may_be_missing_from_some_micro_batches_and_steps():
    weight = nn.Parameter(torch.ones(()))

    def loss(rows):
        return (4 * weight, {"rare": 4 * weight}) if rows.start == 0 else (torch.zeros(()), {})

    losses = make_step(micro_batch=3).update(torch.optim.SGD([weight], lr=1), loss)
    assert (losses["rare"].item(), weight.item()) == (4, -1)
    steps = [losses, {"other": torch.tensor(1.0)}]
    assert DistributedContext(torch.device("cpu")).mean_losses(steps, 6) == {"other": 1, "rare": 4}


def test_a_frozen_module_stays_frozen_and_in_eval_mode(data):
    config = resolve_config("gan", "smoke", None, {})
    method = Gan(config, training_data("gan", config, data))
    method.discriminator.extra = extra = nn.BatchNorm2d(3)
    freeze(extra)
    with frozen(method.eval().train().discriminator):
        assert not any(weight.requires_grad for weight in method.discriminator.parameters())
    assert method.discriminator.head.weight.requires_grad
    assert method.discriminator.head.training
    assert not (extra.weight.requires_grad or extra.training)
