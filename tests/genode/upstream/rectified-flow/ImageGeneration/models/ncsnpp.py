"""A stand-in with the interface of RectifiedFlow's network."""

import torch
from op import upfirdn2d  # noqa: F401
from torch import nn


class NCSNpp(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.frequency = nn.Parameter(torch.tensor(0.003), requires_grad=False)
        self.mix = nn.Conv2d(config.data.num_channels, config.data.num_channels, 3, padding=1)

    def forward(self, x, time):
        return torch.tanh(self.mix(x)) * torch.cos(self.frequency * time).view(-1, 1, 1, 1) - x
