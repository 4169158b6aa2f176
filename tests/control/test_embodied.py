"""The token policy, the flow policy and the world model."""

import json

import PIL.Image
import pytest
import tiny
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file
from toys import toy

import sapwood
from sapwood.commands.export import export
from sapwood.config.choice import PolicyChoice
from sapwood.control.envs.spaces import encode_instruction
from sapwood.control.policies.base_policy import new_policy
from sapwood.control.policies.pretrained_policy import load_policy_on
from sapwood.runs.saved_model import SavedModel

PENDULUM = {"name": "gymnasium", "id": "Pendulum-v1"}
GRPO = ("loop.advantage=grpo", "loop.batch_size=4", "loop.group_size=4", "loop.epochs=1", "eval.max_tasks=16")


def weights(run):
    return load_file(SavedModel.find(run.folder).checkpoint / "policy.safetensors")


def assert_resumes_exactly(config_of, tmp_path, *overrides, **sections):
    whole = sapwood.train(config_of(*overrides, "loop.iterations=4", f"output_dir={tmp_path / 'whole'}", **sections))
    cut = sapwood.train(config_of(*overrides, f"output_dir={tmp_path / 'cut'}", **sections))
    torch.testing.assert_close(
        weights(sapwood.resume(cut.folder, ["loop.iterations=4"])), weights(whole), atol=0, rtol=0
    )
    return whole


def loaded(options, spaces):
    return load_policy_on(torch.device("cpu"), PolicyChoice.parse(options), spaces)


@pytest.fixture
def tokens(folder_of):
    model = str(folder_of("idefics3"))
    return {"name": "tokens", "model": model, "instruction": "Say it.", "image_size": 16, "chunk": 2, "bins": 3}


def test_the_token_policy_is_cloned_and_its_export_acts_in_plain_transformers(config_of, tokens, tmp_path):
    clone = ("control.expert_episodes=8", "loop.batch_size=8", "loop.epochs=8", "loop.learning_rate=1e-2")
    run = sapwood.train(
        config_of(*clone, "eval.max_tasks=8", env=toy("Match", sees="image", does="box"), policy=tokens)
    )
    assert run.evaluations()[0]["success"] < run.evaluations()[-1]["success"] == 1

    out = tmp_path / "out"
    assert "peft.PeftModel" in export(SavedModel.find(run.folder), out, merge=False)
    given = json.loads((out / "actions.json").read_text())
    model = PeftModel.from_pretrained(transformers.AutoModelForImageTextToText.from_pretrained(tokens["model"]), out)
    edge = {"longest_edge": given["image_size"]}
    processor = transformers.AutoProcessor.from_pretrained(tokens["model"], image_seq_len=1)
    for bit in (0, 1):
        image, text = (
            PIL.Image.new("RGB", (10, 12), (255 * bit,) * 3),
            f"user:{given['instruction']}<image></s>assistant:",
        )
        inputs = processor(
            text=text, images=image, size=edge, max_image_size=edge, do_image_splitting=False, return_tensors="pt"
        )
        assert model(**inputs).logits[0, -1, given["bins"]].argmax() == 2 * bit


@pytest.mark.parametrize("method", [GRPO, ("control.horizon=4",)], ids=["grpo", "ppo"])
def test_the_token_policys_ratio_is_one_and_it_resumes_exactly(config_of, tokens, tmp_path, method):
    env = toy("Match", sees="both", does="box")
    run = assert_resumes_exactly(config_of, tmp_path, *method, "eval.every_steps=0", env=env, policy=tokens)
    assert all(line["logprob_gap"] < 1e-4 and line["grad_norm"] > 0 for line in run.metrics())
    assert not any("vision" in name or "embed" in name for name in weights(run))


def test_the_token_policy_samples_bins_with_the_logprobs_that_it_scores(tokens):
    spaces = sapwood.Spaces({"image": (40, 56, 3)}, (0.0, -4.0), (1.0, 4.0))
    policy = loaded(tokens | {"chunk": 1}, spaces)
    seen = {"image": torch.from_numpy(tiny.picture(0)).expand(9, -1, -1, -1)}
    every = torch.cartesian_prod(torch.tensor([0, 0.5, 1]), torch.tensor([-4.0, 0, 4]))[:, None]
    scores = policy.default_forward(seen, every).logprobs
    assert scores.exp().sum().item() == pytest.approx(1)
    actions, logprobs = policy.predict_action_batch(seen, 1, torch.Generator().manual_seed(0))
    torch.testing.assert_close(logprobs, scores[(actions == every[:, 0]).all(2).nonzero()[:, 1]])


