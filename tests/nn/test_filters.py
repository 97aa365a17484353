import torch
from hypothesis import given
from hypothesis import strategies as st

from hpc_retina.nn.augmentation import DIFF_AUGMENT_DRAWS, diff_augment
from hpc_retina.nn.filters import smooth


@given(st.integers(128, 140), st.floats(0.2, 60))
def test_a_convolved_blur_and_its_gradient_equal_the_matrix_product(side, sigma):
    planes, weights = torch.rand(2, 2, 1, side, side, generator=torch.Generator().manual_seed(0))
    results = []
    for inputs in (planes.requires_grad_(), planes.double()):  # float64 is never convolved
        blurred = smooth(inputs, sigma).mul_(weights)
        results.append((blurred.float(), *torch.autograd.grad(blurred.sum(), planes)))
    torch.testing.assert_close(*results)


def test_diff_augment_shifts_each_image_and_has_two_derivatives():
    planes = torch.rand(2, 4, 8, 8, dtype=torch.float64, requires_grad=True)
    draws = torch.full((2, DIFF_AUGMENT_DRAWS), 0.5, dtype=torch.float64)
    draws[:, 2:] = torch.tensor([[1.0, 0.5, 9, 9], [0.5, 1.0, 9, 9]])  # nothing is cut out
    shifted = diff_augment(planes, 1, draws)
    torch.testing.assert_close(shifted[0, :, 1:], planes[0, :, :-1])
    torch.testing.assert_close(shifted[1, :, :, :-1], planes[1, :, :, 1:])
    assert not (shifted[0, :, 0].any() or shifted[1, :, :, -1].any())
    assert torch.autograd.gradgradcheck(
        lambda x: diff_augment(x, 1, draws).square(), planes, fast_mode=True
    )
