"""MobileNetV1 with starting weights that suit a short run.

From timm's starting weights, its 27 layers without shortcuts take many epochs to begin learning.
Here the network starts close to a linear one. Its layers are unchanged.
"""

import torch
from timm.models import efficientnet
from torch import nn


def build(num_classes: int, width: float = 0.5) -> nn.Module:
    network = efficientnet._gen_mobilenet_v1("mobilenetv1_100", width, num_classes=num_classes)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.ones_(layer.bias)  # Most values then pass the ReLU.
        elif isinstance(layer, nn.Conv2d) and layer.groups > 1:
            nn.init.normal_(layer.weight, std=0.03)
            layer.weight.data[:, :, 1, 1] += 0.2  # Each pixel mostly keeps its own value.
    nn.init.zeros_(network.classifier.weight)
    return network.to(memory_format=torch.channels_last)
