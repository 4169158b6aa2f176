"""Short runs of a pretrained model, which the first use downloads."""

import os
from pathlib import Path

import pytest
import tiny
import torch

from sapwood import Model, TrainingClient, load_config, train

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_engine_equals_transformers_and_its_sampler_agrees_with_its_trainer(tmp_path, device):
    client = tiny.perturb(TrainingClient(Model(tiny.REAL_MODEL, device=device, dtype="float32")), 0.003)
    sampler = client.save_weights_and_get_sampling_client()
    prompt = client.model.tokenizer.encode("The capital of France is")
    plain = tiny.plain_model(client, tmp_path)
    assert tiny.sample(sampler, prompt, temperature=0)[0].tokens == tiny.plain_greedy(plain, prompt, 8)

    for params in ({}, {"temperature": 0.7, "top_k": 20}, {"temperature": 1.2, "top_p": 0.9, "regex": " [A-Za-z ]+"}):
        samples = tiny.sample(sampler, prompt, 3, **params)
        data = [tiny.sample_datum(prompt, sample, params.get("temperature", 1.0)) for sample in samples]
        recorded = [torch.tensor(sample.logprobs) for sample in samples]
        torch.testing.assert_close(client.forward(data).logprobs, recorded, atol=1e-3, rtol=0)
        torch.testing.assert_close(tiny.plain_logprobs(plain, data[0]), recorded[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_rounding_in_bf16_is_not_mistaken_for_a_model_that_cannot_share(device):
    assert Model(tiny.REAL_MODEL, device=device, dtype="bfloat16").backend.name != "padded"


def test_the_quickstart_config_trains(tmp_path):
    short = ["loop.iterations=3", "eval.max_tasks=8", "model.device=cpu", "sampling={temperature: 0.9, top_k: 40}"]
    run = train(load_config(ROOT / "configs/rl/first_run.yaml", [*short, f"output_dir={tmp_path}"]))
    assert [line["updates"] for line in run.metrics()] == [1, 1, 1]
    assert max(line["logprob_gap"] for line in run.metrics()) < 1e-3
    assert [row["global_step"] for row in run.evaluations()] == [0, 3]


@pytest.mark.slow
def test_a_real_csv_trains_with_nothing_but_a_config(tmp_path):
    data = Path(os.environ.get("SAPWOOD_TEST_DATA", "absent"), "heart.csv")
    if not data.exists():
        pytest.skip("SAPWOOD_TEST_DATA doesn't name a folder with heart.csv")
    env = {
        "name": "dataset",
        "path": data,
        "system": "Does this patient have heart disease? Reply 1 for yes or 0 for no.",
        "prompt": "Age {age}, chest pain type {cp}, top heart rate {thalach}, vessels {ca}, thallium scan {thal}",
        "answer": "{target}",
        "choices": [0, 1],
    }
    sections = {"loop": {"iterations": 2, "group_size": 16}, "eval": {"max_tasks": 8}, "model": {"device": "cpu"}}
    run = train({"env": env, "output_dir": tmp_path, **sections})
    assert {episode["calls"][0]["text"] for episode in run.rollouts.read(1, "train")} <= {"0", "1"}
    assert max(line["logprob_gap"] for line in run.metrics() if line["updates"]) < 1e-3
