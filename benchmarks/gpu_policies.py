"""Times the LIBERO starters at their published sizes, on random weights: python benchmarks/gpu_policies.py NAME...

A stand-in with LIBERO's spaces and no physics takes the simulator's place, so the times are the policy's alone.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from omegaconf import OmegaConf

import sapwood
from sapwood.algorithms.credit import assign_advantages
from sapwood.commands.launch import setup_of
from sapwood.commands.policy_fit import policy_fit
from sapwood.config.schema import Config
from sapwood.control.envs.spaces import INSTRUCTION_BYTES, encode_instruction

ROOT = Path(__file__).parents[1]
STARTERS = {"pi05": "pi05_libero", "pi0": "pi05_libero", "openvla": "openvla_libero", "oft": "openvla_oft_libero"}
PLACES = ("between the plate and the ramekin", "next to the cookie box", "in the top drawer of the wooden cabinet")
FRAME = (256, 256, 3)
STEPS, DECISIONS = 3, 8


class NoiseLibero(sapwood.BatchedEnv):
    """Frames are noise, and a seed determines the first. An episode ends after `DECISIONS`, and half succeed."""

    def open(self, count: int, renders: bool) -> None:
        shapes = {"images.image": FRAME, "images.wrist_image": FRAME, "state": (8,)}
        self.spaces = sapwood.Spaces(shapes | {"instruction": (INSTRUCTION_BYTES,)}, (-1.0,) * 7, (1.0,) * 7)
        self.count, self._random = count, np.random.default_rng(0)
        self._frames = torch.from_numpy(self._random.integers(256, size=(1024, *FRAME), dtype=np.uint8))
        self._states = torch.from_numpy(self._random.random((1024, 8), dtype=np.float32))
        texts = (f"pick up the black bowl {place} and place it on the plate" for place in PLACES)
        self._texts = torch.from_numpy(np.stack([encode_instruction(text) for text in texts]))
        self._shown, self._tasks, self._ticks = (torch.zeros(count, dtype=torch.long) for _ in range(3))

    def _observe(self) -> dict[str, torch.Tensor]:
        frames = {"images.image": self._frames[self._shown], "images.wrist_image": self._frames[-self._shown]}
        return frames | {"state": self._states[self._shown], "instruction": self._texts[self._tasks]}

    def reset(self, seeds):
        for row, seed in seeds.items():
            self._shown[row], self._tasks[row], self._ticks[row] = seed % 1024, seed % len(PLACES), 0
        return self._observe()

    def step(self, actions, lengths):
        self._shown, self._ticks = torch.from_numpy(self._random.permutation(1024)[: self.count]), self._ticks + 1
        is_over = self._ticks >= DECISIONS
        success = is_over & (self._shown % 2 == 0)
        return sapwood.Steps(
            self._observe(), success.float(), torch.tensor(lengths), is_over, is_over, success, success
        )


def write_model(name: str, folder: Path, is_tiny: bool, device: str) -> None:
    sys.path.insert(0, str(ROOT / "tests" / "control"))
    import tiny_openvla
    import tiny_pi

    if name in ("pi0", "pi05"):
        size, dtype = (tiny_pi.TINY, torch.float32) if is_tiny else (tiny_pi.PUBLISHED, torch.bfloat16)
        tiny_pi.write_pi(folder, name, size, dtype=dtype, device=device, empty_cameras=1)
    else:
        tiny_openvla.write_openvla(folder, "tiny" if is_tiny else "published", device=device)


def config_of(name: str, folder: Path, overrides: list[str]) -> Config:
    """The starter, with short episodes and few of them. Its rows in a pass are unchanged."""
    fields = OmegaConf.to_container(OmegaConf.load(ROOT / "configs" / "control" / f"{STARTERS[name]}.yaml"))
    fields["env"] = {"name": f"{__file__}:NoiseLibero"}
    fields["policy"] |= {"model": str(folder)} | ({"name": name} if name == "pi0" else {})
    groups = fields["control"]["num_envs"] // fields["loop"].get("group_size", 1)
    fields["loop"] |= {"batch_size": groups, "num_substeps": 2}
    return sapwood.load_config(fields, overrides)


async def measure(config: Config) -> dict[str, float]:
    """Of the last step, apart from the peaks and the gaps, which are over all."""
    setup, loop, is_cuda, gaps = setup_of(config), config.loop, torch.cuda.is_available(), []
    collector, learner = await setup.open(), setup.new_learner()
    if is_cuda:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    for step in range(1, STEPS + 1):
        began = time.perf_counter()
        groups = await collector.collect(learner.snapshot(for_update=True), step, 0)
        sampled = time.perf_counter()
        groups = assign_advantages(learner.add_reference_and_values(groups, step), loop, loop.beta_kl)
        metrics = learner.update(groups, step, loop.learning_rate, loop.beta_kl)
        updated = time.perf_counter()
        gaps.append((metrics["logprob_gap"], metrics["logprob_gap_mean"]))
        print(f"step {step}: {sampled - began:.2f} s and {updated - sampled:.2f} s, {metrics}", file=sys.stderr)
    episodes = [episode for group in groups for episode in group]
    trained = [episode for episode in episodes if loop.has_critic or any(episode.advantages)]
    return {
        "sampled": DECISIONS * len(episodes) / (sampled - began),
        "trained": DECISIONS * len(trained) / (updated - sampled),
        "peak": torch.cuda.max_memory_reserved() / 1e9 if is_cuda else 0.0,
        "gap": max(gap for gap, _ in gaps),
        "mean_gap": max(mean for _, mean in gaps),
    }


def row(name: str, config: Config) -> str:
    fit, found = policy_fit(config, 80 * 10**9), asyncio.run(measure(config))
    return (
        f"| {name} | {fit.footprint.trained_parameters / 1e6:.0f}M | {found['sampled']:.0f} | {found['trained']:.0f} "
        f"| {found['peak']:.1f} | {fit.needed / 1e9:.1f} | {found['mean_gap']:.2g}, {found['gap']:.2g} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=STARTERS)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides of each starter")
    parser.add_argument("--tiny", action="store_true", help="tiny models, which need no GPU")
    options = parser.parse_args()
    if not (options.tiny or torch.cuda.is_available()):
        sys.exit("This needs a CUDA device, and torch finds none. `--tiny` tries the script without one.")
    print("| policy | trained | sampled a second | trained a second | peak GB | planned GB | gap: mean, most |")
    print("|---" * 7 + "|")
    for policy in options.names:
        with tempfile.TemporaryDirectory() as scratch:
            write_model(policy, Path(scratch), options.tiny, "cuda" if torch.cuda.is_available() else "cpu")
            print(row(policy, config_of(policy, Path(scratch), options.set)), flush=True)
