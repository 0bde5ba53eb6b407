"""A stand-in for NVIDIA's Inception. Like the real pickle, its own loads only beside a checkout's torch_utils."""

import torch
from torch import nn


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(3 * 8 * 8, 16)

    def forward(self, images, return_features=False):
        assert images.dtype == torch.uint8 and return_features
        return self.project(nn.functional.adaptive_avg_pool2d(images / 16 - 8, 8).flatten(1))
