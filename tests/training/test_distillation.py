import asyncio
import shutil
from dataclasses import replace

import pytest
import templates
import tiny
import torch
from resuming import outcome, stop_after
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from sapwood import Env, InputError, OfflineEvaluator, Task, TrainingClient, load_config, resume, train
from sapwood.chat.template import ChatTemplate
from sapwood.chat.turn import Turn
from sapwood.cli.main import app
from sapwood.commands.fit import fit_on_card
from sapwood.commands.starting_point import pin_start
from sapwood.core.records import SamplingParams
from sapwood.text.datums import scoring_datum
from sapwood.text.rollout.policy import Policy
from sapwood.text.setup import TextSetup
from sapwood.training import loop

ALONE = ("loop.advantage=teacher_only", "loop.group_size=2")


@pytest.fixture
def first_step(monkeypatch, tmp_path):
    """Trains for one step. Returns its episodes, its gradient, and the student in plain `transformers` and PEFT."""

    def run(config):
        seen, step, add = {}, TrainingClient.optim_step, loop.add_teacher_advantages

        def optim_step(client, adam):
            seen["gradient"] = {name: x.grad.clone() for name, x in client.parameters.items()}
            seen["student"] = tiny.plain_model(client, tmp_path / "student")
            return step(client, adam)

        monkeypatch.setattr(TrainingClient, "optim_step", optim_step)
        monkeypatch.setattr(loop, "add_teacher_advantages", lambda *given: seen.setdefault("groups", add(*given)))
        train(config.model_copy(update={"loop": config.loop.model_copy(update={"iterations": 1})}))
        return seen["groups"], seen["gradient"], seen["student"]

    return run


def plain_gradient(groups, student, teacher, coef, with_reward, teacher_prompt=lambda call: call.prompt):
    """REINFORCE on each token's log-ratio and its episode's centred reward, a sequence at a time."""
    terms = []
    for group in groups:
        baseline = sum(episode.score.reward for episode in group) / len(group)
        for episode in group:
            for call in episode.calls:
                own = tiny.plain_logprobs(student, scoring_datum(call))
                theirs = tiny.plain_logprobs(teacher, scoring_datum(replace(call, prompt=tuple(teacher_prompt(call)))))
                advantage = coef * (theirs - own).detach() + with_reward * (episode.score.reward - baseline)
                terms.append(-advantage * own)
    torch.cat(terms).mean().backward()
    named = ((n.removeprefix("base_model.model.").replace(".default", ""), x) for n, x in student.named_parameters())
    return {name: x.grad for name, x in named if x.grad is not None}


def assert_close(gradient, expected):
    assert max(x.abs().max() for x in expected.values()) > 1e-4
    torch.testing.assert_close(gradient, expected, atol=2e-6, rtol=1e-3)


@pytest.mark.parametrize(
    ("overrides", "coef", "with_reward"),
    [
        ([*ALONE, "env.choices=null", "env.reward=zero"], 1, False),
        (["teacher.kl_coef=0.3", "sampling.temperature=0.7"], 0.3, True),
    ],
    ids=["alone", "beside a reward"],
)
def test_the_first_steps_gradient_matches_plain_pytorch(config_of, folder_of, first_step, overrides, coef, with_reward):
    groups, gradient, student = first_step(config_of(f"teacher.name={folder_of('qwen3')}", *overrides))
    teacher = AutoModelForCausalLM.from_pretrained(folder_of("qwen3"))
    assert_close(gradient, plain_gradient(groups, student, teacher, coef, with_reward))


class TwoTurns(Env):
    def tasks(self):
        return [Task(f"Question {i}?", answer=f"a{i}", system="Be brief.") for i in range(4)]

    async def episode(self, task, policy, rng):
        reply = await policy.chat(task.messages, choices=["cat", "yes"])
        turns = [{"role": "assistant", "content": reply.text}, {"role": "user", "content": "Sure?"}]
        await policy.chat([*task.messages, *turns], max_tokens=3)
        return 0.0


def test_with_a_hint_the_student_teaches_itself_in_every_turn(folder_of, tmp_path, first_step):
    keys = {"env": TwoTurns, "model": {"name": str(folder_of("llama"))}, "teacher": {"hint": "Say {answer}."}}
    groups, gradient, student = first_step(load_config(keys, [*ALONE, f"output_dir={tmp_path}/run"]))
    decode = tiny.make_tokenizer().decode
    for episode in (episode for group in groups for episode in group):
        first, second = episode.calls
        for call in (first, second):
            assert "Say" not in decode(call.prompt)
            assert decode(call.hinted_prompt) == decode(call.prompt).replace("?", f"?\n\nSay {episode.answer}.", 1)
        said = first.hinted_prompt + first.sample.tokens[:-1]
        assert second.hinted_prompt[: len(said)] == said
    teacher = AutoModelForCausalLM.from_pretrained(folder_of("llama"))
    assert_close(gradient, plain_gradient(groups, student, teacher, 1, False, lambda call: call.hinted_prompt))


