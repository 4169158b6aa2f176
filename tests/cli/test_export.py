"""An export stands alone: `serve` and `chat` prompt it as it was trained, and its card says what it scored."""

import json
import shutil
from html.parser import HTMLParser

import pytest
import templates
import torch
import transformers
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from openai import OpenAI
from servers import KEY, PICK, service
from typer.testing import CliRunner

import sapwood
from sapwood import InputError
from sapwood.cli.main import app
from sapwood.commands.exported_model import ExportedModel
from sapwood.config.syntax import to_yaml
from sapwood.runs.saved_model import SavedModel

SYSTEM = 'Sort it: {"a": 1} costs ${5}.'
CHOICES = ["yes", "no"]


def command(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)


def with_config(run, folder, change):
    """A copy of the run, as if it had been saved with another config."""
    config = yaml.safe_load((path := shutil.copytree(run.folder, folder) / "config.yaml").read_text())
    change(config)
    path.write_text(to_yaml(config))
    return folder


def card_of(source, out, *flags):
    assert command("export", source, out, *flags).exit_code == 0
    return (out / "README.md").read_text()


@pytest.fixture(scope="module")
def run(folder_of, tmp_path_factory):
    """It has learnt to tell a from b, and has the exports `adapter` and `merged` beside it."""
    folder = tmp_path_factory.mktemp("exports")
    lines = (f"{i} {'ab'[i % 2] * 9},{CHOICES[1 - i % 2]}\n" for i in range(40))
    (folder / "rows.csv").write_text("prompt,answer\n" + "".join(lines))
    env = {"name": "dataset", "path": str(folder / "rows.csv"), "choices": CHOICES}
    run = sapwood.train(
        {
            "output_dir": str(folder / "run"),
            "model": {"name": str(folder_of("llama")), "lora_rank": 4, "lora_head": True, "device": "cpu"},
            "env": env | {"system": 'Sort it: {{"a": 1}} costs \\${{5}}.'},
            "loop": {"iterations": 15, "batch_size": 4, "group_size": 6, "learning_rate": 5e-3},
            "sampling": {"max_new_tokens": 4, "stop": ['"']},
            "eval": {"every_steps": 15},
            "checkpoint": {"every_steps": 10},
        }
    )
    command("export", run.folder, folder / "adapter")
    command("export", run.folder, folder / "merged", "--merge")
    return run


def test_a_served_export_answers_as_in_evaluation_and_an_older_one_as_before(run, tmp_path, folder_of):
    old = shutil.copytree(run.folder.with_name("merged"), tmp_path / "old")
    (old / "sapwood.json").unlink()
    offered = run.folder.with_name("adapter"), run.folder.with_name("merged"), old
    with service(tmp_path / "data", *(f"--model={path}" for path in offered)) as served:
        client = OpenAI(base_url=f"{served.url}/v1", api_key=KEY)

        def ask(model, text, system=None, **more):
            chat = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": text}]
            return client.chat.completions.create(model=model, messages=chat, temperature=0, logprobs=True, **more)

        episodes = [episode["calls"][0] for episode in run.rollouts.read(15, "eval")]
        assert {call["text"] for call in episodes} == set(CHOICES)
        for call in {call["text"]: call for call in episodes}.values():
            (system, user), replies = call["messages"], []
            assert system["content"] == SYSTEM
            by_hand = ask("old", user["content"], SYSTEM, extra_body={"choices": CHOICES})
            for reply in (ask("adapter", user["content"]), ask("merged", user["content"]), by_hand):
                (choice,) = reply.choices
                assert (choice.message.content, reply.usage) == (call["text"], by_hand.usage)
                replies.append(choice.logprobs.content[0].logprob)
            assert replies == pytest.approx([replies[0]] * 3, abs=1e-4)

        bare = ask("old", "Hi", max_tokens=8)
        assert bare.usage.prompt_tokens == len("user:Hiassistant:") + 2
        assert bare.choices[0].message.content not in CHOICES
        assert ask("merged", "Hi", "S").usage.prompt_tokens == bare.usage.prompt_tokens + len("system:S") + 1
        assert ask("merged", "Hi", extra_body={"choices": ["a", "b"]}).choices[0].message.content in ("a", "b")
        assert ask("merged", "Hi", max_tokens=8, extra_body={"choices": []}).choices[0].message.content not in CHOICES
        (call,) = ask("adapter", "Hi", tools=[PICK], tool_choice="required").choices[0].message.tool_calls
        assert json.loads(call.function.arguments)["side"] in ("a", "b")
        shape = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": ["longer than the cap"]}}}
        assert ask("adapter", "Hi", response_format=shape).choices[0].message.content == '"longer than the cap"'

        text, expected = episodes[0]["messages"][1]["content"], episodes[0]["text"]
        assert client.responses.create(model="adapter", input=text, temperature=0).output_text == expected
        body = {"model": "merged", "max_tokens": 9, "temperature": 0, "messages": [{"role": "user", "content": text}]}
        assert served.client.post("/v1/messages", json=body).json()["content"][0]["text"] == expected


