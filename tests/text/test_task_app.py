"""The `task_app` environment, against mock apps that do what real ones do."""

import gzip
import json
import math
import socket
import threading
import time
from collections import Counter

import httpx
import openai
import pytest
from servers import PICK, MockApp, ask, pick_a

import sapwood
from sapwood import EnvGroupBuilder, InputError, SapwoodError
from sapwood.net.keys import scrub
from sapwood.text.envs.app_client import score_of, split_sizes

APP_KEY = "Zq7rT2-vXw9LpK4m"


@pytest.fixture(autouse=True)
def quick_backoff(monkeypatch):
    monkeypatch.setattr("sapwood.text.envs.task_app.BACKOFF_SECONDS", 0.01)


@pytest.fixture
def config_for(config_of):
    usual = ["env.name=task_app", "loop.iterations=1", "loop.group_size=4", "sampling.max_new_tokens=40"]
    return lambda app, *overrides: config_of(*usual, "eval.every_steps=0", f"env.url={app.url}", *overrides)


@pytest.fixture
def train(config_for):
    def run(rollout, *overrides, **settings):
        with MockApp(rollout, **settings) as app:
            result = sapwood.train(config_for(app, *overrides))
        result.app, result.episodes = app, result.rollouts.read(1, "train")
        return result

    return run


def rewarded(value=1.0):
    return 200, {"metrics": {"mean_return": value}}


