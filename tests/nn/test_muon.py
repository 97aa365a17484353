import pytest
import torch

from hpc_retina.nn.muon import Muon


@pytest.mark.parametrize("shape", [(6, 20), (20, 6), (8, 8)])
@pytest.mark.parametrize("scaling", ["original", "match_rms_adamw"])
def test_muon_takes_the_steps_of_torchs_own_to_bfloat16_precision(shape, scaling):
    start, *gradients = torch.randn(4, *shape, generator=torch.manual_seed(0))
    moves = []
    for kind, options in (
        (Muon, {"like_adamw": scaling != "original"}),
        (torch.optim.Muon, {"adjust_lr_fn": scaling}),
    ):
        weight = torch.nn.Parameter(start.clone())
        optimizer = kind([weight], lr=0.1, weight_decay=0.1, momentum=0.9, **options)
        for gradient in gradients:
            weight.grad = gradient.clone()
            optimizer.step()
        moves.append(weight.detach() - start)
    ours, theirs = moves
    assert (ours - theirs).norm() < 0.05 * theirs.norm()
