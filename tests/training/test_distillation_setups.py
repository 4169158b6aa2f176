"""A teacher and a warm start beside the other features: clusters, engines, apps, agents, images, critics and sweeps."""

import asyncio

import PIL.Image
import pytest
import templates
import tiny
from engines import MockEngine
from resuming import outcome, stop_after
from servers import MockApp

from sapwood import InputError, resume, train
from sapwood.commands.launch import resumed_config
from sapwood.commands.sweep import plan_sweep
from sapwood.config.saving import config_to_yaml
from sapwood.text import factories
from sapwood.text.setup import TextSetup

pytestmark = pytest.mark.slow

FROM_TEACHER = ("warm_start.source=teacher", "warm_start.steps=2", "warm_start.batch_size=2", "warm_start.min_reward=0")
AGENT = """
import json, urllib.request

def agent(row, base_url):
    chat = []
    for text in (row["prompt"], "Sure?"):
        chat.append({"role": "user", "content": text})
        with urllib.request.urlopen(base_url + "/chat/completions", json.dumps({"messages": chat}).encode()) as reply:
            chat.append(json.load(reply)["choices"][0]["message"])
    return chat[-1]["content"]
"""


def column(run, name):
    return [line.get(name) for line in run.metrics()]


def assert_taught(run):
    """Two steps imitate the teacher, and the rest distil it with the weights that sampled."""
    lines = run.metrics()
    assert [(x["imitated"], x["updates"]) for x in lines[:2]] == [(2, 1)] * 2
    assert lines[2:]
    assert all(x["teacher_kl"] and x["updates"] and x["logprob_gap"] < 1e-4 for x in lines[2:])
    assert all(row["teacher_kl"] for row in run.evaluations())


def test_a_cluster_gives_the_run_of_one_process(config_of, folder_of, tmp_path):
    settings = (*FROM_TEACHER, f"teacher.name={folder_of('qwen3')}", "teacher.hint='Say {answer}.'", "loop.beta_kl=0.1")
    run = train(config_of(*settings, "cluster.address=local", "cluster.component_placement.rollout=0:0-1"))
    alone = train(config_of(*settings, f"output_dir={tmp_path}/alone"))
    assert_taught(run)
    for name in ("reward", "teacher_reward", "teacher_kl", "kl", "grad_norm"):
        found, expected = ([x for x in column(each, name) if x is not None] for each in (run, alone))
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(("name", "teacher"), [("vllm", "teacher.hint=Hm."), ("sglang", "teacher.name={qwen3}")])
def test_a_remote_engine_samples_for_a_teacher_that_runs_here(config_of, folder_of, monkeypatch, name, teacher):
    settings = (*FROM_TEACHER, teacher.format(qwen3=folder_of("qwen3")), "env.choices=null", "loop.learning_rate=0.01")
    settings += ("loop.group_size=2", "eval.temperature=1")
    loaded, load = [], factories.load_model
    monkeypatch.setattr(factories, "load_model", lambda model: loaded.append(model.name) or load(model))
    with MockEngine(folder_of("llama")) as engine:
        assert_taught(train(config_of(*settings, f"engine={{name: {name}, url: '{engine.url}'}}")))
    assert loaded.count(str(folder_of("llama"))) == 1


def test_a_task_apps_calls_are_taught(config_of):
    settings = (*FROM_TEACHER, "warm_start.group_size=2", "teacher.hint=Hm.", "loop.iterations=1", "loop.group_size=2")
    with MockApp() as app:
        settings += ("env.name=task_app", f"env.url={app.url}", "sampling.max_new_tokens=40")
        with pytest.raises(InputError, match=r"teacher.hint needs {answer}, and these tasks have no answer"):
            train(config_of(*settings, "teacher.hint='Say {answer}.'"))
        assert_taught(train(config_of(*settings)))


