"""The pretrained example. timm imports torchvision, whose operators do not load beside a CPU-only torch."""

import torch

if torch.version.cuda is None:
    for name in ("nms", "qnms"):
        torch.library.define(
            f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        )

from examples.pretrained import ResNet as ResNet
