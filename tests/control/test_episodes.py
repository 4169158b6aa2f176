"""How episodes start, end and are credited."""

import psutil
import pytest
import torch
import toys
from PIL import Image
from toys import HERE, toy

import sapwood
from sapwood.commands.launch import setup_of

PLAIN = ("loop.normalize_advantages=false", "control.scale_rewards=false", "loop.advantage.gamma=0.9")
GRPO = ("loop.advantage=grpo", "loop.group_size=4")


def table(**options):
    return {"name": f"{HERE}:Table", **options}


@pytest.mark.parametrize(("ending", "advantage"), [("truncated", 3.5), ("terminated", -1)])
def test_a_time_limit_is_bootstrapped_from_the_final_observation_and_a_true_end_is_not(
    config_of, batches, ending, advantage
):
    """r = 1 and V(s) = 2. The final observation is worth 5, and the one after the reset 100."""
    env, policy = toy("Corridor", length=2, ending=ending), table(values=[100, 2, 5])
    (episodes,) = batches(config_of(*PLAIN, "control.horizon=4", env=env, policy=policy))
    assert [episode.advantages[-1] for episode in episodes] == pytest.approx([advantage] * 4)


@pytest.mark.parametrize("limit", ["control.horizon=2", "control.max_episode_steps=2"])
def test_our_own_limits_are_bootstrapped_too(config_of, batches, limit):
    (episodes,) = batches(config_of(*PLAIN, limit, policy=table(values=[100, 2, 5, 0])))
    assert episodes[0].advantages[-1] == pytest.approx(3.5)


@pytest.mark.parametrize("rows", [8, 3])
def test_a_group_has_one_start_state_and_a_sampling_stream_for_each_member(config_of, batches, rows):
    (episodes,) = batches(config_of(*GRPO, f"control.num_envs={rows}"))
    starts = [float(episode.trajectory.observations["state"][0, 1]) for episode in episodes]
    assert starts == [starts[0]] * 4 + [starts[4]] * 4
    assert starts[0] != starts[4]
    assert len({float(episode.trajectory.actions[0, 0, 0]) for episode in episodes}) == 8


def test_an_episode_that_ends_in_mid_chunk_takes_no_further_step_reward_or_gradient(config_of, batches):
    ((episode, *_),) = batches(config_of(*GRPO, env=toy("Corridor", length=5), policy=table(chunk=4)))
    trajectory = episode.trajectory
    assert (episode.score.reward, episode.score.metrics["length"], trajectory.rewards) == (5, 5, (4, 1))
    assert trajectory.taken.tolist() == [[True] * 4, [True, False, False, False]]
    assert trajectory.logprobs[1] == pytest.approx(-(trajectory.actions[1, 0, 0] ** 2) / 2)


def test_a_batched_simulator_is_not_counted_past_a_rows_end(config_of, batches):
    config = config_of("loop.batch_size=4", "control.horizon=null", env=f"{HERE}:Corridors", policy={"chunk": 3})
    (episodes,) = batches(config)
    assert [episode.trajectory.rewards for episode in episodes] == [(1,), (2,), (3,), (3, 1)]
    assert [float(episode.trajectory.final["state"][0]) for episode in episodes] == [1, 2, 3, 4]
    assert all(episode.score.metrics["success_at_end"] for episode in episodes)


def test_an_episode_goes_on_across_steps_and_is_reported_once_whole(config_of):
    run = sapwood.train(
        config_of("control.horizon=2", "loop.iterations=3", "eval.every_steps=1", env=toy("Corridor", length=5))
    )
    assert [(line["episodes"], line["reward"], line["env_steps"]) for line in run.metrics()] == [
        (0, None, 4),
        (0, None, 4),
        (2, 5, 4),
    ]


@pytest.mark.parametrize(("success_at", "at_end"), [(2, 0), (3, 1)])
def test_success_is_reported_at_any_time_and_at_the_end(config_of, success_at, at_end):
    env = toy("Corridor", success_at=success_at)
    run = sapwood.train(config_of(*GRPO, "control.reward=success", "policy.chunk=3", env=env))
    row = run.evaluations()[-1]
    assert (row["reward_mean"], row["success"], row["success_at_end"]) == (1, 1, at_end)


def test_evaluation_starts_where_training_never_does(config_of):
    from sapwood.control.rollout.rollout_runner import start_seed

    assert {start_seed(True, n) % 2 for n in range(50)} == {1}
    assert {start_seed(False, n) % 2 for n in range(50)} == {0}


def test_constant_groups_leave_the_weights_alone(config_of, caplog):
    run = sapwood.train(config_of(*GRPO, "loop.beta_kl=0.1"))
    assert [line["updates"] for line in run.metrics()] == [0, 0]
    assert "no learning signal" in caplog.text


def test_a_reward_of_nan_is_counted_and_left_out(config_of):
    (line, _) = sapwood.train(config_of("control.horizon=30", env=toy("Corridor", fault="reward"))).metrics()
    assert (line["reward"], line["episodes"] + line["episodes_unscored"]) == (3, 20)
    assert 0 < line["episodes_unscored"] < 20


def test_workers_play_the_same_episodes_as_one_process_and_end_with_the_run(config_of, batches):
    before = set(psutil.Process().children())
    here, there = (batches(config_of(*GRPO, f"env.workers={workers}"))[0] for workers in (0, 3))
    for one, other in zip(here, there, strict=True):
        assert torch.equal(one.trajectory.observations["state"], other.trajectory.observations["state"])
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(
    ("fault", "message"),
    [("raise", "the gripper fell off"), ("exit", r"process \d+\) died with status 3"), ("nan", "an observation holds")],
)
def test_a_simulators_fault_stops_the_run_and_is_named(config_of, fault, message):
    with pytest.raises(sapwood.SapwoodError, match=message):
        sapwood.train(config_of("env.workers=1", env=toy("Corridor", fault=fault)))


def test_evaluation_records_gifs_of_bounded_size(config_of):
    run = sapwood.train(config_of("eval.gifs=1", "eval.max_tasks=2", env=toy("Corridor", length=250)))
    assert sorted(path.name for path in run.gifs_folder.iterdir()) == ["step_000000_0.gif", "step_000002_0.gif"]
    with Image.open(run.gifs_folder / "step_000002_0.gif") as gif:
        assert (gif.size, gif.n_frames) == ((256, 192), 63)


@pytest.mark.parametrize(
    ("sections", "device"),
    [
        ({}, "cpu"),
        ({"policy": "flow"}, "cpu"),
        ({"model": {"device": "cuda"}}, "cuda"),
        ({"policy": "cnn"}, "auto"),
        ({"env": f"{toys.__file__}:Corridors"}, "auto"),  # batched in torch, so perhaps on a GPU
    ],
)
def test_auto_keeps_a_small_policy_on_the_cpu_with_its_simulators(config_of, sections, device):
    assert setup_of(config_of(**{"model": {"device": "auto"}} | sections))._config.model.device == device
