"""A pretrained ResNet-18 as the encoder, with all but its last stage frozen. It needs `pip install timm`.

rollcast train YOUR_ENV --set policy.factory=examples/pretrained.py:ResNet
"""

import timm
import torch
from torch import nn


class ResNet(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.backbone = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=0)
        self.backbone.requires_grad_(False).layer4.requires_grad_(True)
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(self.backbone.pretrained_cfg[name])[:, None, None])

    def forward(self, images):  # [B, 3, H, W], from 0 to 1
        return self.backbone((images - self.mean) / self.std)
