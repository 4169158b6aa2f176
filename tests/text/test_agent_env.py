"""The `agent` environment: what a function or a command is given, how it may end, and real clients in training."""

import asyncio
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from random import Random

import psutil
import pytest
import tiny

import sapwood
from sapwood import InputError, SapwoodError, ScriptedPolicy
from sapwood.config.permissions import Permissions, restricted_to
from sapwood.config.saving import config_to_yaml
from sapwood.config.sections import ScoringConfig
from sapwood.runs.conditions import Conditions

ASK = """
import json, os, sys, urllib.request

def ask(text, url=None, **more):
    body = json.dumps({"messages": [{"role": "user", "content": text}], **more}).encode()
    with urllib.request.urlopen((url or os.environ["OPENAI_BASE_URL"]) + "/chat/completions", body) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]
"""
AWKWARD = '-rf; echo $(id) `id` "quoted" {row} é'


@pytest.fixture
def env_of(tmp_path):
    """An agent's environment, from the source of agent.py. Its one row's answer is "yes"."""

    def make(source="", rows=({"question": AWKWARD, "answer": "yes", "shop": 7},), **options):
        (tmp_path / "agent.py").write_text(ASK + source)
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        agent = {} if "command" in options else {"function": "agent.py:agent"}
        env = {"name": "agent", "path": "rows.jsonl", "prompt": "{question}", **agent, **options}
        (tmp_path / "run.yaml").write_text(json.dumps({"env": env}))
        return sapwood.load_config(tmp_path / "run.yaml").env.bind()()

    return make


def play(env, reply="yes", episodes=1):
    """The last episode's score, and the text of each of its calls."""

    async def run():
        (task,), policies = env.tasks(), [ScriptedPolicy(lambda chat: reply) for _ in range(episodes)]
        await env.start(ScoringConfig())
        try:
            async with asyncio.timeout(60):
                scores = await asyncio.gather(*(env.episode(task, policy, Random(0)) for policy in policies))
        finally:
            await env.close()
        return scores[-1], [call.messages[-1]["content"] for call in policies[-1].calls]

    return asyncio.run(run())


def python(*arguments):
    return [sys.executable, "-S", "agent.py", *arguments]


@pytest.mark.parametrize(
    ("source", "asked"),
    [
        ("def agent(prompt, base_url): return ask(prompt, base_url)", AWKWARD),
        ("def agent(text, base_url, retries=3): return ask(text, base_url)", AWKWARD),
        ("def agent(question, shop, *, base_url): return ask(f'{shop + 1}', base_url)", "8"),
        ("def agent(**given): return ask(given['messages'][0]['role'], given['base_url'])", "user"),
        ("def agent(row, anthropic_base_url): return ask(str(row['shop']), anthropic_base_url + '/v1')", "7"),
        ("def agent(prompt, base_url): ask('the last reply is scored', base_url)", "the last reply is scored"),
        ("async def agent(prompt, base_url): return ask('a blocking client', base_url)", "a blocking client"),
    ],
)
def test_a_function_is_given_what_its_parameters_name(env_of, source, asked):
    score, calls = play(env_of(source), episodes=2)
    assert (score.reward, calls) == (1, [asked])


def test_a_client_that_is_never_closed_holds_no_connection(env_of):
    source = """
import http.client, urllib.parse
def agent(prompt, base_url):
    url = urllib.parse.urlsplit(base_url)
    connection = http.client.HTTPConnection(url.netloc)
    connection.request("GET", url.path + "/models")
    connection.getresponse().read()
    return ask(repr(connection.sock), base_url)
"""
    assert play(env_of(source))[1] == ["None"]


def test_a_reward_in_trls_form_gets_messages_however_few_turns_the_agent_took(env_of):
    source = """
def agent(prompt, base_url): return ask(prompt, base_url)
def reward(completions, **kwargs): return [len(completion[-1]["content"]) for completion in completions]
"""
    assert play(env_of(source, reward="agent.py:reward"))[0].reward == 3


