"""Runs in an environment with lerobot: records data sets in a folder, and saves what lerobot reads from each."""

import os
import sys
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import numpy as np
import torch
from lerobot.datasets.dataset_tools import split_dataset
from lerobot.datasets.lerobot_dataset import LeRobotDataset

CAMERAS = ("observation.images.image", "observation.images.wrist_image")
VECTORS = {"observation.state": 3, "action": 2}
FRAME = (64, 96, 3)


def record(folder, dtype):
    features = {name: {"dtype": dtype, "shape": FRAME, "names": ["height", "width", "channels"]} for name in CAMERAS}
    features |= {name: {"dtype": "float32", "shape": (size,), "names": None} for name, size in VECTORS.items()}
    data = LeRobotDataset.create(
        "test/set", 30, features, root=folder, use_videos=dtype == "video", video_backend="pyav"
    )
    random = np.random.default_rng(0)
    for length, task in (7, "open the drawer"), (12, "öffne die Tür"), (5, "open the drawer"):
        for _ in range(length):
            step = {name: random.integers(0, 256, FRAME, np.uint8) for name in CAMERAS}
            step |= {name: random.uniform(-1, 1, size).astype(np.float32) for name, size in VECTORS.items()}
            data.add_frame(step | {"task": task})
        data.save_episode(parallel_encoding=False)
    data.finalize()


def opened(folder):
    return LeRobotDataset("test/set", root=folder, video_backend="pyav")


def save_reading(folder):
    data = opened(folder)
    steps = [data[row] for row in range(len(data))]
    arrays = {name: torch.stack([step[name] for step in steps]) for name in (*CAMERAS, *VECTORS, "episode_index")}
    arrays |= {name: (arrays[name] * 255).round().byte().permute(0, 2, 3, 1) for name in CAMERAS}
    np.savez(folder.with_suffix(".npz"), task=[step["task"] for step in steps], **arrays)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    record(root / "images", "image")
    record(root / "videos", "video")
    split_dataset(opened(root / "videos"), {"split": [1, 2]}, root)
    for name in ("ours", "images", "videos", "split"):
        save_reading(root / name)