def test_the_token_policy_has_one_gradient_in_any_pieces_and_loads_only_its_own_kind(tokens, monkeypatch):
    spaces = sapwood.Spaces({"image": (40, 56, 3)}, (-1.0,), (1.0,))
    policy, gradients = loaded(tokens, spaces), []
    seen = {"image": torch.stack([torch.from_numpy(tiny.picture(seed)) for seed in range(4)])}
    for budget in (1536, 30):
        monkeypatch.setattr(policy.model, "token_budget", budget)
        total = policy.default_forward(seen, torch.tensor([-1.0, 0, 1, 1]).view(4, 1, 1).expand(4, 2, 1)).logprobs.sum()
        gradients.append(torch.autograd.grad(total, list(policy.adapter)))
    torch.testing.assert_close(*gradients)
    for change in ({"bins": 5}, {"image_size": None}):
        with pytest.raises(sapwood.InputError, match="image_size or bins"):
            loaded(tokens | change, spaces).load_state_dict(policy.state_dict())


def test_the_token_policy_sees_every_camera_and_each_rows_instruction(tokens):
    shapes, bounds = {"images.top": (40, 56, 3), "images.wrist": (40, 56, 3)}, ((-1.0,), (1.0,))
    told = sapwood.Spaces(shapes | {"instruction": (512,)}, *bounds)
    pictures = torch.stack([torch.from_numpy(tiny.picture(seed)) for seed in range(2)])
    seen = {"images.top": pictures[[0, 1, 0, 0]], "images.wrist": pictures[[0, 0, 1, 0]]}
    texts = torch.stack([torch.from_numpy(encode_instruction(text)) for text in ["Say it."] * 3 + ["Stop."]])
    fixed, policy = loaded(tokens, sapwood.Spaces(shapes, *bounds)), loaded(tokens | {"instruction": None}, told)
    scores = policy.default_forward(seen | {"instruction": texts}, torch.ones(4, 2, 1)).logprobs
    torch.testing.assert_close(scores[:3], fixed.default_forward(seen, torch.ones(4, 2, 1)).logprobs[:3])
    assert len(scores[:, 0].unique()) == 4
    with pytest.raises(sapwood.InputError, match=r"remove policy\.instruction"):
        loaded(tokens, told)

    footprint = new_policy(PolicyChoice.parse(tokens), fixed.spaces).footprint()
    assert footprint.trained_parameters == sum(x.numel() for x in fixed.parameters())
    assert footprint.frozen_bytes == 2 * fixed.model.module.num_parameters()


def test_the_flow_policys_logprob_is_the_density_of_its_path():
    choice = PolicyChoice.parse({"name": "flow", "chunk": 2, "steps": 3, "std": 0.4, "normalize": False})
    policy = new_policy(choice, sapwood.Spaces({"state": (5,)}, (-1,), (1,)))
    state = torch.randn(6, 5, generator=(generator := torch.Generator().manual_seed(0)))
    actions, sampled = policy.predict_action_batch({"state": state}, 1, generator)
    path, expected = [actions[..., column] for column in (1, 2, 3, 0)], 0
    for step in range(3):
        destination = policy.expert(torch.cat([state, torch.full((6, 1), step / 3), path[step]], dim=1))
        mean = path[step] + (destination - path[step]) / (1 - step / 3) / 3
        expected += torch.distributions.Normal(mean, 0.4).log_prob(path[step + 1]).sum(1)
    torch.testing.assert_close(sampled.sum(1), expected)
    torch.testing.assert_close(policy.default_forward({"state": state}, actions).logprobs, sampled)


def test_flow_matching_keeps_two_modes_apart():
    choice = PolicyChoice.parse({"name": "flow", "chunk": 1, "steps": 8, "std": 0.01, "normalize": False})
    policy = new_policy(choice, sapwood.Spaces({"state": (1,)}, (-1,), (1,)))
    seen, generator = {"state": torch.zeros(256, 1)}, torch.Generator().manual_seed(0)
    adam, shown = torch.optim.Adam(policy.parameters(), 3e-3), torch.tensor([-0.8, 0.8]).repeat(128)[:, None, None]
    for _ in range(500):
        adam.zero_grad()
        policy.imitate(seen, shown, generator).logprobs.mean().neg().backward()
        adam.step()
    drawn = policy.predict_action_batch(seen, 1, generator).actions[:, 0, 0]
    assert min((drawn > 0.5).sum(), (drawn < -0.5).sum()) > 90


