"""Template options, thinking budgets and a turn's end in the real sampler, and what rewards are given."""

import asyncio
import json
import pickle

import numpy as np
import pytest
import templates
import tiny
import transformers
from templates import tokenizer_for

import sapwood
from sapwood import Completion, InputError, Model, SamplingClient, SamplingParams
from sapwood.api.openai_requests import ChatRequest
from sapwood.chat.template import ChatTemplate
from sapwood.chat.turn import Reply, Schema, ToolCall, ToolSpec, Turn
from sapwood.config.sections import ChatConfig
from sapwood.core.records import Call, Sample, Score
from sapwood.engine.model.grammars import Grammars
from sapwood.text.datums import scoring_datum
from sapwood.text.rollout.policy import Policy
from sapwood.text.rollout.scripted_policy import ScriptedPolicy

HELLO = [{"role": "user", "content": "Hi"}]
LOOK = ToolSpec("look", "Looks.", Schema({"type": "object", "properties": {"at": {"type": "string"}}}))


def template_for(name, **settings):
    return ChatTemplate(tokenizer_for(name), [tiny.EOS], config=ChatConfig(**settings))


def policy_for(folder, max_tokens=40, budget=None, **settings):
    sampler = SamplingClient(model := Model(folder, device="cpu"))
    template = ChatTemplate(model.tokenizer, model.eos_ids, config=ChatConfig(**settings), thinking_budget=budget)
    return Policy(sampler.submit, template, SamplingParams(max_tokens=max_tokens), 0, sampler)


def prompt_of(template, **body):
    return template.decode(template.prepare(ChatRequest.model_validate({"messages": HELLO} | body).turn()).tokens)


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("qwen3", "assistant\n<think>\n\n</think>\n\n"),
        ("qwen3_thinking_2507", "assistant\n<think>\n\n</think>\n\n"),  # it has no switch
        ("glm4_7", "<|assistant|></think>"),
        ("gptoss", "assistant<|channel|>final<|message|>"),
    ],
)
def test_thinking_is_switched_off_by_the_config_or_the_request(name, ending):
    off = {"enable_thinking": False}
    assert prompt_of(template_for(name, template_options=off)).endswith(ending)
    assert prompt_of(template_for(name), chat_template_kwargs=off).endswith(ending)
    assert prompt_of(template_for(name), reasoning_effort="none").endswith(ending)
    assert not prompt_of(
        template_for(name, template_options=off), chat_template_kwargs={"enable_thinking": True}
    ).endswith(ending)


def test_any_option_reaches_the_template():
    assert "Reasoning: high" in prompt_of(template_for("gptoss"), reasoning_effort="high")
    assert "Reasoning: low" in prompt_of(template_for("gptoss", template_options={"reasoning_effort": "low"}))
    assert "I am Fred" in prompt_of(template_for("gptoss"), chat_template_kwargs={"model_identity": "I am Fred"})
    for switch in ("thinking", "enable_thinking"):
        assert prompt_of(template_for("deepseekv3_v5"), chat_template_kwargs={switch: True}).endswith("<think>")


def test_an_option_that_would_do_nothing_is_named(config_of, caplog):
    with pytest.raises(InputError, match=r"chat\.template_options: reasoning_efort would be ignored"):
        template_for("gptoss", template_options={"reasoning_efort": "low"})
    with pytest.raises(InputError, match="must be true or false"):
        config_of("chat.template_options.enable_thinking=nope")
    with pytest.raises(InputError, match="no room to answer"):
        config_of("sampling.thinking_budget=6")
    with pytest.raises(InputError, match="chat_template can't be set"):
        prompt_of(template_for("qwen3"), chat_template_kwargs={"chat_template": "{{ 1 }}"})
    prompt_of(template_for("qwen3"), chat_template_kwargs={"an_odd_option": 1})  # clients send these to any model
    prompt_of(template_for("mistral_large_4"), reasoning_effort="none")
    assert "no option 'an_odd_option'" in caplog.text and "may still think" in caplog.text