def test_many_episodes_at_once_are_not_stopped_by_a_low_limit_on_open_files(env_of):
    source = """
import threading
everyone = threading.Barrier(40, timeout=20)
def agent(prompt, base_url):
    with open(os.devnull):
        everyone.wait()
        return ask(prompt, base_url)
"""
    env, limits = env_of(source), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 30, limits[1]))
    try:
        assert play(env, episodes=40)[0].reward == 1
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_config_in_python_takes_the_function_itself():
    rows = [{"prompt": "a", "answer": "yes"}]
    config = sapwood.load_config({"env": {"name": "agent", "rows": rows, "function": lambda prompt, base_url: 1 / 0}})
    assert "ZeroDivisionError" in play(config.env.bind()())[0].detail


def test_the_result_is_scored_and_not_the_last_reply(env_of):
    assert play(env_of("def agent(prompt, base_url): return ask(prompt, base_url) and 'no'"))[0].reward == 0


def test_async_episodes_share_one_loop_and_at_most_concurrency_run_at_once(env_of):
    source = """
import asyncio
pair, running, most = asyncio.Barrier(2), 0, 0
async def agent(prompt, base_url):
    global running, most
    running += 1
    await pair.wait()
    await asyncio.sleep(0.02)
    most, running = max(most, running), running - 1
    return ask(str(most), base_url)
"""
    assert play(env_of(source, concurrency=2), episodes=6)[1] == ["2"]


@pytest.mark.parametrize(
    ("arguments", "asked"),
    [
        ((), [[], AWKWARD]),
        (("{prompt}", "--shop={shop}", '{"a": 1}'), [[AWKWARD, "--shop=7", '{"a": 1}'], ""]),
        (("{messages}",), [[json.dumps([{"role": "user", "content": AWKWARD}], ensure_ascii=False)], ""]),
    ],
)
def test_a_command_gets_a_rows_text_as_text_and_runs_in_the_configs_folder(env_of, arguments, asked):
    source = "print(ask(json.dumps([sys.argv[1:], sys.stdin.read()])))"
    score, (call,) = play(env_of(source, command=python(*arguments)))
    assert (score.reward, json.loads(call)) == (1, asked)


@pytest.mark.parametrize(
    ("written", "override", "run", "folder"),
    [
        ("cat", "env.command.cwd=other", "cat", "other"),
        (["cat", "-n"], "env.command.cwd=other", ["cat", "-n"], "other"),
        (["cat", "-n"], "env.command.1=-b", ["cat", "-b"], "project"),
        ({"run": ["cat", "-n"], "cwd": "sub"}, "env.command.1=-b", ["cat", "-b"], "project/sub"),
        ({"run": "cat", "cwd": "sub"}, "env.command=tac", "tac", "project/sub"),
        ("cat", "env.command=tac", "tac", "."),
    ],
)
def test_overriding_a_command_or_its_folder_keeps_the_other(tmp_path, monkeypatch, written, override, run, folder):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "project").mkdir()
    (tmp_path / "project/run.yaml").write_text(json.dumps({"env": {"name": "agent", "path": "a", "command": written}}))
    command = sapwood.load_config("project/run.yaml", [override]).env.options["command"]
    assert (command.run, command.cwd) == (run, tmp_path / folder)


def test_a_command_gets_the_episodes_keys_in_place_of_the_users(env_of, monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, "the-real-one")
    _, (call,) = play(env_of("ask(json.dumps(dict(os.environ)))", command=python()))
    seen = json.loads(call)
    assert "the-real-one" not in call and seen["OPENAI_AGENTS_DISABLE_TRACING"] == "1"
    assert seen["OPENAI_BASE_URL"] == seen["ANTHROPIC_BASE_URL"] + "/v1"
    assert seen["ANTHROPIC_BASE_URL"].endswith(seen["OPENAI_API_KEY"])


@pytest.mark.parametrize(
    ("body", "reward", "failure", "detail"),
    [
        ("1 / 0", None, "error", "ZeroDivisionError"),
        ("return 'yes'", None, "error", "without calling the model"),
        ("ask('a', base_url); 1 / 0", -1, "floored", "ZeroDivisionError"),
        ("ask('a', base_url); sys.exit(3)", -1, "floored", "3"),
        ("ask('a', base_url); raise ValueError(base_url)", -1, "floored", "/r/[hidden]/v1"),
        ("ask('a', base_url); ask('b', base_url, n=99)", None, "error", "was refused: n:"),
        ("[ask('a', base_url) for _ in range(9)]", -1, "floored", "over 3 calls (env.max_calls)"),
        ("[ask('a', base_url) for _ in range(3)]", 1, None, ""),
    ],
)
@pytest.mark.parametrize("form", ["def", "async def", pytest.param("command", marks=pytest.mark.slow)])
def test_only_a_failure_after_the_models_reply_is_trained_on(env_of, form, body, reward, failure, detail):
    source, options = f"{form.replace('command', 'def')} agent(prompt, base_url): {body}", {}
    if form == "command":
        source, options = source + "\nagent('', os.environ['OPENAI_BASE_URL'])", {"command": python()}
    score, _ = play(env_of(source, floor_reward=-1, max_calls=3, **options))
    assert (score.reward, score.failure) == (reward, failure) and detail in score.detail