@pytest.mark.parametrize("sees", ["box", "image"])
def test_the_flow_policy_learns_by_rl_and_its_export_plays(config_of, tmp_path, sees):
    more = ("loop.iterations=12", "loop.epochs=4", "loop.batch_size=8", "loop.learning_rate=1e-3")
    run = sapwood.train(config_of(*GRPO, *more, env=toy("Match", sees=sees, does="box"), policy="flow"))
    assert run.evaluations()[0]["success"] < run.evaluations()[-1]["success"] == 1
    assert max(line["logprob_gap"] or 0 for line in run.metrics()) < 1e-3
    if sees == "box":
        export(SavedModel.find(run.folder), tmp_path / "out", merge=False)
        actions = torch.export.load(tmp_path / "out/policy.pt2").module()(torch.tensor([[900.0], [901.0]]))
        assert (actions.shape, (actions[:, 0, 0] > 200).tolist()) == ((2, 4, 2), [False, True])


@pytest.mark.parametrize(
    ("policy", "sees", "does", "message"),
    [
        ("flow", "box", "discrete", "needs continuous"),
        ({"name": "tokens", "instruction": "Go."}, "box", "box", "Set env.pixels"),
        ({"name": "tokens", "instruction": "Go."}, "image", "discrete", "continuous and bounded"),
    ],
)
def test_a_policy_refuses_spaces_that_it_cannot_serve(config_of, policy, sees, does, message):
    with pytest.raises(sapwood.InputError, match=message):
        sapwood.train(config_of(env=toy("Match", sees=sees, does=does), policy=policy))


def test_a_policy_learns_from_imagined_steps_alone_and_is_evaluated_in_the_real_ones(config_of):
    control = {"horizon": 32, "world_model": {"every_steps": 100, "real_batch_size": 40, "updates": 200}}
    more = ("loop.iterations=8", "loop.learning_rate=3e-3", "loop.epochs=4", "eval.max_tasks=16")
    run = sapwood.train(config_of(*more, env=toy("Match", sees="discrete"), control=control))
    assert [(line["env_steps"], line["imagined_steps"]) for line in run.metrics()] == [(40, 0)] + [(0, 64)] * 7
    assert [line["episodes"] for line in run.metrics()] == [40] + [0] * 7
    assert run.evaluations()[0]["success"] < run.evaluations()[-1]["success"] == 1  # only the real one tells success


@pytest.mark.parametrize("policy", ["mlp", "flow"])
def test_a_run_with_a_world_model_resumes_exactly(config_of, tmp_path, policy):
    control = {"horizon": 16, "max_episode_steps": 20, "world_model": {"every_steps": 2, "updates": 20}}
    run = assert_resumes_exactly(config_of, tmp_path, env=PENDULUM, control=control, policy=policy)
    assert [line["model_error"] is not None for line in run.metrics()] == [False, False, True, False]


def test_the_world_model_learns_dynamics_rewards_and_endings(config_of, batches):
    control = {"world_model": {"every_steps": 100, "real_batch_size": 8, "updates": 300, "rollout_steps": 10}}
    _, imagined = batches(config_of("loop.advantage=grpo", "loop.group_size=4", control=control), 2)
    for trajectory in (episode.trajectory for episode in imagined):
        clock = trajectory.observations["state"][:, 0]
        assert clock.tolist() == pytest.approx(range(int(clock[0]), 3), abs=0.1)
        assert trajectory.rewards == pytest.approx([1] * len(clock), abs=0.05)
        assert trajectory.is_imagined and trajectory.final is None


def test_a_world_model_refuses_images(config_of):
    with pytest.raises(sapwood.InputError, match="predicts only a state"):
        sapwood.train(config_of(env=toy("Match", sees="image"), policy="cnn", control={"world_model": {}}))


def test_noise_moves_the_expert_and_is_not_recorded(config_of, batches, tmp_path):
    env, control = toy("Corridor", log=str(tmp_path / "log")), {"expert_episodes": 2, "expert_noise": 0.2}
    (shown,) = batches(config_of(env=env, control=control))
    assert {action for episode in shown for action in episode.trajectory.actions.flatten().tolist()} == {0.5}
    assert len(set((tmp_path / "log").read_text().splitlines())) == 6
