"""From a camera's frames to the towers' pixels, by the steps of OpenVLA's processor and of its evaluation scripts."""

import io
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray
from torch import Tensor

from sapwood.engine.tree.tensors import to_device

Resize = Literal["bicubic", "lanczos"]
CROP_AREA = 0.9
JPEG_QUALITY = 95


@dataclass(frozen=True)
class FramePipeline:
    size: int
    resize: Resize
    center_crop: bool
    means: Tensor
    stds: Tensor
    """[towers, 3]"""

    def pixels(self, frames: NDArray[np.uint8], device: torch.device) -> Tensor:
        """frames [rows, height, width, 3] to [towers, rows, 3, size, size]"""
        means, stds = (to_device(x.numpy(), device)[:, None, :, None, None] for x in (self.means, self.stds))
        return (self.resized(frames, device).float() / 255 - means) / stds

    def resized(self, frames: NDArray[np.uint8], device: torch.device) -> Tensor:
        """To uint8 [rows, 3, size, size]. The crop resizes too, and then leaves the processor nothing to do."""
        if self.resize == "lanczos":
            frames = np.stack([_through_jpeg(frame) for frame in frames])
        elif not self.center_crop:
            shape, bicubic = (self.size, self.size), PIL.Image.Resampling.BICUBIC
            frames = np.stack([np.asarray(PIL.Image.fromarray(frame).resize(shape, bicubic)) for frame in frames])
        images = to_device(frames, device).permute(0, 3, 1, 2)
        if self.resize == "lanczos":
            images = lanczos(images, self.size)
        return center_crop(images, self.size) if self.center_crop else images


def _through_jpeg(frame: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """The training data was stored as JPEG, so upstream's evaluation gives its frames the same artefacts."""
    PIL.Image.fromarray(frame).save(file := io.BytesIO(), "JPEG", quality=JPEG_QUALITY, subsampling="4:2:0")
    return np.asarray(PIL.Image.open(file))


def lanczos(images: Tensor, size: int) -> Tensor:
    """uint8 [..., height, width], as TensorFlow's antialiased `lanczos3`. Pillow's would round between the two axes."""
    down, across = (to_device(_lanczos_weights(length, size), images.device) for length in images.shape[-2:])
    return (down @ images.float() @ across.T).round().clamp(0, 255).byte()


@lru_cache
def _lanczos_weights(length: int, size: int) -> NDArray[np.float32]:
    """[size, length]"""
    scale = length / size
    distances = (np.arange(length) + 0.5 - (np.arange(size)[:, None] + 0.5) * scale) / max(scale, 1)
    weights = np.sinc(distances) * np.sinc(distances / 3) * (abs(distances) < 3)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def center_crop(images: Tensor, size: int) -> Tensor:
    """uint8 [..., height, width], as TensorFlow's bilinear `crop_and_resize`, whose fp32 steps decide the rounding."""
    side, x = np.sqrt(np.float32(CROP_AREA)), images.float() * (1 / 255)
    start = (np.float32(1) - side) / np.float32(2)
    for dim in (-1, -2):
        last = np.float32(x.shape[dim] - 1)
        places = start * last + np.arange(size, dtype=np.float32) * (
            (start + side - start) * last / np.float32(size - 1)
        )
        before, after = (x.index_select(dim, to_device(f(places).astype(int), x.device)) for f in (np.floor, np.ceil))
        share = to_device(places - np.floor(places), x.device)
        x = before + (after - before) * (share if dim == -1 else share[:, None])
    return (x.clamp(0, 1) * 255.5).byte()