def test_a_hint_follows_a_message_that_is_a_list_of_parts():
    policy = Policy(None, ChatTemplate(templates.tokenizer_for("qwen3_5_think")), SamplingParams(), 0, None)
    policy.hint = "Hm."
    prompt = policy.prepare(Turn([{"role": "user", "content": [{"type": "text", "text": "Why?"}]}]))
    decode = policy.template.decode
    assert decode(prompt.hinted_tokens) == decode(prompt.tokens).replace("Why?", "Why?\n\nHm.")


@pytest.fixture
def teacher_run(config_of, tmp_path):
    def make(*overrides):
        taught = ("warm_start.steps=10", "warm_start.learning_rate=0.03", "loop.iterations=0", "eval.every_steps=0")
        return train(config_of(*taught, f"output_dir={tmp_path}/teacher", *overrides))

    return make


@pytest.mark.parametrize("shape", [["model.lora_rank=2", "model.lora_attention=false"], ["model.lora_rank=0"]])
@pytest.mark.slow
def test_a_run_teaches_with_its_own_weights_on_the_students_base_model(config_of, teacher_run, first_step, shape):
    run = teacher_run(*shape)
    config = config_of(*ALONE, f"teacher.name={run.folder}")
    pinned = pin_start(config)
    assert (pinned.teacher.init_from, pinned.shares_base_with_teacher) == (run.checkpoint_path(10), True)
    groups, gradient, student = first_step(config)
    teacher = AutoModelForCausalLM.from_pretrained(run.checkpoint_path(10))
    assert_close(gradient, plain_gradient(groups, student, teacher, 1, False))


@pytest.mark.slow
def test_distillation_lowers_the_held_out_kl_and_resumes_exactly(config_of, teacher_run, tmp_path):
    settings = (*ALONE, f"teacher.name={teacher_run().folder}", "loop.iterations=8", "loop.learning_rate=0.03")
    settings += ("eval.temperature=1", "eval.samples=32")
    run = train(config_of(*settings))
    first, last = run.evaluations()
    assert last["teacher_kl"] < first["teacher_kl"] / 2
    assert last["reward_mean"] > first["reward_mean"]
    assert outcome(resume(stop_after(config_of(*settings, f"output_dir={tmp_path}/cut"), 3).folder)) == outcome(run)


def test_the_held_out_kl_is_of_samples_even_where_evaluation_is_greedy(config_of, folder_of):
    def evaluate(*overrides):
        async def main():
            setup = TextSetup(config_of(f"teacher.name={folder_of('qwen3')}", "env.choices=null", *overrides))
            collector = await setup.open()
            groups = await collector.evaluate(setup.new_learner().snapshot())
            await setup.close()
            return [(e.calls[0].sample.tokens, e.score.metrics["teacher_kl"]) for group in groups for e in group]

        return list(zip(*asyncio.run(main()), strict=True))

    (greedy, kl), (sampled, sampled_kl) = evaluate(), evaluate("eval.temperature=1")
    assert greedy != sampled
    assert kl == sampled_kl


@pytest.mark.slow
def test_a_warm_start_imitates_the_teachers_best_samples(config_of, teacher_run):
    warm = ("warm_start.source=teacher", "warm_start.steps=8", "warm_start.batch_size=2", "warm_start.group_size=2")
    settings = (*warm, "loop.learning_rate=0.03", "teacher.kl_coef=0", "eval.temperature=1", "eval.samples=32")
    run = train(config_of(*settings, f"teacher.init_from={teacher_run().folder}", "loop.iterations=1"))
    *taught, last = run.metrics()
    assert all(x["reward"] is None and x["teacher_reward"] > 0 and x["logprob_gap"] is None for x in taught)
    assert "teacher_kl" not in last
    assert run.evaluations()[1]["reward_mean"] > run.evaluations()[0]["reward_mean"] + 0.2


def test_a_teacher_with_a_hint_samples_after_it_and_the_student_imitates_without_it(config_of, first_step):
    config = config_of("warm_start.source=teacher", "warm_start.steps=1", "teacher.hint=Hm.", "env.choices=null")

    async def main():
        setup = TextSetup(config)
        groups = await (await setup.open()).collect(None, 1, 0)
        await setup.close()
        return groups[0][0].calls[0]

    call, plain = asyncio.run(main()), AutoModelForCausalLM.from_pretrained(config.model.name)
    assert "Hm." not in tiny.make_tokenizer().decode(call.prompt)
    expected = tiny.plain_logprobs(plain, scoring_datum(replace(call, prompt=call.hinted_prompt)))
    assert call.sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.slow
def test_a_teacher_must_have_every_token_of_the_students(config_of, folder_of, tmp_path):
    larger = templates.save_model("qwen3", tmp_path / "larger")
    with pytest.raises(InputError, match=r"has another tokenizer.*differ, such as '<"):
        train(config_of(f"model.name={larger}", f"teacher.name={folder_of('llama')}"))
    assert train(config_of(f"teacher.name={larger}", f"output_dir={tmp_path}/other")).metrics()[0]["teacher_kl"]


