"""Supervised data in each of its usual shapes, and what `preview --tokens` shows of it."""

import json

import pandas
import pytest
import templates
import tiny
import torch
import transformers
from typer.testing import CliRunner

import sapwood
from sapwood import InputError
from sapwood.cli.main import app
from sapwood.commands.preview import token_lines
from sapwood.text.envs.supervised import SupervisedEnv, turns_to_learn

ADD = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
CALL = {"name": "add", "arguments": {"a": 2}}
ASKED = {"role": "user", "content": "2+2?"}
TRACE = {
    "tools": [{"type": "function", "function": ADD}],
    "messages": [
        ASKED,
        {"role": "assistant", "content": None, "reasoning_content": "Add.", "tool_calls": [{"function": CALL}]},
        {"role": "tool", "content": "4"},
        {"role": "assistant", "content": "Four", "reasoning_content": "Done."},
    ],
}


@pytest.fixture
def rows(tmp_path):
    def write(*rows):
        (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(path)

    return write


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return templates.save_model("qwen3_5_think", tmp_path_factory.mktemp("qwen"))


def learnt(path):
    """Each turn to learn, as the texts before it and its own."""
    turns = (turn for task in SupervisedEnv(path=path).tasks() for turn in turns_to_learn(task))
    return [[message["content"] for message in (*before, reply)] for before, reply in turns]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "system", "content": "Add."}, ASKED, {"role": "assistant", "content": "4"}]},
        {"system": "Add.", "conversations": [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "4"}]},
        {"system": "Add.", "prompt": "2+2?", "completion": 4},
        {
            "prompt": [{"role": "system", "content": "Add."}, ASKED],
            "completion": [{"role": "assistant", "content": "4"}],
        },
        {"System": "Add.", "Instruction": "2+2?", "Input": "", "Output": "4"},
    ],
)
def test_every_shape_gives_the_same_chat(row, rows, tmp_path):
    assert learnt(rows(row)) == [["Add.", "2+2?", "4"]]
    cells = {key: json.dumps(value) if isinstance(value, list) else value for key, value in row.items()}
    pandas.DataFrame([cells]).to_csv(tmp_path / "rows.csv", index=False)
    assert learnt(str(tmp_path / "rows.csv")) == [["Add.", "2+2?", "4"]]


def test_context_is_not_trained_on(rows):
    earlier = [ASKED, {"role": "assistant", "content": "5"}, ASKED]
    weighted = [ASKED, earlier[1] | {"weight": 0}, ASKED, {"role": "assistant", "content": "4", "weight": 1}]
    assert (
        learnt(rows({"prompt": earlier, "completion": "4"}, {"messages": weighted})) == [["2+2?", "5", "2+2?", "4"]] * 2
    )
    alpaca = {"instruction": "Add.", "input": "2+2", "output": "4", "history": [["Hi", "Hey"]]}
    assert learnt(rows(alpaca)) == [["Hi", "Hey"], ["Hi", "Hey", "Add.\n\n2+2", "4"]]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "a"}, "nothing to learn"),
        ({"completion": "a"}, "there is no prompt"),
        ({"output": "a"}, "no instruction"),
        ({"conversations": [{"from": "robot", "value": "a"}]}, "unknown role 'robot'"),
        ({"messages": [ASKED, {"role": "assistant", "content": None}]}, "text as its role and its content"),
        ({"messages": [ASKED, {"role": "assistant", "tool_calls": [{"id": "a"}]}]}, "a function's name"),
        ({"messages": [ASKED, {"role": "assistant", "content": "", "function_call": CALL}]}, "Write it in tool_calls"),
        ({"messages": [ASKED, {"role": "assistant", "content": "4", "weight": 0.5}]}, "0 or 1"),
        ({"messages": [ASKED, {"role": "assistant", "content": "4", "weight": 0}]}, "nothing to learn"),
        ({"messages": [ASKED, {"role": "assistant", "tool_calls": [{"name": "a", "arguments": "{'b': 1}"}]}]}, "JSON"),
        ({"messages": [ASKED, {"role": "assistant", "tool_calls": [{"name": "a", "city": "Oslo"}]}]}, "has city"),
        (TRACE | {"tools": "add"}, "tools must be a list"),
    ],
)
def test_a_row_that_cannot_be_used_is_refused_by_its_line(row, cause, rows):
    with pytest.raises(InputError, match=f"line 1: .*{cause}"):
        learnt(rows(row))


