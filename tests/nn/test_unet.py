import pytest
import torch

from hpc_retina.nn.unet import ConvBlock, UNet


@pytest.mark.parametrize("shape", [(16, 16), (17, 30), (3, 5)])
def test_the_output_has_the_size_of_the_input(shape):
    assert UNet(3, 2, [4, 6, 8]).eval()(torch.randn(1, 3, *shape)).shape == (1, 2, *shape)


def test_folding_batch_norm_into_the_filters_changes_nothing():
    torch.manual_seed(0)
    block, planes = ConvBlock(3, 5), torch.randn(4, 3, 64, 64) * 3 + 1
    block.norm.momentum = 1.0
    for weight in block.norm.parameters():
        weight.data.uniform_(0.5, 1.5)
    in_training = block(planes)
    torch.testing.assert_close(block.eval()(planes), in_training, atol=1e-3, rtol=1e-3)