def test_an_episode_too_long_for_the_teacher_is_left_out(config_of, tmp_path):
    (tmp_path / "rows.csv").write_text(f"prompt,answer,note\na,no,short\nb,no,{'x' * 40}\n")
    settings = ("teacher.hint='{note}'", "env.holdout=0", "env.choices=null", "sampling.max_new_tokens=40")
    (line,) = train(config_of(*settings, "model.max_seq_length=80", "loop.iterations=1")).metrics()
    assert line["episodes_too_long"] > 0
    assert line["episodes"] + line["episodes_too_long"] == 12


@pytest.mark.parametrize("teacher", [["teacher.kl_coef=1"], ["teacher.kl_coef=0", "warm_start.source=teacher"]])
def test_a_hint_too_long_for_the_context_changes_no_held_out_score(config_of, teacher):
    async def main():
        setup = TextSetup(
            config_of(*teacher, f"teacher.hint={'x' * 99}", "model.max_seq_length=80", "eval.temperature=1")
        )
        groups = await (await setup.open()).evaluate(setup.new_learner().snapshot())
        await setup.close()
        return {episode.score.failure for group in groups for episode in group}

    assert asyncio.run(main()) == {None}


def test_a_row_that_lacks_a_hints_column_is_found_before_the_model_loads(config_of, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,answer,note\na,no,b\n")
    (tmp_path / "test.csv").write_text("prompt,answer\nc,no\n")
    with pytest.raises(InputError, match=r"on the task 'c': teacher.hint needs {note}"):
        TextSetup(config_of("teacher.hint='{note}'", f"env.test_path={tmp_path}/test.csv"))


@pytest.mark.slow
def test_a_student_that_teaches_itself_resumes_without_the_run_it_began_from(config_of, teacher_run, tmp_path):
    start = teacher_run().folder
    settings = (*ALONE, "teacher.hint=Hm.", f"model.init_from={start}")
    whole, cut = train(config_of(*settings)), stop_after(config_of(*settings, f"output_dir={tmp_path}/cut"), 1)
    shutil.rmtree(start)
    assert outcome(resume(cut.folder)) == outcome(whole)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["run", "model"])
def test_a_distilled_run_is_used_without_its_teacher(config_of, teacher_run, tmp_path, caplog, kind):
    def command(*arguments, **options):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)
        assert result.exit_code == 0, result.output
        return result.stdout

    teacher = teacher_run().folder if kind == "run" else tiny.save_model("qwen3", tmp_path / "teacher")
    run = train(config_of(*ALONE, f"teacher.name={teacher}", "warm_start={source: teacher, steps: 1, batch_size: 2}"))
    rows = OfflineEvaluator(run.folder).evaluate()
    assert all(row.pop("teacher_kl") for row in rows)
    assert OfflineEvaluator(run.folder, "teacher=null").evaluate() == rows
    assert "teacher_kl" not in OfflineEvaluator(run.folder, data=tmp_path / "rows.csv").evaluate()[0]

    shutil.rmtree(teacher)
    assert OfflineEvaluator(run.folder).evaluate() == rows
    assert "is gone, so there is no teacher_kl" in caplog.text
    command("eval", run.folder)
    assert command("chat", run.folder, input="Hi\n") in ("yes\n", "no\n")
    command("predict", run.folder, tmp_path / "rows.csv", "--out", tmp_path / "out.csv")
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 9
    command("export", run.folder, tmp_path / "export")
    card, record = ((tmp_path / "export" / name).read_text() for name in ("README.md", "sapwood.json"))
    assert "teacher:" in card and str(tmp_path.parent) not in card + record
    with pytest.raises(InputError, match=r"teacher\.(name|init_from)"):
        resume(run.folder, ["loop.iterations=4"])


@pytest.mark.slow
def test_the_memory_estimate_counts_a_teacher_unless_it_shares_the_base(config_of, folder_of):
    parameters = AutoModelForCausalLM.from_pretrained(folder_of("qwen3")).num_parameters()
    teachers = ("teacher=null", "teacher.hint=Hm.", f"teacher.name={folder_of('qwen3')}")
    alone, shared, other = (fit_on_card(config_of(teacher), 24).job.weights for teacher in teachers)
    assert (shared, other) == (alone, alone + 2 * parameters)
    on_cards = (
        fit_on_card(config_of(teachers[2], "model.device=auto", f"teacher.device=cuda:{n}"), 24) for n in (0, 1)
    )
    assert [fit.job.weights for fit in on_cards] == [other, alone]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["teacher.kl_coef=1"], "the teacher is the student itself"),
        (["loop.advantage=teacher_only"], "needs a teacher"),
        (["teacher.hint=x", "teacher.kl_coef=0"], "teacher would be ignored"),
        (["teacher.hint=x", "sampling.top_p=0.9"], "leave both off"),
        (["teacher.hint=x", "loop.max_refills=1"], "max_refills would drop"),
        (["teacher.hint=x", *ALONE, "loop.length_penalty=1"], "length_penalty would be ignored"),
        (["teacher.hint='{anwser}'"], "teacher.hint needs {anwser}.*Did you mean answer"),
    ],
)
def test_a_mistake_is_named(config_of, overrides, message):
    with pytest.raises(InputError, match=message):
        train(config_of(*overrides))
