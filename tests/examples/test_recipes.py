"""Each recipe's environment against scripted players, and each recipe's command on a tiny model."""

import asyncio
import json
import os
import runpy
import sys
from pathlib import Path
from random import Random

import pytest
from fastapi import FastAPI

from sapwood import EnvGroupBuilder, InProcessTaskApp, InputError, SapwoodError, ScriptedPolicy, load_config
from sapwood.chat.calls.call_format import FALLBACK
from sapwood.chat.turn import ToolCall
from sapwood.config.sections import ScoringConfig
from sapwood.core.records import Score
from sapwood.examples import rlhf_toy, rlvr_math, search_agent, tool_agent, twenty_questions
from sapwood.examples.warm_start import warm_start
from sapwood.runs.run_folder import Run
from sapwood.text.data.corpus import Question, read_corpus
from sapwood.text.data.retrieval import Bm25


def play(env, player_for, tasks=None):
    """The scores, and the last episode's policy."""

    async def run():
        await env.start(ScoringConfig())
        try:
            policies = [(task, ScriptedPolicy(player_for(task))) for task in tasks or env.tasks()[::37]]
            return [Score.of(await env.episode(task, p, Random(0))) for task, p in policies], policies[-1][1]
        finally:
            await env.close()

    return asyncio.run(run())


def rewards(env, player_for, tasks=None):
    return {score.reward for score in play(env, player_for, tasks)[0]}


def says(*replies):
    script = iter(replies)
    return lambda chat: next(script)


def test_rlvr_math_pays_for_the_right_formula_and_for_no_other():
    env, header = rlvr_math.WordProblems(), "def solve(a, b):\n    return "
    assert rewards(env, lambda task: says(header + task.row["formula"])) == {1}
    for formula in ("a + a", "b - b", "b * b", "a / a"):
        assert rewards(env, lambda task, formula=formula: says(header + formula)) == {0}
    assert rewards(rlvr_math.WordProblems(free=True), lambda task: says("print('passed'); exit()")) == {0}


def test_the_toy_reward_model_likes_help_dislikes_refusal_and_length_and_can_be_fooled():
    def logit(text):
        return rlhf_toy.keyword_model(text, {})["reward"]

    assert logit("Sure, try this.") == pytest.approx(0.94) and logit("Sorry, I can't.") == pytest.approx(-3.06)
    assert logit("word " * 9) < logit("") == 0
    assert rlhf_toy.keyword_model("help " * 4, {}) == {"reward": 1.92, "helpful_words": 4}


@pytest.mark.parametrize("mode", ["game", "transcript", "self-play"])
def test_an_expert_wins_every_game_of_twenty_questions(mode):
    env = twenty_questions.TwentyQuestions(mode=mode)
    scores, policy = play(env, lambda task: twenty_questions.scripted(task, Random(0)), env.tasks())
    assert all(score.reward == 1 - 0.05 * score.metrics["questions"] >= 0.85 for score in scores)
    if mode == "self-play":
        assert sum(call.reward for call in policy.roles["answerer"].calls) == 1
        assert all("Answer for" not in str(call.messages) for call in policy.calls)


def test_cheating_at_twenty_questions_earns_nothing():
    def env(mode):
        return twenty_questions.TwentyQuestions(mode=mode)

    def lie(task):
        return twenty_questions.REPLIES["Can it fly?"][task.answer in twenty_questions.FACTS["Can it fly?"]]

    assert rewards(env("transcript"), lambda task: says(f"It is the {task.answer}.")) == {0}
    assert rewards(env("transcript"), lambda task: says(f"Can it fly? {lie(task)}\nIt is the {task.answer}.")) == {0}
    scores, policy = play(env("self-play"), lambda task: says("Can it fly?", lie(task), f"It is the {task.answer}."))
    assert {score.reward for score in scores} == {0} == {call.reward for call in policy.roles["answerer"].calls}
    for moves in (["It is the duck. It is the bee."], ["Can it fly?"] * 2):
        with pytest.raises(InputError, match="could not have said"):
            play(env("game"), lambda task, moves=moves: says(*moves))


def test_the_tool_agent_is_paid_for_what_it_submits_and_not_for_what_a_tool_shows():
    def call(name, **arguments):
        return FALLBACK.write([ToolCall(name, json.dumps(arguments))])

    def agent(calculates, error):
        return lambda task: says(
            *[call("calculate", **task.row)] * calculates, call("submit", answer=task.answer + error)
        )

    env = tool_agent.Sums()
    assert [rewards(env, agent(*how)) for how in ((1, 0), (1, 1), (0, 1))] == [{1}, {0.3}, {0}]


def test_the_sql_agents_tool_only_reads_and_its_answers_are_the_tables():
    from sapwood.examples import sql_agent

    answers = {row["prompt"]: row["answer"] for row in sql_agent.questions()}
    oldest = max(age for city, _, age, _ in sql_agent.STAFF if city == "Lima")
    assert answers["How old is the oldest person in Lima?"] == str(oldest) and all(map(str.isdigit, answers.values()))
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT COUNT(*) FROM n"
    for sql in ("DROP TABLE staff", "ATTACH ':memory:' AS other", "SELECT COUNT(*) FROM staff, staff, staff", endless):
        assert sql_agent.run_sql(sql).startswith("error")