@pytest.mark.slow
def test_a_served_export_keeps_its_cap_stops_and_template_options(config_of, tmp_path):
    folder = templates.save_model("qwen3", tmp_path / "model")
    settings = f"model.name={folder}", "env.choices=null", "chat.template_options.enable_thinking=false"
    run = sapwood.train(config_of(*settings, "loop.iterations=1"))
    (call,) = run.rollouts.read(1, "eval")[0]["calls"]
    command("export", run.folder, tmp_path / "capped")
    stop = call["text"][-1]
    stopped = with_config(run, tmp_path / "copy", lambda config: config["sampling"].update(stop=[stop]))
    command("export", stopped, tmp_path / "stopped")
    with service(tmp_path / "data", "--model", tmp_path / "capped", "--model", tmp_path / "stopped") as served:
        for model, expected in (("capped", call["text"]), ("stopped", call["text"].partition(stop)[0])):
            body = {"model": model, "messages": call["messages"], "temperature": 0}
            reply = served.client.post("/v1/chat/completions", json=body).json()
            assert reply["choices"][0]["message"]["content"] == expected


def test_chat_answers_from_an_export_as_in_evaluation(run):
    calls = [episode["calls"][0] for episode in run.rollouts.read(15, "eval")]
    lines = "".join(f"{call['messages'][1]['content']}\n/new\n" for call in calls)
    for name in ("adapter", "merged"):
        assert command("chat", run.folder.with_name(name), input=lines).stdout.split() == [x["text"] for x in calls]


def test_a_system_message_with_columns_is_kept_as_a_template_and_never_sent_unfilled(run, tmp_path):
    source = with_config(run, tmp_path / "run", lambda config: config["env"].update(system="For {team}"))
    assert "filled from a row:\n\n```text\nFor {team}\n```" in card_of(source, tmp_path / "out")
    assert ExportedModel.open(tmp_path / "out").prompting.system is None
    assert "Give one with --system" in command("chat", tmp_path / "out", input="").stderr


def test_an_agents_system_message_is_stored_as_the_agent_got_it(run, tmp_path):
    card_of(with_config(run, tmp_path / "run", lambda config: config["env"].update(name="agent")), tmp_path / "out")
    assert ExportedModel.open(tmp_path / "out").prompting.system == SYSTEM