def test_an_agents_turns_are_taught(config_of, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    env = f"env={{name: agent, path: {tmp_path}/rows.csv, function: '{tmp_path}/agent.py:agent'}}"
    run = train(config_of(*FROM_TEACHER, "warm_start.group_size=2", env, "teacher.hint='Say {answer}.'"))
    assert_taught(run)
    assert {len(episode["calls"]) for episode in run.rollouts.read(3, "train")} == {2}


def test_only_a_teacher_on_the_students_base_model_takes_images(config_of, folder_of, tmp_path):
    for number in range(6):
        PIL.Image.fromarray(tiny.picture(number)).save(tmp_path / f"{number}.png")
    (tmp_path / "rows.csv").write_text("photo,answer\n" + "".join(f"{number}.png,no\n" for number in range(6)))
    seeing = (f"model.name={folder_of('idefics3')}", "model.image_size=32", "env.image=photo", "env.prompt=Bright?")
    assert_taught(train(config_of(*seeing, *FROM_TEACHER, "teacher.hint='Say {answer}.'")))
    answers = train(config_of(*seeing, "warm_start.steps=1", "loop.iterations=0", f"output_dir={tmp_path}/answers"))
    assert column(answers, "imitated") == [16]
    other = tiny.save_model("idefics3", tmp_path / "other", seed=1)
    with pytest.raises(InputError, match="only if it shares the student's base model"):
        train(config_of(*seeing, f"teacher.name={other}", f"output_dir={tmp_path}/refused"))


@pytest.mark.parametrize("rank", [4, 0])
def test_a_critic_trains_beside_a_teacher_and_resumes_exactly(config_of, tmp_path, rank):
    settings = (*FROM_TEACHER, "teacher.hint=Hm.", "loop.advantage=gae", f"model.lora_rank={rank}")
    run = train(config_of(*settings))
    assert_taught(run)
    assert [bool(loss) for loss in column(run, "value_loss")] == [False, False, True, True, True]
    assert outcome(resume(stop_after(config_of(*settings, f"output_dir={tmp_path}/cut"), 3).folder)) == outcome(run)


def test_a_sweep_over_a_teachers_keys_trains_and_is_found_again(config_of, tmp_path):
    teacher = train(config_of("warm_start.steps=2", "loop.iterations=0", f"output_dir={tmp_path}/teacher"))
    (tmp_path / "base.yaml").write_text(config_to_yaml(config_of(*FROM_TEACHER, f"teacher.name={teacher.folder}")))
    plan = (tmp_path / "base.yaml", ["teacher.kl_coef=0.5,1"], tmp_path / "sweep")
    half, whole = (point.train(lambda _: None) for point in plan_sweep(*plan))
    assert_taught(whole)
    assert column(half, "grad_norm")[:2] == column(whole, "grad_norm")[:2]
    assert column(half, "grad_norm")[2:] != column(whole, "grad_norm")[2:]
    assert all(point.is_finished and point.result()["teacher_kl"] for point in plan_sweep(*plan))


def test_a_teacher_with_more_tokens_samples_only_those_of_the_student(config_of, tmp_path):
    larger = templates.save_model("qwen3", tmp_path / "larger")
    settings = (*FROM_TEACHER, "warm_start.batch_size=32", "warm_start.group_size=1", "env.choices=null")

    async def main():
        setup = TextSetup(config_of(*settings, f"teacher.name={larger}", "sampling.max_new_tokens=40"))
        groups = await (await setup.open()).collect(None, 1, 0)
        await setup.close()
        return {token for (episode,) in groups for token in episode.calls[0].sample.tokens}

    assert len(tiny.make_tokenizer()) - 20 < max(asyncio.run(main())) < len(tiny.make_tokenizer())


@pytest.mark.slow
def test_a_resumed_runs_new_teacher_does_not_get_the_old_ones_adapter(config_of, folder_of, tmp_path):
    quick, other = ("loop.iterations=1", "eval.every_steps=0"), str(folder_of("qwen3"))
    old = train(config_of(*quick, f"output_dir={tmp_path}/old"))
    run = train(config_of(*quick, f"teacher.name={old.folder}"))
    for override in (f"teacher.name={other}", f"teacher={{name: {other}}}", {"teacher": {"name": other}}):
        teacher = resumed_config(run.folder, [override]).teacher
        assert (teacher.name, teacher.init_from) == (other, None)
    assert resumed_config(run.folder, ["teacher={kl_coef: 0.5}"]).teacher.init_from
