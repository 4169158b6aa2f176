"""Data sets with images train, evaluate and export."""

import asyncio
import base64
import json

import PIL.Image
import pytest
import tiny
import transformers

import sapwood
from sapwood.cluster.worker_config import WorkerConfig
from sapwood.commands.export import export
from sapwood.runs.saved_model import SavedModel


@pytest.fixture
def config_of(config_of, folder_of, tmp_path):
    """The reply should say whether the picture is bright."""
    (tmp_path / "pictures").mkdir()
    for number in range(12):
        PIL.Image.fromarray(tiny.picture(number) // 8 + number % 2 * 220).save(tmp_path / f"pictures/{number}.png")
    rows = "".join(f"pictures/{number}.png,{'yes' if number % 2 else 'no'}\n" for number in range(12))
    (tmp_path / "rows.csv").write_text("photo,answer\n" + rows)
    own = f"model.name={folder_of('idefics3')}", "model.image_size=32", "env.image=photo", "env.prompt=Bright?"
    return lambda *overrides: config_of(*own, *overrides)


def tasks(config):
    return config.env.bind()().tasks()


def test_grpo_learns_from_an_image_column_and_the_run_resumes_and_exports(config_of, tmp_path):
    run = sapwood.train(config_of("loop.iterations=24", "loop.batch_size=4", "loop.learning_rate=5e-3"))
    assert run.evaluations()[0]["reward_mean"] < run.evaluations()[-1]["reward_mean"] == 1
    assert max(line["logprob_gap"] or 0 for line in run.metrics()) < 1e-4
    assert run.rollouts.read(1, "train")[0]["calls"][0]["messages"][0]["images"][0].startswith("[image 56x40 ")
    assert "ForImageTextToText" in export(SavedModel.find(run.folder), tmp_path / "out", merge=True)
    transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "out").chat_template == tiny.PARTS_TEMPLATE

    for number in range(12):
        PIL.Image.fromarray(tiny.picture(number)).save(tmp_path / f"pictures/{number}.png")
    with pytest.raises(sapwood.InputError, match="changed"):
        sapwood.resume(run.folder, ["loop.iterations=25"])


def test_a_cell_is_a_path_a_data_url_or_a_list(config_of, tmp_path):
    content = (tmp_path / "pictures/1.png").read_bytes()
    url = f"data:image/png;base64,{base64.b64encode(content).decode()}"
    cells = [" pictures\\1.png", url, {"path": "pictures/1.png"}, ["pictures/1.png", url], '["pictures/1.png"]']
    (tmp_path / "rows.json").write_text(json.dumps([{"photo": cell, "answer": "no"} for cell in cells]))
    found = [task.messages[0]["images"] for task in tasks(config_of(f"env.path={tmp_path / 'rows.json'}"))]
    assert found == [[sapwood.Image(content)] * count for count in (1, 1, 1, 2, 1)]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("", "has no image"),
        ("pictures/99.png", "No such file"),
        ("rows.csv", "not an image"),
        ("../1.png", "not in the data's folder"),
        ("http://127.0.0.1/1.png", "fetches no URL"),
    ],
)
def test_a_bad_cell_names_its_row(config_of, tmp_path, cell, message):
    (tmp_path / "rows.csv").write_text(f"photo,answer\npictures/1.png,yes\n{cell},no\n")
    with pytest.raises(sapwood.InputError, match=f"(line|row) [23].*{message}"):
        tasks(config_of())


def test_supervised_chats_take_images(config_of, tmp_path):
    parts = [{"type": "text", "text": "Bright?"}, {"type": "image", "text": None}]
    chat = [{"role": "user", "content": parts}, {"role": "assistant", "content": "yes"}]
    (tmp_path / "chats.json").write_text(json.dumps([{"messages": chat, "photo": f"{n}.png"} for n in range(4)]))
    env = {"name": "supervised", "path": tmp_path / "chats.json", "image": "photo"}
    env |= {"image_folder": tmp_path / "pictures", "holdout": 0}
    loop = {"iterations": 3, "batch_size": 4, "learning_rate": 1e-2}
    run = sapwood.train({"output_dir": tmp_path / "run", "model": config_of().model, "env": env, "loop": loop})
    assert run.metrics()[-1]["loss"] < run.metrics()[0]["loss"]
    assert run.metrics()[0]["tokens_sampled"] == 4 * len([" ", "yes", "</s>"])  # as the template writes a reply


def test_a_reward_sees_a_choice_without_the_templates_space(config_of, tmp_path):
    (tmp_path / "score.py").write_text("def reward(completion, row):\n    return float(completion in ('yes', 'no'))")
    run = sapwood.train(config_of(f"env.reward={tmp_path / 'score.py'}:reward", "loop.iterations=1"))
    assert run.metrics()[0]["reward"] == 1
    assert {episode["calls"][0]["text"] for episode in run.rollouts.read(1, "train")} == {" yes", " no"}


def test_a_scripted_player_sees_the_images(config_of):
    policy = sapwood.ScriptedPolicy(lambda chat: str(chat[0]["images"][0].size))
    assert asyncio.run(policy.chat(tasks(config_of())[0].messages)).text == "(56, 40)"


def test_a_worker_with_a_copy_of_the_data_finds_the_images_where_they_were(config_of, tmp_path):
    job, root = WorkerConfig.of(config_of("cluster.address=local"), None), tmp_path / "worker"
    (copy := root / (tmp_path / "rows.csv").relative_to("/")).parent.mkdir(parents=True)
    copy.write_text("photo,answer\npictures/1.png,yes\n")
    assert [task.messages[0]["images"] for task in tasks(job.config(root))] == [
        [sapwood.Image(tmp_path / "pictures/1.png")]
    ]


@pytest.mark.parametrize("many", [False, True])
def test_a_hub_data_sets_images_stay_files_bytes(config_of, tmp_path, monkeypatch, many):
    datasets, content = pytest.importorskip("datasets"), (tmp_path / "pictures/1.png").read_bytes()
    rows = datasets.Dataset.from_dict(
        {"photo": [[{"bytes": content, "path": None}] if many else {"bytes": content, "path": None}], "answer": ["no"]}
    )
    rows = rows.cast_column("photo", [datasets.Image()] if many else datasets.Image())
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: rows)
    assert tasks(config_of("env.path=hf://a/b"))[0].messages[0]["images"] == [sapwood.Image(content)]