def test_the_card_gives_the_exported_checkpoints_own_score_or_none(run, tmp_path):
    before, after = ([episode["reward"] for episode in run.rollouts.read(step, "eval")] for step in (0, 15))
    card, (first, last) = (run.folder.with_name("adapter") / "README.md").read_text(), run.evaluations()
    assert sum(before) < sum(after)
    for label, rewards, row in (("base model, step 0", before, first), ("this export, step 15", after, last)):
        assert (
            f"| {label} | {sum(rewards) / 10:.3f} ({row['reward_low']:.2f} to {row['reward_high']:.2f}) | 10 |" in card
        )
    assert f"paired over 10 tasks, is {(sum(after) - sum(before)) / 10:.3f} (" in card

    unscored = card_of(run.folder, tmp_path / "unscored", "--step", 10)
    assert "were not scored" in unscored
    assert "mean reward" not in unscored

    copy = shutil.copytree(run.folder, tmp_path / "run")
    (row,) = (row for row in sapwood.OfflineEvaluator(copy).evaluate() if row["global_step"] == 10)
    scored = card_of(copy, tmp_path / "scored", "--step", 10)
    assert f"| this export, step 10 | {row['reward_mean']:.3f} " in scored
    assert f"is {row['gain']:.3f} ({row['gain_low']:z.2f} to {row['gain_high']:z.2f})" in scored
    assert "The run went on to step 15" in scored


def test_the_card_and_the_record_can_be_published(run, tmp_path, monkeypatch):
    markup = "``` <script>x</script>\n# [a](http://example.com)\n````"
    monkeypatch.setenv("MY_API_KEY", "sk-from-the-environment")

    def change(config):
        config["model"]["name"] = "owner/base_model"
        config["env"] |= {"system": f"{markup} ${{oc.env:MY_API_KEY}}"}
        config["env"]["command"] = {"run": ["bot", "--api-key", "sk-in-a-flag-1", "-h", "db.corp.example"], "cwd": "."}
        config["env"]["reward"] = {"name": f"{tmp_path}/mine.py:score", "url": "http://judge.corp.example/v1"}
        config["env"]["reward"]["headers"] = {"X-Token": "sk-in-a-header"}

    out = tmp_path / "<b>*x*"
    card = card_of(with_config(run, tmp_path / "run", change), out)
    for text in (card, (out / "sapwood.json").read_text()):
        assert not [word for word in ("sk-", "corp", str(tmp_path.parent)) if word in text]

    class Tags(HTMLParser):
        def handle_starttag(self, tag, attrs):
            assert tag in ("h1", "h2", "p", "pre", "code", "table", "thead", "tbody", "tr", "th", "td")

    parsed, markdown = ModelCard(card), MarkdownIt().enable("table")
    Tags().feed(markdown.render(parsed.text))
    blocks = [token.content for token in markdown.parse(parsed.text) if token.type == "fence"]
    assert f"{markup} [hidden]\n" in blocks
    assert yaml.safe_load(blocks[-1])["env"]["reward"]["name"] == "…/mine.py:score"
    assert (parsed.data.base_model, parsed.data.library_name) == ("owner/base_model", "peft")
    local = run.folder.with_name("merged") / "README.md"
    assert ModelCard.load(local).data.base_model is None
    assert (
        str(run.folder.parents[1])
        not in local.read_text() + run.folder.with_name("adapter").joinpath("README.md").read_text()
    )


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_each_cards_script_loads_the_trained_model(run, folder_of, monkeypatch):
    monkeypatch.chdir(run.folder.parent)
    logits = []
    for name in ("adapter", "merged"):
        script = (run.folder.with_name(name) / "README.md").read_text().split("```python")[1].partition("```")[0]
        exec(script.replace(f"…/{folder_of('llama').name}", str(folder_of("llama"))), made := {})
        logits.append(made["model"](**made["tokenizer"]("Hi", return_tensors="pt")).logits)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
    assert "FROM ." in run.folder.with_name("merged").joinpath("Modelfile").read_text()


