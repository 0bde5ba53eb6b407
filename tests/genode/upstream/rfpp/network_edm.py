"""A stand-in with the interface of rfpp's networks."""

import torch
from torch import nn


class SongUNet(nn.Module):
    def __init__(self, label_dim, **_):
        super().__init__()
        self.mix = nn.Conv2d(3, 3, 3, padding=1)
        self.map_label = nn.Linear(label_dim, 768, bias=False) if label_dim else None

    def forward(self, x, time, class_labels):
        shift = 0 if self.map_label is None else 9 * self.map_label(class_labels)[:, :3, None, None]
        return torch.tanh(self.mix(x) + shift) * torch.cos(3 * time).view(-1, 1, 1, 1)


class DhariwalUNet(SongUNet):
    pass


class EDMPrecondVel(nn.Module):
    def __init__(self, model, use_fp16):
        super().__init__()
        self.model = model

    def forward(self, x, time, class_labels=None):
        return x - self.model(x, time, class_labels)
