"""The `openvla` policy against upstream's code: stored results in CI, and the code itself in slow tests.

docs/guides/openvla.md says how to set those up. With SAPWOOD_TEST_OPENVLA_REWRITE=1 they rewrite the stored results.
"""

import hashlib
import json
import os
import re
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from control.tiny_openvla import (
    FRAMES,
    INSTRUCTIONS,
    OBSERVATIONS,
    openvla_policy,
    perturbed,
    settings_files,
    shapes_of,
    write_openvla,
)

from sapwood.control.policies.openvla import export, frames
from sapwood.control.policies.openvla.checkpoint import Checkpoint
from sapwood.control.policies.openvla.files import Header, ModelFiles

STORED = Path(__file__).with_name("openvla_upstream.json")
VARIANTS = ("openvla", "oft", "oft_rlinf")
slow = pytest.mark.slow


def variable(name):
    return os.environ.get(name := f"SAPWOOD_TEST_{name}") or pytest.skip(f"{name} is not set")


def upstream(variant, *arguments):
    source = variable("OPENVLA_SOURCE" if variant == "openvla" else "OPENVLA_OFT_SOURCE")
    fork = "" if variant == "openvla" else variable("OPENVLA_OFT_TRANSFORMERS")
    command = [variable("OPENVLA_PYTHON"), Path(__file__).with_name("openvla_reference.py"), source, *arguments]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": fork}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1], parse_float=lambda text: round(float(text), 6))


def upstream_actions(variant, folder, scratch, *adapter):
    np.savez(cases := scratch / "cases.npz", frames=FRAMES, instructions=INSTRUCTIONS)
    if variant == "oft_rlinf":
        return upstream(variant, "rlinf", folder, cases, variable("RLINF_SOURCE"))
    return upstream(variant, "act", folder, cases, *adapter)


def stored(key, fresh=None):
    results = json.loads(STORED.read_text())
    if fresh is not None and os.environ.get("SAPWOOD_TEST_OPENVLA_REWRITE"):
        results[key] = fresh
        lines = (f"{json.dumps(name)}:{json.dumps(x, separators=(',', ':'))}" for name, x in sorted(results.items()))
        STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return results[key]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_openvla(tmp_path_factory.mktemp("openvla"))