def test_a_request_continues_its_last_message_only_if_it_asks_to():
    chat, template = [*HELLO, {"role": "assistant", "content": "So", "reasoning": "Hm"}], template_for("qwen3_5_think")
    assert prompt_of(template, messages=chat).endswith("So<|im_end|>\n<|im_start|>assistant\n<think>\n")
    for asking in ({"continue_final_message": True}, {"add_generation_prompt": False}):
        assert prompt_of(template, messages=chat, **asking).endswith("<think>\nHm\n</think>\n\nSo")
    with pytest.raises(InputError, match="must end with it"):
        prompt_of(template, continue_final_message=True)
    prompt = template.prepare(template.turn([*HELLO, {"role": "assistant", "content": "<think>\nLet me"}]))
    assert template.decode(prompt.tokens).endswith("assistant\n<think>\nLet me")
    assert prompt.reader.read(" see.</think>4") == Reply("4", "see.")


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3", "gemma4", "gptoss"])
def test_a_budget_closes_the_thought_and_a_constraint_then_holds(name, tmp_path):
    folder = templates.save_model(name, tmp_path)
    policy = policy_for(folder, budget=5, template_options={"enable_thinking": True})

    async def ask():
        return await asyncio.gather(*(policy.chat(HELLO, choices=["yes", "no"]) for _ in range(8)))

    marks = policy.template.dialect.thinking
    answered = [reply for reply in asyncio.run(ask()) if len(reply.tokens) > 5]  # a random model may stop at any time
    assert len(answered) > 5
    for reply in answered:
        assert reply.text.answer in ("yes", "no") and reply.text.startswith(marks.open)
        assert reply.text.endswith(marks.close + marks.gap + marks.answer_head + reply.text.answer)
    call = next(call for call in policy.calls if len(call.sample.tokens) > 5)
    assert call.free[:5] == [0, 1, 2, 3, 4] and 5 not in call.free  # the forced close carries no loss
    scored = sapwood.TrainingClient(Model(folder, device="cpu")).forward([scoring_datum(call)]).logprobs[0]
    np.testing.assert_allclose(scored, [call.sample.logprobs[i] for i in call.free], atol=1e-4)


def test_a_budget_closes_only_a_thought_that_is_open(tmp_path):
    def reply(name, says, **options):
        folder = templates.save_model(name, tmp_path / str(len(list(tmp_path.iterdir()))), says)
        return asyncio.run(policy_for(folder, max_tokens=9).chat(HELLO, thinking_budget=1, **options)).text

    assert reply("qwen3_5_think", "Hmm") == "<think>\nHmm\n</think>\n\nHmm"
    assert reply("qwen3", "<think>Hmm") == "<think>Hmm\n</think>\n\n<think>Hmm"
    assert reply("qwen3", "Four") == "Four"
    assert reply("qwen3_5_think", "Hmm</think>4") == "<think>\nHmm</think>4"
    assert reply("qwen3_5_think", "Four", template_options={"enable_thinking": False}) == "Four"


def test_a_constraint_begins_where_the_model_ends_its_own_thought(tmp_path):
    policy = policy_for(templates.save_model("qwen3_5_think", tmp_path, "Hmm</think>"))
    thinking = asyncio.run(policy.chat(HELLO, regex="[0-9]", template_options={"enable_thinking": True})).text
    assert (thinking.thinking, thinking.answer.isdecimal()) == ("Hmm", True)
    assert asyncio.run(policy.chat(HELLO, regex="[0-9]")).text.isdecimal()  # by default it doesn't think


def test_a_turn_ends_where_the_template_ends_it(tmp_path):
    policy = policy_for(templates.save_model("qwen2_5_base", tmp_path / "a", "<|im_end|>"))
    end = tokenizer_for("qwen2_5_base").convert_tokens_to_ids("<|im_end|>")
    reply = asyncio.run(policy.chat(HELLO))
    assert (reply.text, reply.tokens) == ("", (end,))
    assert asyncio.run(policy.chat(HELLO, regex="a+")).tokens[-1] == end


def test_ids_that_the_tokenizer_lacks_are_never_sampled(tmp_path):
    model = Model(tiny.save_model("llama", tmp_path), device="cpu")
    samples = tiny.sample(SamplingClient(model), [tiny.BOS, 50], 16, max_tokens=40)
    assert max(token for sample in samples for token in sample.tokens) < len(model.tokenizer) < model.vocab_size
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    logits = plain(model.inputs(np.array([[tiny.BOS, 50]]), {})["input_ids"]).logits[0, -1, : len(model.tokenizer)]
    for sample in samples:
        assert sample.logprobs[0] == pytest.approx(logits.log_softmax(0)[sample.tokens[0]].item(), abs=1e-4)
        assert len(sample.allowed[0]) == len(model.tokenizer)


@pytest.mark.parametrize(
    ("reward", "options"),
    [
        ("exact_match", {}),
        ("number_match", {}),
        ("token_f1", {}),
        ("regex", {"pattern": "4", "whole": True}),
        ("json_schema", {"schema": {"const": 4}}),
    ],
)
def test_built_in_rewards_judge_the_answer(reward, options):
    def score(text):
        return Score.of(sapwood.get_reward(reward)(text, {"answer": "4"}, **options)).reward

    reader = template_for("mistral_medium_3_5").prepare(Turn(HELLO)).reader
    assert score(reader.completion("[THINK]5?[/THINK]4")) == score("<think>5?</think>\n4") == 1
    assert score(reader.completion("[THINK]4")) == score("<think>4") == 0