def test_a_failure_shows_the_agents_own_line_and_no_librarys(env_of):
    detail = play(env_of("async def agent(prompt, base_url): json.loads(prompt)"))[0].detail
    assert "JSONDecodeError" in detail and detail.count("File ") == 1 and "json.loads(prompt)" in detail


def test_a_command_that_fails_after_a_reply_gets_the_floor_reward_with_what_it_said(env_of):
    score, _ = play(env_of("ask('a'); sys.exit('no such tool')", command=python(), floor_reward=-1))
    assert score.reward == -1 and "status 1" in score.detail and "no such tool" in score.detail


CHAT = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("", {"function": None}, "either env.function"),
        ("def agent(prompt): ...", {}, "must take base_url"),
        ("def agent(base_url): ...", {}, "would not get the task"),
        ("def agent(prompt, base_url, shops): ...", {}, "takes shops, .* Did you mean shop?"),
        ("def agent(prompt, base_url): ...", {"system": "Be brief"}, "a parameter `system`"),
        ("def agent(prompt, base_url): ...", {"rows": [{"question": CHAT, "answer": 1}]}, "a parameter `messages`"),
        ("def agent(prompt, base_url): return object()", {}, "returned a value of the type object"),
        ("def agent(messages, base_url): return messages", {}, "returned a list of messages. Return its answer"),
        ("", {"function": "agent"}, "must be file.py:NAME"),
        ("", {"command": ["cat", {"prompt": None}]}, r"^[^\n]*run.1 should be text[^\n]*quotes.$"),
        ("", {"command": "cat 2>&1"}, "so 2>&1 won't work"),
        ("", {"command": "cat 2>/dev/null"}, "without a shell"),
        ("", {"command": "no-such-program"}, "no program no-such-program on the PATH"),
        ("", {"command": "sh 'a"}, "No closing quotation"),
        ("", {"command": "cat --api-key sk-literal-1"}, "gives --api-key a secret"),
        ("", {"command": ["env", "HF_TOKEN=hf_literal_1", "cat"]}, "gives HF_TOKEN a secret"),
        ("", {"command": "cat | wc"}, "without a shell"),
        ("", {"command": "sh -c 'echo {question}'"}, "{question} inside an argument"),
        ("", {"command": "echo {shops}"}, "Did you mean shop?"),
        ("", {"command": "cat", "system": "Be brief"}, "an argument {system}"),
    ],
)
def test_an_agent_that_could_not_work_is_refused_with_the_cause(env_of, source, options, message):
    with pytest.raises(InputError, match=message):
        play(env_of(source, **options))


@pytest.mark.parametrize("options", [{"command": "true"}, {}])
def test_a_submitted_job_may_run_no_agent_without_the_operators_leave(env_of, options):
    source = "def agent(prompt, base_url): ..."
    with (
        restricted_to(Permissions(models=[tiny.REAL_MODEL], files=True)),
        pytest.raises(InputError, match="--allow-code"),
    ):
        env_of(source, **options)


def test_scores_compare_across_a_move_and_a_new_concurrency_but_not_across_an_edited_script(
    env_of, tmp_path, monkeypatch
):
    monkeypatch.setenv("MY_API_KEY", "sk-from-outside-1")
    env_of(command=python("--api-key", "${oc.env:MY_API_KEY}", "--token={api_key}"))
    moved = shutil.copytree(tmp_path, tmp_path / "moved", ignore=shutil.ignore_patterns("moved"))
    before = Conditions.of(config := sapwood.load_config(tmp_path / "run.yaml"), "tasks")
    assert "sk-from" not in config_to_yaml(config)

    def changes():
        return before.differences(
            Conditions.of(sapwood.load_config(moved / "run.yaml", ["env.concurrency=2"]), "tasks")
        )

    assert changes() == []
    (moved / "agent.py").write_text("print('yes')")
    assert changes() == ["the code of env.command"]