def all_text_in(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return b"".join(gzip.decompress(p.read_bytes()) if p.suffix == ".gz" else p.read_bytes() for p in files)


def test_an_app_that_fixes_temperature_0_and_requires_a_tool_is_learnt_from_its_real_choices(train):
    run = train(pick_a, "loop.iterations=8", "loop.learning_rate=1e-2", "loop.group_size=8", "eval.every_steps=8")
    lines = run.metrics()
    assert 0 < lines[0]["reward"] < 1 and lines[-1]["reward"] > 0.9 and run.evaluations()[-1]["reward_mean"] == 1
    assert max(line["logprob_gap"] or 0 for line in lines) < 1e-4
    for episode in run.episodes:
        (call,) = episode["calls"]
        assert sum(logprob != 0 for logprob in call["logprobs"]) == 1  # a or b


def test_a_rollout_has_the_contracts_body_and_the_key_goes_to_every_route(train, monkeypatch):
    monkeypatch.setenv("ENVIRONMENT_API_KEY", APP_KEY)
    extra = ["env.env_config.level=3", "env.policy_config.prompt_template=Say it", "eval.every_steps=1"]
    run = train(pick_a, *extra, "sampling.temperature=0.9", key=APP_KEY)
    assert set(run.app.keys) == {APP_KEY} and APP_KEY.encode() not in all_text_in(run.folder)
    training = [body for body in run.app.bodies if body["mode"] == "rl"]
    assert sorted(Counter(body["env"]["seed"] for body in training).values()) == [4, 4]
    assert len({body["run_id"] for body in run.app.bodies}) == len(run.app.bodies)
    body = training[0]
    assert (body["ops"], body["env"]["config"]) == (["agent", "env"], {"level": 3, "split": "train"})
    expected = {"temperature": 0.9, "max_tokens": 40, "max_completion_tokens": 40, "prompt_template": "Say it"}
    assert expected.items() <= body["policy"]["config"].items()
    assert body["policy"]["config"]["inference_url"].endswith(f"/v1?cid={body['trace_correlation_id']}")
    held_out = {body["env"]["seed"] for body in run.app.bodies if body["mode"] == "eval"}
    assert len(held_out) == 2 and max(held_out) < 10 and held_out.isdisjoint(b["env"]["seed"] for b in training)


@pytest.mark.parametrize(
    ("info", "sizes"),
    [
        ([{"dataset": {"train_count": 7}}], {"train": 7}),
        ({"count": 7}, {"train": 7}),
        ({"taskset": {"sizes": {"train": 7, "test": 3, "empty": 0}}}, {"train": 7, "test": 3}),
        *((junk, {}) for junk in (None, [], "7", {"count": "7"}, {"count": True}, {"taskset": {"sizes": [7]}})),
    ],
)
def test_each_form_of_size_is_read(info, sizes):
    assert split_sizes(info) == sizes


def test_declared_splits_are_used_and_a_missing_size_must_come_from_the_config(config_for):
    with MockApp(info={"taskset": {"sizes": {"train": 6, "test": 3}}}) as app:
        builder = EnvGroupBuilder.from_config(config_for(app))
    assert [builder.tasks[i].row for i in sorted(builder.held_out)] == [{"split": "test", "seed": i} for i in range(3)]
    assert len(builder.training) == 6
    with MockApp() as app, pytest.raises(InputError, match="held-out rows would be trained on"):
        EnvGroupBuilder.from_config(config_for(app, "env.size=11"))
    with MockApp(info={"name": "no size"}) as app:
        with pytest.raises(InputError, match=r"Set env\.size"):
            EnvGroupBuilder.from_config(config_for(app))
        assert len(EnvGroupBuilder.from_config(config_for(app, "env.size=5")).tasks) == 5


def test_keys_that_the_app_overrules_are_warned_of(config_for, caplog):
    with MockApp(info={"taskset": {"sizes": {"train": 6, "test": 3}}}) as app:
        EnvGroupBuilder.from_config(config_for(app, "env.holdout=0.4", "env.policy_config.inference_url=x"))
    assert "env.holdout has no effect" in caplog.text and "inference_url has no effect" in caplog.text


def test_the_reward_is_the_first_in_the_contracts_order_that_is_not_null():
    metrics = {"outcome_objectives": {"reward": 0}, "outcome_reward": 1, "mean_return": 2, "outcome_score": 3}
    metrics |= {"reward_mean": 4, "episode_returns": [4, 6], "episode_rewards": [6]}
    reply = {"metrics": metrics, "trajectories": [{"steps": [{"reward": 3}, {}]}, {"steps": [{"reward": 4}]}]}
    for expected, key in enumerate(metrics):
        assert score_of(reply).reward == expected
        metrics[key] = None
    assert score_of(reply).reward == 7


def test_other_numbers_become_metrics():
    reply = {"metrics": {"mean_return": 1, "num_steps": 2, "note": "x", "details": {"correct": True, "nan": math.nan}}}
    assert score_of(reply).metrics == {"num_steps": 2, "correct": 1}


@pytest.mark.parametrize("status", [401, 400])
def test_a_wrong_key_is_named_and_not_quoted(config_for, status):
    with MockApp(key="other", refusal=status) as app, pytest.raises(InputError, match="ENVIRONMENT_API_KEY") as caught:
        sapwood.train(config_for(app, f"env.api_key={APP_KEY}"))
    assert APP_KEY[:4] not in str(caught.value) and "Invalid API key" in str(caught.value)
    assert scrub("expected sk_env_30c78a..., got it") == "expected [hidden], got it"


def test_the_health_check_says_what_is_wrong(config_for):
    with MockApp(health=503) as app, pytest.raises(InputError, match="answered /health with 503"):
        sapwood.train(config_for(app))
    with pytest.raises(InputError, match=rf"{app.url} can't be reached.*env\.url"):
        sapwood.train(config_for(app))


def test_a_422_shows_the_apps_complaint_and_names_the_option(train):
    with pytest.raises(InputError, match=r"prompt_template is required.*env\.policy_config"):
        train(lambda body: (422, {"detail": "prompt_template is required"}))


def test_a_token_works_only_for_its_own_episode_and_no_header_is_logged(train, caplog):
    done, statuses = [], []

    def rollout(body):
        statuses.extend(ask(old).status_code for old in done[-1:])
        url = body["policy"]["config"]["inference_url"].replace("?", "/chat/completions?")
        request = {"messages": [{"role": "user", "content": "Hi"}], "max_completion_tokens": 2}
        reply = httpx.post(url, json=request, headers={"Authorization": "Bearer sk-vendor"}).json()
        assert isinstance(reply["choices"][0]["message"]["content"], str)
        done.append(body)
        return rewarded(reply["usage"]["completion_tokens"])

    run = train(rollout, "env.concurrency=1")
    assert statuses == [401] * 7 and all(episode["reward"] <= 2 for episode in run.episodes)
    assert b"sk-vendor" not in all_text_in(run.folder) and "sk-vendor" not in caplog.text


def test_a_history_that_comes_back_parsed_continues_from_the_sampled_ids(config_for, monkeypatch):
    from sapwood.text.collector import TextCollector

    def rollout(body):
        messages = [{"role": "user", "content": "Pick twice"}]
        for _ in range(2):
            reply = ask(body, messages=messages, tools=[PICK], tool_choice="required").json()["choices"][0]["message"]
            (call,) = reply["tool_calls"]
            call["function"]["arguments"] = json.dumps(json.loads(call["function"]["arguments"]), indent=3)
            messages += [reply | {"content": None}, {"role": "tool", "tool_call_id": call["id"], "content": "ok"}]
        return rewarded()

    groups, collect = [], TextCollector.collect

    async def spy(*arguments):
        groups.extend(await collect(*arguments))
        return groups

    monkeypatch.setattr(TextCollector, "collect", spy)
    with MockApp(rollout) as app:
        sapwood.train(config_for(app, "model.max_seq_length=512"))
    for first, second in (episode.calls for group in groups for episode in group):
        earlier = first.prompt + first.sample.tokens
        assert second.prompt[: len(earlier)] == earlier


def test_a_streamed_call_records_the_same_ids(train, tmp_path):
    def rollout(stream):
        return lambda body: ask(body, stream=stream).raise_for_status() and rewarded()

    plain, streamed = (train(rollout(stream), f"output_dir={tmp_path / str(stream)}") for stream in (False, True))
    assert [e["calls"][0]["tokens"] for e in plain.episodes] == [e["calls"][0]["tokens"] for e in streamed.episodes]


def test_no_more_episodes_are_in_flight_than_concurrency(train):
    active, peaks = [], []

    def rollout(body):
        active.append(body)
        time.sleep(0.1)
        peaks.append(len(active))
        result = pick_a(body)
        active.remove(body)
        return result

    train(rollout, "env.concurrency=3")
    assert max(peaks) == 3


@pytest.mark.parametrize("status", [500, 502])
def test_an_app_that_fails_on_the_models_reply_gives_the_floor_and_is_not_retried(train, status):
    def rollout(body):
        return result if (result := pick_a(body))[1]["metrics"]["mean_return"] else (status, "can't parse b")

    run = train(rollout, "env.floor_reward=-2", "env.max_failure_rate=1")
    floored = [episode for episode in run.episodes if episode["failure"] == "floored"]
    assert len(run.app.bodies) == 8 and run.metrics()[0]["episodes_floored"] == len(floored) > 0
    assert all(episode["reward"] == -2 and episode["advantage"] <= 0 for episode in floored)


@pytest.mark.parametrize("fault", [None, (503, "busy"), (500, "before any call"), (429, "")])
def test_a_transport_fault_is_retried_and_leaves_no_trace(train, tmp_path, fault):
    attempts = iter(range(100))

    def rollout(body):
        if next(attempts) >= 5:
            return pick_a(body)
        if fault is None:
            pick_a(body)  # and then the connection drops
        return fault

    run, unbroken = train(rollout), train(pick_a, f"output_dir={tmp_path / 'unbroken'}")
    assert len(run.app.bodies) == 13
    assert [[c["tokens"] for c in e["calls"]] for e in run.episodes] == [
        [c["tokens"] for c in e["calls"]] for e in unbroken.episodes
    ]


@pytest.mark.parametrize("verdict", [(500, "timed out"), rewarded(-9)])
@pytest.mark.parametrize("turn", [1, 2])
def test_an_app_that_gives_up_during_a_long_step_is_retried_and_never_believed(
    train, caplog, monkeypatch, verdict, turn
):
    from sapwood.engine.sampler.scheduler import Scheduler

    attempts, stall, gave_up, step = iter(range(100)), threading.Event(), threading.Event(), Scheduler._step
    monkeypatch.setattr(Scheduler, "_step", lambda self: (stall.is_set() and gave_up.wait(), step(self)))

    def rollout(body):
        if next(attempts):
            return pick_a(body)
        if turn == 2:
            ask(body)
        stall.set()
        with pytest.raises(httpx.ReadTimeout):
            ask(body, timeout=0.5, tools=[PICK], tool_choice="required")
        threading.Timer(0.2, gave_up.set).start()
        return verdict

    run = train(rollout, "env.concurrency=4", "env.floor_reward=-9")
    assert len(run.app.bodies) == 9 and {episode["reward"] for episode in run.episodes} == {0, 1}
    assert "only 2 episodes now run at once" in caplog.text


def test_an_app_may_give_the_url_to_the_openai_client(train):
    def rollout(body):
        with openai.OpenAI(base_url=body["policy"]["config"]["inference_url"], api_key="none") as client:
            reply = client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Hi"}])
        return rewarded(len(reply.choices[0].message.content))

    assert train(rollout).metrics()[0]["episodes"] == 8


@pytest.mark.parametrize(
    ("junk", "failure"),
    [
        ("<html>", "error"),
        ([1], "error"),
        ({"metrics": {"mean_return": "1"}}, "error"),
        ({}, "error"),
        ({"metrics": {"mean_return": math.nan}}, "unscored"),
    ],
)
def test_junk_is_left_out_and_counted(train, junk, failure):
    attempts = iter(range(100))
    run = train(lambda body: pick_a(body) if next(attempts) else pick_a(body) and (200, junk))
    assert (run.metrics()[0]["episodes"], run.metrics()[0][f"episodes_{failure}"]) == (7, 1)


@pytest.mark.parametrize(
    ("rollout", "message"),
    [
        (lambda body: rewarded(), "a reward without calling the model"),
        (lambda body: ask(body) and (500, "bad output"), "500: bad output"),
        (lambda body: ask(body, n=99) and (500, ""), "its call to the model was refused"),
        (lambda body: ask(body) and ask(body, n=99) and rewarded(0), "its call to the model was refused"),
        (lambda body: time.sleep(2), r"train seed \d: no reply in 0.5 s"),
    ],
)
def test_the_run_stops_when_most_episodes_fail(train, rollout, message):
    slow = ["env.timeout_seconds=0.5"] if "no reply" in message else []
    with pytest.raises(SapwoodError, match=rf"5 of a batch's 8 episodes have failed.*{message}"):
        train(rollout, *slow)


def test_a_prompt_that_is_too_long_is_refused_with_both_numbers(train):
    with pytest.raises(InputError, match=r"has \d+ tokens.*holds 64"):
        train(lambda body: ask(body, tools=[PICK]) and (500, ""), "model.max_seq_length=64")


def test_an_app_that_dies_in_mid_run_loses_no_step(config_for, tmp_path):
    with MockApp() as app, pytest.raises(SapwoodError, match=f"{app.url}.*connection failed"):
        sapwood.train(config_for(app, "loop.iterations=3"), on_step=lambda _: app.__exit__())
    with MockApp() as app:
        run = sapwood.resume(tmp_path / "run", [f"env.url={app.url}"])
    assert [line["step"] for line in run.metrics()] == [1, 2, 3] and len(app.bodies) == 16


def test_public_url_is_what_the_app_is_given(train):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    run = train(pick_a, f"env.public_url=http://localhost:{port}/", f"env.listen_port={port}")
    assert run.app.bodies[0]["policy"]["config"]["inference_url"].startswith(f"http://localhost:{port}/r/")
