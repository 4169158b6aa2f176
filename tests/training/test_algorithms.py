"""Each algorithm and option, through the whole loop on a tiny model."""

import json
import shutil

import pytest
import tiny
import torch

from sapwood import InputError, LoopConfig, Model, OfflineEvaluator, TrainingClient, load_config, resume, train
from sapwood.training.step import kl_coefficient

SAMPLED = ("eval={temperature: 1, samples: 32}", "loop={iterations: 12, learning_rate: 3e-3, num_substeps: 2}")


def weights(run, step):
    return (run.checkpoints_folder / f"step_{step:06d}/adapter_model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "loop",
    [
        "{advantage: {name: grpo, scale_by_std: true}, loss: {clip_high_threshold: 1.3, dual_clip: 3}, max_refills: 2}",
        "{advantage: rloo, aggregation: constant_length}",
        "{advantage: reinforce++, entropy_coef: 0.01}",
        "{advantage: raw, loss: importance_sampling}",
        "{advantage: gae, normalize_advantages: true}",
        "{loss: cispo}",
        "{loss: gspo, aggregation: sequence_mean}",
        "{loss: dro}",
    ],
)
def test_each_algorithm_learns_a_toy_task(config_of, loop):
    before, *_, after = train(config_of(*SAMPLED, f"loop={loop}")).evaluations()
    assert before["correct"] < 0.3 < 0.75 < after["correct"]


def test_clipping_is_counted_once_the_weights_have_moved(config_of):
    def fractions(*overrides):
        return [
            line.get("clip_fraction", 0) for line in train(config_of("loop.learning_rate=0.02", *overrides)).metrics()
        ]

    assert not any(fractions())
    assert 0 < max(fractions("loop.epochs=3", f"output_dir={config_of().output_dir}2")) < 1


def test_the_value_head_trains_under_lora_and_survives_save_and_load(config_of, folder_of, tmp_path):
    settings = (*SAMPLED, "loop={advantage: gae, beta_kl: 0.01, kl_target: 0.5}", "checkpoint.every_steps=4")
    run = train(config_of(*settings))
    client = TrainingClient(Model(folder_of("llama"), device="cpu"), lora_rank=4, value_head=True)
    prompt = client.model.tokenizer.encode("user:Question 1?</s>assistant:")
    data = [tiny.Datum(prompt, [0], positions=[len(prompt) - 1])]
    assert client.forward(data).values[0].item() == 0
    client.load_state(run.checkpoints_folder / "step_000012")
    assert client.forward(data).values[0].item() == pytest.approx(run.metrics()[-1]["reward"], abs=0.35)

    expected = weights(run, 12), [line["beta_kl"] for line in run.metrics()]
    shutil.rmtree(run.checkpoints_folder / "step_000012")
    assert (weights(resume(run.folder), 12), [line["beta_kl"] for line in run.metrics()]) == expected
    assert len(set(expected[1])) > 5


def test_the_kl_coefficient_moves_towards_its_target():
    config = LoopConfig(beta_kl=0.1, kl_target=2)
    after = [kl_coefficient(config, {"beta_kl": 1.0, "kl": kl}) for kl in (0, 1.8, 2, 50, None)]
    assert after == pytest.approx([0.9, 0.95, 1, 1.1, 1])
    assert kl_coefficient(config, None) == 0.1


def test_dynamic_sampling_refills_a_batch_up_to_its_bound(config_of):
    run = train(config_of("loop={max_refills: 3, group_size: 2, iterations: 8, learning_rate: 1e-6}"))
    drawn = []
    for step in range(1, 9):
        episodes = run.rollouts.read(step, "train")
        kept = [episode for episode in episodes if not episode["masked"]]
        assert all(abs(episode["advantage"]) == 0.5 for episode in kept)
        assert len(kept) == 4 or (len(kept) < 4 and len(episodes) == 16)
        drawn.append(len(episodes))
    assert 4 < max(drawn) <= 16


def test_cut_off_samples_can_be_masked(config_of, caplog):
    lines = train(config_of("env.choices=null", "sampling.max_new_tokens=1", "loop.mask_cut_off=true")).metrics()
    assert [line["episodes_masked"] for line in lines] == [round(12 * line["cut_off"]) for line in lines]
    assert "every episode was masked" in caplog.text