def test_a_pattern_for_the_format_sees_the_thinking():
    completion = pickle.loads(pickle.dumps(Completion("<think>a</think>b", "a", "b")))
    assert (completion, completion.thinking, completion.answer) == ("<think>a</think>b", "a", "b")
    assert sapwood.get_reward("regex")(completion, {}, pattern=r"^<think>.*<\/think>") == 1


def test_a_users_reward_gets_the_whole_reply_and_its_parts(config_of, tmp_path):
    (tmp_path / "parts.py").write_text(
        "def check(reply, row):\n"
        "    return (reply, reply.thinking, reply.answer) == ('<think>\\nyes?</think>no', 'yes?', 'no')\n"
    )
    model = templates.save_model("qwen3_5_think", tmp_path / "model", "yes?</think>no")
    rewards = f"env.reward=[exact_match, '{tmp_path / 'parts.py'}:check']"
    run = sapwood.train(
        config_of(f"model.name={model}", "env.choices=null", rewards, "loop.iterations=1", "eval.every_steps=0")
    )
    assert run.metrics()[0]["reward"] == 2


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("qwen3_8", "Hm\n</think>\n\nYes"),
        ("nemotron_3_nano", "Hm\n</think>\nYes"),
        ("olmo3_think", "Hm</think>Yes"),
        ("gptoss", "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes"),
    ],
)
def test_a_reply_sent_back_as_text_is_written_as_its_message_would_be(name, said):
    template = template_for(name)
    text = template.prepare(Turn(HELLO)).reader.completion(said)
    parts = {"content": "Yes", "reasoning_content": "Hm"} if template.dialect.reasoning_key else {"content": text}
    own = tokenizer_for(name).apply_chat_template(
        [*HELLO, {"role": "assistant"} | parts, *HELLO], tokenize=False, add_generation_prompt=True
    )
    for content in (text, said):
        assert template.decode(template.encode([*HELLO, {"role": "assistant", "content": content}, *HELLO])) == own


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("llama3_1", '<|python_tag|>{"name": "look", "parameters": {"at": "sky"}}'),
        ("llama3_1", '{"type": "function", "name": "look", "parameters": {"at": "sky"}}'),
        ("gptoss", '<|channel|>commentary to=functions.look <|constrain|>json<|message|>{"at": "sky"}'),
        ("gptoss", ' to=functions.look<|channel|>commentary<|message|>{"at": "sky"}'),
        ("qwen3_coder", "<tool_call><function=look><parameter=at>sky</parameter></function></tool_call>"),
        ("glm4moe", "<tool_call>look<arg_key>at</arg_key> <arg_value>sky</arg_value></tool_call>"),
        ("lfm2", "<|tool_call_start|>[look(at = 'sky', )]<|tool_call_end|>"),
        ("gemma4", '<|tool_call>call:look{ at: <|"|>sky<|"|> }<tool_call|>'),
    ],
)
def test_calls_are_read_as_models_vary_them_and_a_cut_one_is_never_made(name, said):
    reader = template_for(name).prepare(Turn(HELLO, [LOOK])).reader
    assert reader.read(said) == Reply("", "", (ToolCall("look", '{"at": "sky"}'),))
    for end in range(len(said)):
        assert reader.read(said[:end], whole=False) == Reply()
        assert reader.read(said[:end]).tool_calls in ((), reader.read(said).tool_calls)


def test_an_argument_may_hold_its_own_closing_tag():
    reader = template_for("qwen3_coder").prepare(Turn(HELLO, [LOOK])).reader
    said = "<tool_call>\n<function=look>\n<parameter=at>\na</parameter>b\n</parameter>\n</function>\n</tool_call>"
    assert json.loads(reader.read(said).tool_calls[0].arguments) == {"at": "a</parameter>b"}


def test_a_template_in_an_unknown_form_keeps_its_reasoning_and_says_that_it_falls_back(caplog):
    tokenizer = tiny.make_tokenizer()
    calls = (
        "{{ m.reasoning_content }}{% for c in m.tool_calls or [] %}!{{ c.function.name }}{% endfor %}{{ eos_token }}"
    )
    tokenizer.chat_template = "{{ tools }}" + tiny.CHAT_TEMPLATE.replace("{{ eos_token }}", calls)
    template = ChatTemplate(tokenizer)
    made = {"role": "assistant", "reasoning_content": "Why not", "tool_calls": [{"function": {"name": "look"}}]}
    text = template.decode(template.prepare(Turn([*HELLO, made], [LOOK])).tokens)
    assert "Why not" in text and '{"name": "look", "arguments": {}}' in text and "unknown form" in caplog.text