def assert_acts_as(policy, results):
    def column(name):
        return torch.tensor([result[name] for result in results])

    actions, _ = policy.predict_action_batch(OBSERVATIONS, temperature=0)
    assert torch.equal(31999 - actions[..., 7:14].flatten(1).long(), column("tokens"))
    torch.testing.assert_close(actions[..., :7], column("actions"), atol=1e-6, rtol=0)
    logprobs = policy.default_forward(OBSERVATIONS, actions).logprobs
    torch.testing.assert_close(logprobs, column("logprobs"), atol=5e-5, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_tokens_actions_and_logprobs_are_upstreams_stored_ones(folder, variant):
    assert_acts_as(policy := openvla_policy(folder, variant=variant), results := stored(variant))
    if variant != "oft_rlinf":
        grippers = [result["grippers"] for result in results]
        on_libero = openvla_policy(folder, variant=variant, gripper="binary_negated")
        assert on_libero.model is policy.model
        assert on_libero.predict_action_batch(OBSERVATIONS, temperature=0).actions[..., 6].tolist() == grippers


@slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_tiny_model_acts_as_in_upstreams_code(folder, tmp_path, variant):
    results = upstream_actions(variant, folder, tmp_path)
    assert_acts_as(openvla_policy(folder, variant=variant), results)
    assert [x["tokens"] for x in stored(variant, results)] == [x["tokens"] for x in results]


@slow
def test_so_does_one_with_all_256_patches(tmp_path):
    folder = write_openvla(tmp_path / "model", "libero", seed=1)
    assert_acts_as(openvla_policy(folder), upstream_actions("openvla", folder, tmp_path))


@slow
@pytest.mark.parametrize("variant", VARIANTS[:2])
def test_an_export_acts_in_upstreams_code_as_it_does_here(folder, tmp_path, variant, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 10**6)
    policy, out = perturbed(openvla_policy(folder, variant=variant)), tmp_path / "out"
    out.mkdir()
    policy.export(out)
    merged = upstream_actions(variant, out, tmp_path)
    assert [x["tokens"] for x in merged] != [x["tokens"] for x in stored(variant)]
    assert_acts_as(policy, merged)
    assert_acts_as(policy, upstream_actions(variant, folder, tmp_path, out / "lora_adapter"))


def in_short(shapes):
    """The distinct shapes of a block or layer, how often each occurs, and a hash of the whole list."""
    kinds = Counter(re.sub(r"\.\d+\.", ".N.", f"{name} {list(shape)}") for name, shape in shapes.items())
    listed = json.dumps(sorted((name, list(shape)) for name, shape in shapes.items()))
    return {"kinds": dict(sorted(kinds.items())), "sha256": hashlib.sha256(listed.encode()).hexdigest()}


@pytest.fixture
def published(tmp_path, monkeypatch):
    """The published settings, with headers in place of 15 GB of weights."""
    for file, fields in (settings_files("published", {"q01": [0] * 7, "q99": [1] * 7})).items():
        (tmp_path / file).write_text(json.dumps(fields))
    (tmp_path / "tokenizer.json").touch()
    headers = {name: Header(shape, "BF16") for name, shape in shapes_of("published").items()}
    monkeypatch.setattr(ModelFiles, "headers", lambda self: headers)
    return Checkpoint(str(tmp_path))


def test_at_the_published_size_the_parameters_are_upstreams_stored_ones(published):
    assert in_short(published.shapes()) == stored("shapes")


@slow
@pytest.mark.parametrize("variant", VARIANTS[:2])
def test_at_the_published_size_the_parameters_are_upstreams(published, variant):
    theirs = upstream(variant, "shapes")
    assert {name: list(shape) for name, shape in published.shapes().items()} == theirs
    assert stored("shapes", in_short(theirs)) == in_short(theirs)


def scene():
    """[1, 256, 256, 3]: shading, sharp edges and a little texture, as in a rendered frame."""
    y, x = np.mgrid[:256, :256]
    picture = np.stack([x * 3 // 4, y * 3 // 4, (x + y) // 3], 2) + np.random.default_rng(0).integers(
        9, size=(256, 256, 1)
    )
    picture[(x - 90) ** 2 + (y - 150) ** 2 < 1600], picture[30:70, 140:230] = (200, 40, 30), (20, 20, 25)
    return picture.astype(np.uint8)[None]


def our_frames():
    def resized(resize):
        return frames.FramePipeline(224, resize, True, None, None).resized(scene(), torch.device("cpu"))

    lanczos = frames.lanczos(torch.from_numpy(scene()).permute(0, 3, 1, 2), 224)
    found = {"cropped": resized("bicubic"), "lanczos": lanczos, "libero": resized("lanczos")}
    return {name: x.permute(0, 2, 3, 1).numpy() for name, x in found.items()}


def sampled(pictures):
    return {name: x[0, 3::31, 5::31].flatten().tolist() for name, x in pictures.items()}


def assert_frames_close(ours, theirs):
    """TensorFlow decodes JPEG with a faster and less exact transform than Pillow's."""
    cropped, lanczos, libero = (abs(np.int64(ours[name]) - theirs[name]) for name in ("cropped", "lanczos", "libero"))
    assert cropped.max() == 0
    assert lanczos.max() <= 1 and lanczos.mean() < 0.01
    assert libero.max() <= 12 and libero.mean() < 1.1


def test_frames_are_resized_and_cropped_as_in_upstreams_stored_ones():
    assert_frames_close(sampled(our_frames()), stored("frames"))


@slow
def test_frames_are_resized_and_cropped_as_in_upstreams_evaluation(tmp_path):
    np.savez(tmp_path / "given.npz", frames=scene())
    upstream("openvla", "frames", tmp_path / "given.npz", tmp_path / "found.npz")
    theirs = dict(np.load(tmp_path / "found.npz"))
    assert_frames_close(our_frames(), theirs)
    assert_frames_close(stored("frames", sampled(theirs)), sampled(theirs))