HANGS = """
import subprocess, time
children = [subprocess.Popen(["sleep", "600"], start_new_session=own) for own in (False, sys.argv[1] == "both")]
with open(f"{os.getpid()}.pids", "w") as file:
    file.write(" ".join(str(pid) for pid in [os.getpid(), *(child.pid for child in children)]))
time.sleep(600)
"""


def until(condition):
    end = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < end
        time.sleep(0.05)
    return found


def pids_in(folder):
    return [int(pid) for file in folder.glob("*.pids") for pid in file.read_text().split()]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def train(config_of, tmp_path):
    def run(source, *overrides, command=None):
        (tmp_path / "agent.py").write_text(ASK + source)
        (tmp_path / "reward.py").write_text("def length(completion, row): return sum(completion.encode()) % 7")
        env = {"name": "agent", "path": str(tmp_path / "rows.csv"), "reward": f"{tmp_path}/reward.py:length"}
        env |= (
            {"command": {"run": command, "cwd": str(tmp_path)}}
            if command
            else {"function": f"{tmp_path}/agent.py:agent"}
        )
        usual = ["loop.iterations=2", "loop.group_size=3", "eval.every_steps=0", "sampling.max_new_tokens=70"]
        return sapwood.train(config_of("env=null", f"env={json.dumps(env)}", *usual, *overrides))

    return run


def test_a_command_that_hangs_is_ended_with_all_that_it_started(train, tmp_path):
    with pytest.raises(SapwoodError, match="hung for 1 s"):
        train(HANGS, "rollouts.timeout_seconds=1", "loop.batch_size=1", command=python("both"))
    assert pids_in(tmp_path) and until(lambda: all(map(is_gone, pids_in(tmp_path))))


def test_a_command_does_not_outlive_a_trainer_that_is_killed(tmp_path):
    (tmp_path / "agent.py").write_text(ASK + HANGS)
    run = f"run_program({python('group')!r}, '', {str(tmp_path)!r}, os.environ, 10)"
    code = f"import asyncio, os; from sapwood.system.program import run_program; asyncio.run({run})"
    with subprocess.Popen([sys.executable, "-c", code]) as trainer:
        try:
            pids = until(lambda: pids_in(tmp_path))
        finally:
            os.kill(trainer.pid, signal.SIGKILL)
    assert len(pids) == 3 and until(lambda: all(map(is_gone, pids)))


OPENAI_AGENTS = """
from agents import Agent, ModelSettings, OpenAIProvider, RunConfig, Runner, function_tool

@function_tool
def f(a: bool) -> str:
    return "seen"

async def agent(prompt, base_url, api_key):
    config = RunConfig(model_provider=OpenAIProvider(base_url=base_url, api_key=api_key), tracing_disabled=True)
    looker = Agent(name="looker", tools=[f], model_settings=ModelSettings(tool_choice="required"))
    return (await Runner.run(looker, prompt, run_config=config)).final_output
"""
ANTHROPIC = """
import anthropic

def agent(prompt, anthropic_base_url, api_key):
    client = anthropic.Anthropic(base_url=anthropic_base_url, api_key=api_key)
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    usual = {"model": "any", "max_tokens": 1000, "tools": [{"name": "f", "input_schema": schema}]}
    chat = [{"role": "user", "content": prompt}]
    first = client.messages.create(messages=chat, tool_choice={"type": "any"}, **usual)
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "seen"}
    chat += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    with client.messages.stream(messages=chat, **usual) as stream:
        return "".join(stream.text_stream)
"""
SCRIPT = "print(ask(ask(sys.stdin.read()) + '?'))"


@pytest.mark.parametrize("source", [OPENAI_AGENTS, ANTHROPIC, SCRIPT], ids=["openai-agents", "anthropic", "command"])
def test_an_agent_trains_with_every_call_recorded(train, source):
    run = train(source, command=python() if source == SCRIPT else None)
    for step, line in enumerate(run.metrics(), 1):
        episodes = run.rollouts.read(step, "train")
        assert [len(episode["calls"]) for episode in episodes] == [2] * 6
        assert line["episodes"] == 6 and line["updates"] and line["logprob_gap"] < 1e-4
    assert step == 2