def test_the_best_checkpoint_is_saved_and_outlives_pruning(config_of):
    keep = "checkpoint={keep_best: true, keep_last: 1, every_steps: 5}"
    run = train(config_of(*SAMPLED, keep, "eval={every_steps: 1, temperature: 0, samples: 1}"))
    scores = [row["reward_mean"] for row in run.evaluations()[1:]]
    best = scores.index(max(scores)) + 1
    assert best < 10
    assert sorted(path.name for path in run.checkpoints_folder.iterdir()) == [f"step_{best:06d}", "step_000012"]


@pytest.fixture
def chats(tmp_path):
    def chat(i):
        turns = [f"Question {i}?", "no", "Sure?", "cat"]
        return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]}

    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(chat(i)) + "\n" for i in range(20)))
    return tmp_path / "chats.jsonl"


def warm_start(chats, folder, *overrides):
    model = {"name": str(folder), "lora_rank": 4, "device": "cpu"}
    config = {"env": {"name": "supervised", "path": chats}, "model": model, "output_dir": chats.parent / "warm"}
    return train(load_config(config, ["loop={iterations: 15, learning_rate: 1e-2, batch_size: 2}", *overrides]))


def test_supervised_loss_is_cross_entropy_on_the_assistants_turns_alone(chats, folder_of):
    run = warm_start(chats, folder_of("llama"), "loop={iterations: 1, batch_size: 1}")
    tokenizer = tiny.make_tokenizer()
    question = run.rollouts.read(1, "train")[0]["calls"][0]["messages"][0]["content"]
    tokens = tokenizer.encode(f"user:{question}</s>assistant:no</s>user:Sure?</s>assistant:cat</s>")
    replies = [tokens.index(tokenizer.convert_tokens_to_ids(word)) + n for word in ("no", "cat") for n in (0, 1)]
    labels = [token if i in replies else -100 for i, token in enumerate(tokens)]
    plain = tiny.transformers.AutoModelForCausalLM.from_pretrained(folder_of("llama"))
    expected = plain(torch.tensor([tokens]), labels=torch.tensor([labels])).loss.item()
    assert (run.metrics()[0]["loss"], run.metrics()[0]["reward"]) == pytest.approx((expected, -expected), abs=1e-4)


def test_a_run_starts_from_a_warm_start_which_stays_its_reference(chats, folder_of, config_of, tmp_path):
    warm = warm_start(chats, folder_of("llama"))
    assert warm.evaluations()[-1]["reward_mean"] > warm.evaluations()[0]["reward_mean"] + 1

    settings = (
        f"model.init_from={warm.folder}",
        "loop={beta_kl: 0.1, learning_rate: 1e-4, advantage: raw}",
        SAMPLED[0],
    )
    whole = train(config_of(*settings, f"output_dir={tmp_path}/whole"))
    assert whole.evaluations()[0]["correct"] > 0.7
    assert 0 < abs(whole.metrics()[-1]["kl"]) < 0.05

    with pytest.raises(InputError, match="has lora_rank 4"):
        train(config_of(*settings, "model.lora_rank=8"))
    run = train(config_of(*settings, "loop.iterations=1"))
    shutil.rmtree(warm.folder)
    assert weights(resume(run.folder, ["loop.iterations=3"]), 3) == weights(whole, 3)
    assert OfflineEvaluator(run.folder).evaluate()[0]["correct"] == whole.evaluations()[0]["correct"]


def test_faulty_supervised_input_is_refused(chats, folder_of):
    with pytest.raises(InputError, match=r"sets loop\.advantage"):
        warm_start(chats, folder_of("llama"), "loop.loss=ppo")
    with pytest.raises(InputError, match="beta_kl would be ignored"):
        warm_start(chats, folder_of("llama"), "loop.beta_kl=0.1")
    chats.write_text(chats.read_text() + json.dumps({"messages": [{"role": "user", "content": "Hi"}]}))
    with pytest.raises(InputError, match="line 21: messages must end with an assistant's turn"):
        warm_start(chats, folder_of("llama"))


def test_metrics_reach_tensorboard_and_wandb(config_of, tmp_path, monkeypatch):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb_home"))
    try:
        run = train(config_of("log={tensorboard: true, wandb_project: trial}"))
    finally:
        wandb.teardown()
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    rewards = [line["reward"] for line in run.metrics()]
    assert [event.value for event in events.Scalars("train/reward")] == pytest.approx(rewards)
    assert [event.step for event in events.Scalars("eval/correct")] == [0, 3]
    (record,) = run.folder.glob("wandb/offline-run-*/*.wandb")
    assert b"train/reward" in record.read_bytes()
    assert b"eval/correct" in record.read_bytes()