def preview(model, path):
    with open(config := f"{path}.yaml", "w") as file:
        json.dump({"model": {"name": model}, "env": {"name": "supervised", "path": path}}, file)
    result = CliRunner().invoke(app, ["preview", config, "--tokens"])
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_preview_shows_the_trained_tokens_of_a_trace_however_it_was_saved(qwen, rows, tmp_path):
    call = "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n</function>\n</tool_call>"
    first, second = preview(qwen, rows(TRACE))
    assert first["prompt"].endswith("assistant\n<think>\n") and json.dumps(ADD) in first["prompt"]
    assert first["trained"] == "".join(first["trained_tokens"]) == f"Add.\n</think>\n\n{call}<|im_end|>"
    assert second["trained"] == "Done.\n</think>\n\nFour<|im_end|>"

    turns = [("human", "2+2?"), ("function_call", json.dumps(CALL)), ("observation", "4"), ("gpt", "Four")]
    sharegpt = {"conversations": [{"from": a, "value": b} for a, b in turns], "tools": json.dumps([ADD])}
    assert preview(qwen, rows(sharegpt))[0]["trained"] == f"\n</think>\n\n{call}<|im_end|>"

    other = json.loads(json.dumps(TRACE).replace('"a"', '"b"'))
    pandas.DataFrame([TRACE, other]).to_parquet(parquet := str(tmp_path / "rows.parquet"))
    lines = preview(qwen, parquet)
    assert lines[0]["trained"] == first["trained"] and "null" not in lines[0]["prompt"]


def test_a_trace_is_trained_on_the_templates_tokens(qwen, rows, tmp_path):
    config = {"model": {"name": qwen}, "env": {"name": "supervised", "path": rows(TRACE), "holdout": 0}}
    config |= {"output_dir": str(tmp_path / "run"), "loop": {"iterations": 1, "batch_size": 1}}
    tokenizer, plain = templates.tokenizer_for("qwen3_5_think"), transformers.AutoModelForCausalLM.from_pretrained(qwen)
    scores = []
    for turn in (1, 3):
        asked, whole = (
            tokenizer.apply_chat_template(
                TRACE["messages"][:end], tools=TRACE["tools"], add_generation_prompt=end == turn
            )["input_ids"]
            for end in (turn, turn + 1)
        )
        scores.append(tiny.plain_logprobs(plain, tiny.next_token_datum(whole[:-1]))[len(asked) - 1 :])
    assert sapwood.train(config).metrics()[0]["reward"] == pytest.approx(torch.cat(scores).mean().item(), abs=1e-4)


def test_a_prompt_that_ends_with_the_start_of_the_reply_is_continued(qwen, rows, config_of):
    path = rows({"prompt": [ASKED, {"role": "assistant", "content": "It is "}], "answer": "no"})
    config = config_of(f"model.name={qwen}", f"env.path={path}", "env.holdout=0", "loop.iterations=1")
    (line,) = token_lines(sapwood.EnvGroupBuilder.from_config(config), config)
    assert line["prompt"].endswith("assistant\n<think>\n\n</think>\n\nIt is ")
    assert 0 < sapwood.train(config).metrics()[0]["reward"] < 1


@pytest.mark.parametrize(
    "call", [CALL, {"name": "add", "args": {"a": 2}}, {"function": {"name": "add", "parameters": '{"a": 2}'}}]
)
def test_other_spellings_of_a_trace_lose_nothing(call, qwen, rows):
    parts = [{"type": "thinking", "thinking": "Add."}, {"type": "text", "text": ""}]
    turns = [ASKED, {"role": "assistant", "content": parts, "tool_calls": [call]}, {"role": "tool", "content": 4}]
    row = {"messages": [*turns, {"role": "assistant", "content": "Four"}], "reasoning_content": "Done."}
    assert preview(qwen, rows(row | {"functions": [ADD]})) == preview(qwen, rows(TRACE))


def test_a_row_may_have_its_own_system_prompt_and_template_options(qwen, rows):
    row = {"messages": [ASKED, {"role": "assistant", "content": "4"}], "system": "Add."}
    (line,) = preview(qwen, rows(row | {"chat_template_kwargs": {"enable_thinking": False}}))
    assert line["prompt"].startswith("<|im_start|>system\nAdd.") and line["trained"] == "4<|im_end|>"


def test_preview_shows_the_prompt_of_a_budget_that_switches_thinking_on(config_of, tmp_path):
    model = templates.save_model("qwen3_5_nothink", tmp_path / "model")
    config = config_of(f"model.name={model}", "sampling.thinking_budget=2")
    line = next(token_lines(sapwood.EnvGroupBuilder.from_config(config), config))
    assert line["prompt"].endswith("assistant\n<think>\n")


def test_preview_shows_the_prompt_that_a_run_with_choices_samples_from(qwen, rows, config_of, monkeypatch):
    path = rows({"prompt": "2+2?", "answer": "4"})
    keys = (f"model.name={qwen}", f"env.path={path}", "env.holdout=0", "env.choices=[3,4]", "loop.iterations=1")
    config, sampled, sample = config_of(*keys), set(), sapwood.Policy.sample

    async def record(policy, prompt, params):
        sampled.add(policy.template.decode(prompt.tokens))
        return await sample(policy, prompt, params)

    monkeypatch.setattr(sapwood.Policy, "sample", record)
    sapwood.train(config)
    (line,) = token_lines(sapwood.EnvGroupBuilder.from_config(config), config)
    assert sampled == {line["prompt"]} and line["prompt"].endswith("assistant\n<think>\n\n</think>\n\n")
