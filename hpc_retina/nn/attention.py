"""Efficient channel attention (Wang et al. 2020)."""

from torch import Tensor, nn


class ChannelAttention(nn.Module):
    """Each channel is gated by its own mean and its neighbours'."""

    def __init__(self, kernel: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(1, 1, kernel, padding=kernel // 2)

    def forward(self, features: Tensor) -> Tensor:
        gates: Tensor = self.conv(features.mean((2, 3))[:, None]).sigmoid()
        return features * gates[:, 0, :, None, None]
