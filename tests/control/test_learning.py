"""Policies learn, resume and leave Sapwood."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from servers import SAPWOOD
from toys import HERE, toy

import sapwood
from sapwood.commands.export import export
from sapwood.config.choice import PolicyChoice
from sapwood.control.policies.base_policy import new_policy
from sapwood.control.policies.features import RunningMoments
from sapwood.runs.saved_model import SavedModel

CARTPOLE = {"name": "gymnasium", "id": "CartPole-v1"}
QUICK = ("loop.iterations=8", "loop.learning_rate=3e-3", "loop.epochs=4", "eval.max_tasks=16")


def weights(run):
    return load_file(SavedModel.find(run.folder).checkpoint / "policy.safetensors")


@pytest.mark.parametrize(
    ("sees", "does", "policy"),
    [("box", "discrete", "mlp"), ("discrete", "several", "mlp"), ("image", "box", "cnn"), ("both", "binary", "cnn")],
)
def test_ppo_learns_in_every_kind_of_space_and_the_export_plays_as_well(config_of, tmp_path, sees, does, policy):
    config = config_of(*QUICK, "control.horizon=32", env=toy("Match", sees=sees, does=does), policy=policy)
    run = sapwood.train(config)
    assert run.evaluations()[-1]["success"] == 1
    assert max(line["logprob_gap"] for line in run.metrics()) < 1e-4

    export(SavedModel.find(run.folder), tmp_path / "out", merge=False)
    program = torch.export.load(tmp_path / "out/policy.pt2").module()
    env = sapwood.get_env_cls(f"{HERE}:Match")(sees, does)
    for seed in range(6):
        seen, _ = env.reset(seed=seed)
        parts = (
            [seen["joints"], seen["camera"]]
            if sees == "both"
            else [np.eye(2, dtype="f")[seen] if sees == "discrete" else seen]
        )
        (action,) = program(*(torch.from_numpy(part)[None] for part in parts)).numpy()
        assert env.step(action.reshape(env.action_space.shape).astype(env.action_space.dtype))[1] == 1


def test_grpo_learns_from_success_with_a_kl_term(config_of):
    grpo = ("loop.advantage=grpo", "loop.batch_size=8", "control.reward=success", "loop.beta_kl=0.01")
    run = sapwood.train(config_of(*QUICK, *grpo, "loop.kl_mode=loss", env=toy("Match", sees="discrete")))
    assert run.evaluations()[-1]["success"] == 1
    assert run.metrics()[0]["kl"] == 0 < run.metrics()[-1]["kl"]


def test_the_distributions_agree_with_torchs():
    state = {"state": torch.randn(5, 3, generator=torch.Generator().manual_seed(0))}
    choice = PolicyChoice.parse({"chunk": 2, "std": 0.5, "normalize": False})
    policy = new_policy(choice, sapwood.Spaces({"state": (3,)}, (-1, -1), (1, 1)))
    actions, sampled = policy.predict_action_batch(state)
    normal = torch.distributions.Normal(policy.predict_action_batch(state, 0).actions, 0.5)
    torch.testing.assert_close(sampled, normal.log_prob(actions).sum(-1))
    torch.testing.assert_close(policy.default_forward(state, actions).entropy, normal.entropy().sum(-1))

    policy = new_policy(PolicyChoice.parse({}), sapwood.Spaces({"state": (3,)}, (0, 1), (2, 2), is_discrete=True))
    policy.actor.bias_2.data = torch.tensor([1.0, 2, 5, 1, 3, 99]).log()
    actions, sampled = policy.predict_action_batch({"state": torch.zeros(8000, 3)}, 1, torch.Generator().manual_seed(0))
    assert (actions[:, 0] == 2).float().mean(0).tolist() == pytest.approx([5 / 8, 3 / 4], abs=0.02)
    assert (actions[:, 0, 1].max(), sampled.max().exp().item()) == (2, pytest.approx(5 / 8 * 3 / 4))


def test_running_moments_are_those_of_all_the_rows():
    rows, moments = torch.randn(50, 3, generator=torch.Generator().manual_seed(0)) * 7 + 100, RunningMoments((3,))
    for part in rows.split([1, 30, 19]):
        moments.add(part)
    torch.testing.assert_close((moments.mean, moments.variance), (rows.mean(0), rows.var(0, correction=0)))


@pytest.mark.parametrize("env", [CARTPOLE, {"name": "gymnasium", "id": "Hopper-v5"}])
def test_resuming_is_exact_in_mid_episode_and_evaluating_changes_nothing(config_of, tmp_path, env):
    settings = ("control.horizon=7", "loop.beta_kl=0.1", "eval.every_steps=0")
    whole = sapwood.train(config_of(*settings, "loop.iterations=6", env=env))
    sapwood.train(config_of(*settings, f"output_dir={tmp_path / 'cut'}", env=env))
    sapwood.resume(tmp_path / "cut", ["loop.iterations=3"])
    resumed = sapwood.resume(tmp_path / "cut", ["loop.iterations=6", "eval.every_steps=1"])
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)
    assert [line["reward"] for line in resumed.metrics()] == [line["reward"] for line in whole.metrics()]
    assert weights(whole)["moments.count"] == 6 * 2 * 7


@pytest.fixture
def demonstrations(tmp_path):
    def write(**changes):
        bits = np.arange(40) % 2
        arrays = {"observations": 900.0 + bits[:, None], "actions": 5 + bits, "episode": np.arange(40) // 10} | changes
        np.savez(tmp_path / "shown.npz", **{name: x for name, x in arrays.items() if x is not None})
        return f"control.demonstrations={tmp_path / 'shown.npz'}"

    return write


def test_a_cloned_policy_is_where_the_next_run_starts(config_of, demonstrations, tmp_path):
    cloned = sapwood.train(config_of(*QUICK, demonstrations(), env=toy("Match")))
    assert cloned.evaluations()[-1]["success"] == 1
    after = (f"model.init_from={cloned.folder}", f"output_dir={tmp_path / 'next'}")
    with pytest.raises(sapwood.InputError, match="holds another policy"):
        sapwood.train(config_of(*after, "policy.hidden=[8]", env=toy("Match")))
    with pytest.raises(sapwood.InputError, match=r"was trained on state \[1\]"):
        sapwood.train(config_of(*after))
    with pytest.raises(sapwood.InputError, match="holds an action policy"):
        sapwood.train(config_of(*after, env="arithmetic"))
    run = sapwood.train(config_of(*after, env=toy("Match")))
    assert run.evaluations()[0]["success"] == 1
    assert torch.equal(weights(run)["moments.mean"], weights(cloned)["moments.mean"])


def test_cloning_resumes_at_an_evaluation_though_it_logs_no_episode(config_of, demonstrations):
    run = sapwood.train(config_of(demonstrations(), "loop.iterations=6", "eval.every_steps=0", env=toy("Match")))
    assert len(sapwood.resume(run.folder, ["eval.every_steps=6"]).evaluations()) == 1


def test_a_demonstration_begins_a_chunk_at_every_step_and_none_crosses_its_end(config_of, batches, demonstrations):
    shown = demonstrations(observations=np.zeros((4, 2)), actions=[0.1, 0.2, 9, 0.4], episode=list("aaab"))
    (episodes,) = batches(config_of(shown, "policy.chunk=2"))
    trajectory = min(episodes, key=lambda episode: episode.task).trajectory
    assert trajectory.actions[trajectory.taken][:, 0].tolist() == pytest.approx([0.1, 0.2, 0.2, 2, 2])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"episode": None}, "has no array episode"),
        ({"observations": np.zeros((40, 2))}, r"state must have the shape \(40, 1\)"),
        ({"actions": np.zeros(40)}, "whole numbers from"),
        ({"actions": np.full(40, np.nan)}, "only finite numbers"),
        ({"actions": np.array([{}] * 40)}, "plain arrays"),
    ],
)
def test_bad_demonstrations_are_refused(config_of, demonstrations, changes, message):
    with pytest.raises(sapwood.InputError, match=message):
        sapwood.train(config_of(demonstrations(**changes), env=toy("Match")))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["sampling.top_k=5"], "sampling would be ignored"),
        (["model.lora_rank=4"], "model.lora_rank would be ignored"),
        (["env=arithmetic", "policy.chunk=2"], "policy would be ignored"),
        (["env=arithmetic", "control.reward=success"], "control would be ignored"),
        (["loop.advantage=grpo", "control.horizon=8"], "needs an advantage with a critic"),
        (["loop.loss=gspo"], "gspo needs each episode"),
        (["loop.beta_kl=0.1", "loop.kl_target=1"], "need whole episodes"),
        (["policy.hiden=[4]"], "Did you mean policy.hidden"),
        (["env.id=CartPole-v1", "policy.std=0.5"], "the actions are discrete"),
        (["policy.name=cnn"], "Set env.pixels"),
        (["env.id=CartPole-v1", "control.expert_episodes=2"], "has no scripted expert"),
        (["env.id=CartPol-v1"], "Did you mean: `CartPole`"),
        ([f"policy.name={HERE}:Table"], "gives no values"),
    ],
)
def test_a_wrong_config_is_refused(config_of, tmp_path, overrides, message):
    overrides = ["env.name=arithmetic" if override == "env=arithmetic" else override for override in overrides]
    with pytest.raises(sapwood.InputError, match=message):
        sapwood.train(config_of(*overrides))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_commands_train_score_and_export_a_policy_that_runs_without_sapwood(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    config = HERE.parents[1] / "configs/control/cartpole.yaml"
    assert "sapwood export run policy" in run(*SAPWOOD, "train", config, "loop.iterations=5", "output_dir=run").stdout
    assert "SmolLM" not in (tmp_path / "run/config.yaml").read_text()
    before, after = sapwood.OfflineEvaluator(tmp_path / "run").evaluate()
    assert after["reward_mean"] > max(100, before["reward_mean"])
    assert "torch.export.load" in run(*SAPWOOD, "export", "run", "out").stdout
    chat = run(*SAPWOOD, "chat", "run")
    assert (chat.returncode, "holds an action policy" in chat.stderr) == (2, True)
    script = """
import sys; sys.modules["sapwood"] = None
import gymnasium, torch
policy, env, total = torch.export.load("out/policy.pt2").module(), gymnasium.make("CartPole-v1"), 0
seen, done = env.reset(seed=0)[0], False
while not done:
    seen, reward, *ends, _ = env.step(policy(torch.from_numpy(seen)[None])[0].numpy())
    total, done = total + reward, any(ends)
print(total)
"""
    assert float(run(sys.executable, "-c", script).stdout) > 100
