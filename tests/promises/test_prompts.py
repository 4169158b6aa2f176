"""A run keeps the prompts that it was trained with, when it is resumed and when it is served."""

import pytest
import templates
import yaml
from servers import service, wait_for

import sapwood
from sapwood.chat.turn import ToolSpec, Turn
from sapwood.commands.launch import resumed_config
from sapwood.config.saving import saved_form
from sapwood.runs.run_folder import Run
from sapwood.runs.saved_model import SavedModel
from sapwood.service.job_folder import JobFolder

HELLO = [{"role": "user", "content": "Hi"}]
GENERIC_FORM = (
    '<|im_start|>system\nYou can call these tools:\n{"name": "wait", "description": "", '
    '"parameters": {"type": "object", "properties": {}}}\nWrite a call as:\n'
    '<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call><|im_end|>\n'
    "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>\n"
)
"""What the first release gave Qwen3.5."""


def test_a_run_of_the_first_release_keeps_the_generic_calls_and_a_new_one_has_its_own(config_of, tmp_path):
    folder = templates.save_model("qwen3_5_think", tmp_path / "model")
    run = sapwood.train(config_of(f"model.name={folder}", "loop.iterations=1", "eval.every_steps=0"))
    model = sapwood.Model(folder, device="cpu")

    def prompts():
        template = SavedModel.find(run.folder).prompting.template(model)
        turns = Turn(HELLO, [ToolSpec("wait")]), template.turn([*HELLO, {"role": "assistant", "content": "So"}])
        return [template.decode(template.prepare(turn).tokens) for turn in turns]

    with_tools, prefilled = prompts()
    assert "<function=example_function_name>" in with_tools and prefilled.endswith("So")
    saved = yaml.safe_load(run.config_path.read_text())
    del saved["chat"], saved["sampling"]["thinking_budget"]
    run.config_path.write_text(yaml.safe_dump(saved))
    assert resumed_config(run.folder, []).chat.version == 1
    sapwood.resume(run.folder, ["loop.iterations=2"])
    with_tools, prefilled = prompts()
    assert with_tools == GENERIC_FORM and prefilled.endswith("So<|im_end|>\n<|im_start|>assistant\n<think>\n")


@pytest.mark.slow
def test_a_jobs_model_is_served_with_its_template_options(config_of, tmp_path):
    folder = templates.save_model("qwen3_5_think", tmp_path / "model", "Four")
    env = {"name": "math_tasks", "tasks": [{"prompt": "2+2?", "answer": 4}]}
    config = {"model": {"name": folder}, "env": env, "loop": {"iterations": 1, "batch_size": 1, "group_size": 2}}
    config["chat"] = {"template_options": {"enable_thinking": False}}
    with service(tmp_path / "data", "--model", folder) as server:
        job = server.client.post("/api/rl/jobs", json={"config": config}).json()
        model = wait_for(lambda: server.client.get(f"/api/rl/jobs/{job['job_id']}").json().get("model_id"))
        replies = (
            server.client.post("/v1/chat/completions", json={"model": x, "messages": HELLO}) for x in (folder, model)
        )
        base, trained = (reply.json()["choices"][0]["message"] for reply in replies)
    assert (base["reasoning_content"], base["content"], trained["content"]) == ("Four", "", "Four")


def test_a_job_that_the_first_release_queued_starts_as_it_would_be_resumed(config_of, tmp_path):
    job = JobFolder(tmp_path, "job")
    job.path.mkdir(parents=True)
    saved = {key: value for key, value in saved_form(config_of()).items() if key != "chat"}
    (job.path / "config.yaml").write_text(yaml.safe_dump(saved))
    _, path, *overrides = job.prepare_command(Run(tmp_path / "run"))
    assert sapwood.load_config(path, overrides).chat.version == 1