def test_a_cap_below_the_budget_still_leaves_an_answer(tmp_path):
    policy = policy_for(templates.save_model("qwen3_5_think", tmp_path), budget=2500)
    reply = asyncio.run(policy.chat(HELLO, regex="[0-9]", max_tokens=8))
    assert reply.answer.isdecimal() and policy.calls[0].free[:6] == [0, 1, 2, 3, 4, 5] and reply.stop_reason == "stop"


@pytest.mark.parametrize("name", ["qwen3_5_nothink", "gemma4", "deepseekv3_v5", "mistral_medium_3_5"])
def test_the_switch_and_a_budget_reach_every_kind_of_template(name):
    template = template_for(name)
    on, off = (prompt_of(template, chat_template_kwargs={"enable_thinking": is_on}) for is_on in (True, False))
    assert prompt_of(template, thinking_budget=9) == on != off == prompt_of(template, reasoning_effort="none")


@pytest.mark.parametrize(
    ("name", "option"), [("qwen3_5_think", "think"), ("qwen3_5_think", "reasoning"), ("gptoss", "final")]
)
def test_a_word_of_the_template_is_no_option(name, option):
    with pytest.raises(InputError, match="has no such option"):
        template_for(name, template_options={option: False})


@pytest.mark.parametrize("name", ["gemma4_v7", "deepseek_r1_distill", "olmo3_think", "qwen3_5_think", "glm5_3"])
def test_with_thinking_off_a_turn_is_learnt_after_the_prompt_that_is_sampled(name):
    template = template_for(name, template_options={"enable_thinking": False})
    prompt, target = template.demonstration(HELLO, {"role": "assistant", "content": "Yes"})
    assert (prompt, template.decode(target[:-1])) == (template.encode(HELLO), "Yes")


def test_a_thought_that_the_template_trims_keeps_its_sampled_tokens():
    template, tokenizer = template_for("qwen3_5_think"), tokenizer_for("qwen3_5_think")
    prompt, text = template.encode(HELLO), "cat  \n</think>\n\nYes"
    tokens = [*tokenizer.convert_tokens_to_ids(list("cat")), *tokenizer.encode(text[3:], add_special_tokens=False)]
    previous = Call((), tuple(prompt), Sample(tuple(tokens), (), (), text, "stop"), 1.0, 0)
    chat = [*HELLO, {"role": "assistant", "content": text}, {"role": "tool", "content": "1"}]
    spliced, fresh = template.encode(chat, previous), template.encode(chat)
    assert spliced[len(prompt) :][:3] == tokens[:3] and template.decode(spliced) == template.decode(fresh)


def test_a_reply_that_is_all_thought_is_no_answer_in_a_tool_loop(tmp_path):
    policy = policy_for(templates.save_model("qwen3_5_think", tmp_path, "Hmm"))
    transcript = asyncio.run(policy.use_tools(HELLO, [sapwood.tool("wait")(lambda: "")], max_turns=2))
    assert (transcript.answer, transcript.failed_calls) == (None, 2)


def test_a_scripted_policy_takes_any_options():
    asking = ScriptedPolicy(lambda chat: "Yes").chat(HELLO, template_options={"reasoning_effort": "low"})
    assert asyncio.run(asking).answer == "Yes"


@pytest.mark.parametrize("name", ["qwen3_5_think", "olmo3_instruct", "gemma4"])
def test_references_and_odd_names_are_constrained_and_read(name):
    properties = {"first name": {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}}
    properties["all"] = {"type": "array", "items": {"$ref": "#/properties/first%20name"}, "minItems": 1, "maxItems": 1}
    tool = ToolSpec("mcp/look", "", Schema({"type": "object", "properties": properties, "required": [*properties]}))
    template, tokenizer = template_for(name), tokenizer_for(name)
    prompt = template.prepare(Turn(HELLO, [tool], required=True))
    constraint, tokens = Grammars(tokenizer, len(tokenizer), (tiny.EOS,)).start(prompt.constrain(SamplingParams())), []
    while (token := min(constraint.allowed())) != constraint.eos:
        tokens.append(token)
        constraint.consume(token)
    (call,) = prompt.reader.read(template.decode(tokens)).tool_calls
    assert (call.name, json.loads(call.arguments)) == ("mcp/look", {"first name": {"a": 1}, "all": [{"a": 1}]})


def test_a_message_that_the_template_has_no_place_for_is_mapped_or_reported(caplog):
    template = template_for("qwen3")
    assert template.decode(template.encode([{"role": "developer", "content": "Terse"}, *HELLO])).startswith(
        "<|im_start|>system\nTerse"
    )
    template_for("gptoss").encode([*HELLO, {"role": "system", "content": "Terse"}])
    assert "leaves out a system message" in caplog.text