def test_an_adapter_export_merges_later_as_its_run_does(run, tmp_path):
    adapter, merged = run.folder.with_name("adapter"), run.folder.with_name("merged")
    card_of(adapter, tmp_path / "merged", "--merge")
    ours, theirs = (transformers.AutoModelForCausalLM.from_pretrained(x) for x in (tmp_path / "merged", merged))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    for name in ("README.md", "sapwood.json"):
        assert (tmp_path / "merged" / name).read_text() == (merged / name).read_text()
    for source, message in ((adapter, "already an adapter"), (merged, "already a whole model")):
        with pytest.raises(InputError, match=message):
            command("export", source, tmp_path / "again")


@pytest.mark.slow
def test_a_run_on_an_export_is_prompted_and_exported_by_its_own_config(run, config_of, tmp_path):
    own = f"model.name={run.folder.with_name('merged')}", "env.choices=[maybe, no]", "loop.iterations=1"
    command("export", sapwood.train(config_of(*own)).folder, tmp_path / "second", "--merge")
    prompting = ExportedModel.open(tmp_path / "second").prompting
    assert (prompting.system, prompting.choices, prompting.stops) == (None, ["maybe", "no"], ())


def test_gguf_is_written_alone_or_beside_a_merge(run, tmp_path):
    card = card_of(run.folder, tmp_path / "alone", "--gguf")
    names = {path.name for path in (tmp_path / "alone").iterdir()}
    assert (names, "from_pretrained" in card) == ({"model.gguf", "Modelfile", "README.md", "sapwood.json"}, False)
    card_of(run.folder.with_name("adapter"), tmp_path / "both", "--gguf", "--merge")
    assert ExportedModel.open(tmp_path / "both").prompting == SavedModel.find(run.folder).prompting
    assert (tmp_path / "both/model.gguf").is_file()
    with pytest.raises(InputError, match="doesn't run a GGUF"):
        command("chat", tmp_path / "alone")
    assert not list(tmp_path.glob(".*"))


def test_the_first_format_opens_and_a_newer_or_damaged_one_is_refused(run, tmp_path, request):
    folder = shutil.copytree(run.folder.with_name("adapter"), tmp_path / "adapter")
    stored = (request.path.parents[1] / "promises/export_1.json").read_text()
    (folder / "sapwood.json").write_text(stored)
    opened = ExportedModel.open(folder)
    prompting, rows = opened.prompting, opened.prompting.rows
    assert (prompting.system, prompting.choices, prompting.stops) == ("Is it {urgent}?", CHOICES, ("7", 7))
    assert (prompting.thinking_budget, prompting.max_tokens, prompting.image_size) == (32, 64, 224)
    assert (prompting.chat.template_options, opened.config.quantization) == ({"enable_thinking": True}, "nf4")
    assert (rows.system, rows.prompt, rows.image, rows.data_version) == ("Is it {{urgent}}?", "{body}", "photo", 1)
    training = opened.record.training
    assert (opened.record.base_model, training.step, training.notes) == ("owner/base", 2, ["A note."])
    assert (training.config, training.start.mean, training.score.mean) == ({"seed": 0}, 0.5, 0.75)
    assert (training.gain.mean, training.gain.tasks) == (0.25, 4)
    for text, message in ((stored.replace('"format_version": 1', '"format_version": 99'), "newer"), ("{", "damaged")):
        (folder / "sapwood.json").write_text(text)
        with pytest.raises(InputError, match=message):
            command("chat", folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "setting"),
    [("llama", "quantization=nf4"), ("qwen3_moe", "lora_experts=true"), ("gpt2", "lora_mlp=false")],
)
def test_an_adapter_export_computes_what_its_checkpoint_does(config_of, folder_of, tmp_path, architecture, setting):
    run = sapwood.train(config_of(f"model.name={folder_of(architecture)}", f"model.{setting}"))
    command("export", run.folder, tmp_path / "out")
    samplers = ExportedModel.open(tmp_path / "out").sampler(), SavedModel.find(run.folder).sampler()
    ours, theirs = ([token.logprob for token in sampler.rank_prompt([5, 6, 7, 8, 9], 0)] for sampler in samplers)
    assert ours == pytest.approx(theirs, abs=1e-5)