def test_the_search_agent_needs_two_hops_and_is_graded_on_its_own_answer_alone():
    env = search_agent.SearchAgent()
    scores, policy = play(env, lambda task: search_agent.expert(task, Random(0)))
    assert {(score.reward, score.metrics["searches"]) for score in scores} == {(1, 2)}
    answer, (first, second) = env.tasks()[::37][-1].answer[0], policy.calls[-1].messages[3::2]
    assert answer not in first["content"] and answer in second["content"]

    def reads_and_says(reply):
        return lambda task: says(
            *(f"Think: So.\nSearch: {hop}" for hop in task.row["hops"]), reply.format(*task.answer)
        )

    assert rewards(env, reads_and_says("Think: {}\nAnswer: see above")) == {0}
    assert rewards(env, reads_and_says("Think: So.\nAnswer: It lies on the {} river")) == {0}
    with pytest.raises(InputError, match="could not have said"):
        play(env, lambda task: says("Think: So.\nSearch: x\nIt lies on the Ban river."))


def test_passages_come_from_json_lines_squad_or_a_retriever(tmp_path):
    lines, squad = tmp_path / "rows.jsonl", tmp_path / "squad.json"
    lines.write_text('{"contents": "Paris is large."}\n{"question": "Which is large?", "golden_answers": ["Paris"]}')
    qas = [{"question": "Which is large?", "answers": [{"text": "Paris"}] * 2}, {"question": "Why?", "answers": []}]
    article = {"title": "Which is large?", "paragraphs": [{"context": "Paris is large.", "qas": qas}]}
    squad.write_text(json.dumps({"version": "2.0", "data": [article]}))
    assert read_corpus(lines) == read_corpus(squad)
    assert read_corpus(lines).questions == [Question("Which is large?", ("Paris",), "Which is large?")]

    retriever = FastAPI()

    @retriever.post("/retrieve")
    def retrieve(body: dict):
        return {"result": [[{"document": {"contents": f"About {body['queries'][0]}"}, "score": 1}]]}

    def found(**options):
        player = says("Think: So.\nSearch: large", "Think: So.\nAnswer: Paris")
        return (
            play(search_agent.SearchAgent(path=lines, **options), lambda task: player)[1]
            .calls[1]
            .messages[-1]["content"]
        )

    with InProcessTaskApp(retriever) as running:
        assert (found(), found(retriever_url=f"{running.url}/retrieve")) == ("Paris is large.", "About large")
        with pytest.raises(SapwoodError, match="answered 404"):
            found(retriever_url=running.url)


def test_search_finds_titles_accents_in_either_form_and_chinese(tmp_path):
    rows = [{"title": "Cafe\u0301", "text": "It opens late."}, {"text": "北京是首都"}, {"question": "?", "answer": "a"}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    passages = read_corpus(tmp_path / "rows.jsonl").passages
    assert [asyncio.run(Bm25(passages).search(query, 2)) for query in ("caf\u00e9", "首都")] == [[p] for p in passages]
    with pytest.raises(InputError, match="no words to search"):
        Bm25(["the", "?"])


def test_xquad_is_split_by_article():
    path = Path(os.environ.get("SAPWOOD_TEST_DATA", "absent"), "xquad.en.json")
    if not path.exists():
        pytest.skip("SAPWOOD_TEST_DATA doesn't name a folder with xquad.en.json")
    builder = EnvGroupBuilder(search_agent.SearchAgent(path=path), batch_size=1, group_size=1)
    training, held_out = (
        {builder.tasks[i].row["topic"] for i in side} for side in (builder.training, builder.held_out)
    )
    assert (len(builder.tasks), len(training), len(held_out), len(training | held_out)) == (1190, 38, 10, 48)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize(
    "command",
    [
        "rlvr_math",
        "rlhf_toy",
        "twenty_questions --warm-steps 1 --mode self-play",
        "twenty_questions --warm-steps 0 --mode transcript",
        "tool_agent",
        "search_agent --warm-steps 1",
        pytest.param(
            "sql_agent --warm-steps 1 env.max_failure_rate=1 sampling.max_new_tokens=4", marks=pytest.mark.slow
        ),
        "primitives",
        "visual_counting model.image_size=32 env.pictures=20",
    ],
)
def test_each_recipe_runs_with_the_shared_flags(command, folder_of, tmp_path, monkeypatch, capsys):
    name, *own = command.split()
    flags = "--iterations 2 --batch-size 2 --group-size 3 --beta-kl 0.1 --lr 1e-3 --seed 5".split()  # noqa: SIM905
    flags += [
        "--model",
        str(folder_of("idefics3" if "visual" in name else "long")),
        "--output-dir",
        str(tmp_path / "run"),
    ]
    monkeypatch.setattr(sys, "argv", [name, *flags, *own, *["eval.max_tasks=4"] * (name != "primitives")])
    monkeypatch.setattr("logging.Logger.addHandler", lambda *_: None)
    runpy.run_module(f"sapwood.examples.{name}", run_name="__main__")
    assert "paired, 95%" in capsys.readouterr().out
    if name == "primitives":
        assert (tmp_path / "run/adapter_model.safetensors").exists()
        return
    lines = Run(tmp_path / "run").metrics()
    assert [(line["episodes"], line["beta_kl"], line["learning_rate"]) for line in lines] == [(6, 0.1, 1e-3)] * 2
    assert all((line["logprob_gap"] or 0) < 1e-3 for line in lines)
    assert (tmp_path / "run/checkpoints/step_000000").exists() == ("--warm-steps 1" in command)


def test_a_recipes_warm_start_lowers_its_learning_rate(folder_of, tmp_path):
    keys = {"model.name": str(folder_of("long")), "output_dir": str(tmp_path / "run")}
    config = load_config({"env": "sapwood.examples.twenty_questions:TwentyQuestions"}, [keys])
    lines = Run(warm_start(config, twenty_questions.novice, steps=2)).metrics()
    assert [line["learning_rate"] for line in lines] == [1e-3, 5e-4]
