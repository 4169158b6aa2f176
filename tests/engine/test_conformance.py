"""What the loop needs of any sampler: ours, and vLLM's and SGLang's clients against a stand-in or a live server.

tests/live_engines.py says how to name a live one.
"""

import asyncio
import time
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import httpx
import pytest
import tiny
from engines import MockEngine
from live_engines import KEY, RealModelServers
from servers import MockApp

import sapwood
from sapwood import AdamParams, InputError, SamplingParams
from sapwood.config.cluster import EngineConfig
from sapwood.core.completion import Thought
from sapwood.core.errors import PromptTooLongError
from sapwood.engine.model.vocabulary import load_vocabulary
from sapwood.engine.remote.remote_engine import RemoteEngine
from sapwood.engine.remote.servers import Vllm
from sapwood.engine.trainer.sync_probe import score_probe

model_named = cache(lambda name: sapwood.Model(name, device="cpu"))
QUICKSTART = Path(__file__).parents[2] / "configs/rl/first_run.yaml"
LIVE = [pytest.param(f"live {kind}", marks=pytest.mark.slow) for kind in ("vllm", "sglang")]


@dataclass
class Subject:
    kind: str
    model: sapwood.Model
    url: str | None
    folder: object
    is_probed: bool = False

    def __post_init__(self):
        self.prompt = self.model.tokenizer.encode("Is the sky blue? Say yes or no.")
        self.trainer = tiny.perturb(sapwood.TrainingClient(self.model, lora_rank=4), 0.01)

    @asynccontextmanager
    async def engine(self):
        """Gives a function from a trainer to a sampler of its weights."""
        if self.kind == "own":
            yield lambda trainer: nullcontext(trainer.save_weights_and_get_sampling_client())
            return
        config = EngineConfig(name=self.kind, url=self.url, api_key=KEY)
        engine = RemoteEngine(config, self.url, load_vocabulary(self.model.name, None), self.folder)
        try:
            await engine.start()
            yield lambda trainer: engine.serving(self.weights_of(trainer))
        finally:
            await engine.close()

    def weights_of(self, trainer):
        return replace(trainer.frozen_weights(), probe=score_probe(trainer) if self.is_probed else None)

    def sample(self, *settings):
        async def run():
            async with self.engine() as serving, serving(self.trainer) as sampler:
                params = (SamplingParams(**{"seed": 0, "max_tokens": 6} | own) for own in settings)
                return await asyncio.gather(*(sampler.submit(self.prompt, own) for own in params))

        return asyncio.run(run())

    @contextmanager
    def changing_weights(self, lora_rank):
        """Puts a live server's own weights back afterwards."""
        if lora_rank or self.model.name != tiny.REAL_MODEL:
            yield
            return
        try:
            yield
        except sapwood.SapwoodError as error:
            if self.kind == "vllm" and "only part of the update" in str(error):
                pytest.xfail("on a CPU, vLLM keeps its old copy of a tied LM head")
            raise
        finally:
            self.trainer, self.is_probed = sapwood.TrainingClient(self.model, lora_rank=0), False
            self.sample({})

    def assert_scored_alike(self, sample, temperature=1.0, trainer=None):
        (scores,) = (trainer or self.trainer).forward([tiny.sample_datum(self.prompt, sample, temperature)]).logprobs
        assert sample.logprobs == pytest.approx(scores.tolist(), abs=1e-3)


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    with RealModelServers(tmp_path_factory.mktemp("logs")) as servers:
        yield servers


@pytest.fixture(params=["own", "mock vllm", "mock sglang", *LIVE])
def subject(request, folder_of, tmp_path, live):
    where, _, kind = request.param.rpartition(" ")
    url = live.url(kind) if where == "live" else None
    name = tiny.REAL_MODEL if where == "live" else folder_of("llama")
    with ExitStack() as exits:
        url = exits.enter_context(MockEngine(name)).url if where == "mock" else url
        yield Subject(kind, model_named(name), url, tmp_path / "weights")
    assert not (tmp_path / "weights").exists()


@pytest.mark.parametrize("temperature", [0, 0.6, 1, 1.5])
def test_logprobs_are_the_trainers_at_the_temperature(subject, temperature):
    samples = subject.sample(*({"temperature": temperature, "seed": seed, "stop": []} for seed in range(4)))
    assert (len({sample.tokens for sample in samples}) == 1) == (temperature == 0)
    for sample in samples:
        assert (len(sample.tokens), sample.stop_reason) == (6, "length")
        subject.assert_scored_alike(sample, temperature or 1)


def test_a_stop_is_kept_in_the_tokens_and_left_out_of_the_text(subject):
    (whole,) = subject.sample({"temperature": 0, "max_tokens": 12})
    text = next(character for character in whole.text[1:] if character.isascii() and character not in whole.text[0])
    by_id, by_text = subject.sample(
        {"temperature": 0, "stop": [whole.tokens[2]]}, {"temperature": 0, "stop": text, "max_tokens": 12}
    )
    assert by_id.tokens == whole.tokens[: whole.tokens.index(whole.tokens[2]) + 1]
    assert (by_text.text, by_text.stop_reason, by_id.stop_reason) == (whole.text.partition(text)[0], "stop", "stop")
    assert text in subject.model.tokenizer.decode(by_text.tokens[-1:])


@pytest.mark.parametrize(
    "option", [{"choices": ["yes", "no", "not sure"], "max_tokens": 10}, {"top_k": 3}, {"top_p": 0.5}]
)
def test_an_option_is_scored_exactly_or_refused(subject, option):
    if subject.kind == "own" or (subject.kind == "vllm" and "choices" in option):
        for sample in subject.sample(*(option | {"seed": seed, "temperature": 0.8} for seed in range(4))):
            assert sample.text in option.get("choices", [sample.text])
            subject.assert_scored_alike(sample, 0.8)
    else:
        with pytest.raises(InputError, match=subject.kind):
            subject.sample(option)


@pytest.mark.parametrize("lora_rank", [4, 0])
def test_each_version_of_the_weights_is_served_with_no_keys_from_another(subject, lora_rank):
    trainer, prompt = (
        sapwood.TrainingClient(subject.model, lora_rank=lora_rank),
        subject.prompt * 10,
    )  # many cache blocks
    start, datum, seen = sapwood.TrainingClient(subject.model, lora_rank=lora_rank), tiny.next_token_datum(prompt), []
    subject.prompt, subject.is_probed = prompt, True

    async def run():
        async with subject.engine() as serving:
            for own in (start, trainer, trainer):
                if own is trainer:
                    trainer.forward_backward([datum], "cross_entropy")
                    trainer.optim_step(AdamParams(learning_rate=1e-3 if lora_rank else 1e-4))
                async with serving(own) as sampler:
                    subject.assert_scored_alike(await sampler.submit(prompt, SamplingParams(max_tokens=4)), trainer=own)
                    first, *scores = await sampler.compute_logprobs(prompt)
                    assert (first, sampler.version) == (None, own.version)
                    assert scores == pytest.approx(own.forward([datum]).logprobs[0].tolist(), abs=1e-3)
                    seen.append(sum(scores))

    with subject.changing_weights(lora_rank):
        asyncio.run(run())
    assert seen[0] + 0.1 < seen[1] < seen[2] - 0.1


@pytest.mark.parametrize(("name", "lora_rank"), [("vllm", 4), ("sglang", 0)])
def test_a_run_takes_turns_with_a_collocated_engine(config_of, folder_of, tmp_path, name, lora_rank):
    (tmp_path / "score.py").write_text("def reward(completion, row):\n    return len(completion)")
    settings = (
        f"model.lora_rank={lora_rank}",
        "env.choices=null",
        f"env.reward={tmp_path}/score.py:reward",
        "scoring.workers=1",
    )
    with MockEngine(folder_of("llama"), key="a-long-secret") as engine:
        section = f"engine={{name: {name}, url: '{engine.url}', collocated: true, api_key: a-long-secret}}"
        run = sapwood.train(config_of(*settings, section, "loop.iterations=2", "sampling.max_new_tokens=3"))
    assert [(line["updates"], line["logprob_gap"] < 1e-4) for line in run.metrics()] == [(1, True)] * 2
    assert (
        sum(route in ("/sleep", "/release_memory_occupation") for route in engine.routes) == 5
    )  # the start, and each batch
    assert (engine.is_asleep, list(engine.models), list(run.folder.glob(".engine*"))) == (False, [None], [])


def test_an_engine_that_would_train_the_wrong_thing_is_refused_or_reported(config_of, folder_of, tmp_path, caplog):
    def train(engine, *overrides):
        return sapwood.train(config_of(f"engine={{name: vllm, url: '{engine.url}'}}", "loop.iterations=1", *overrides))

    with (
        MockEngine(folder_of("llama"), is_tempered=False) as engine,
        pytest.raises(InputError, match="--logprobs-mode"),
    ):
        train(engine)
    with pytest.raises(InputError, match=r"vllm at .* can't be reached"):
        train(engine)
    with (
        MockEngine(folder_of("llama"), key="right") as engine,
        pytest.raises(InputError, match=r"Bearer \[hidden\].*api_key"),
    ):
        train(engine, "engine.api_key=mistaken")
    with MockEngine(folder_of("llama"), key="right") as engine:
        engine.saves_memory = False
        with pytest.raises(InputError, match="--admin-api-key"):
            train(engine, "engine.name=sglang")
        with pytest.raises(InputError, match="--enable-memory-saver"):
            train(engine, "engine.name=sglang", "engine.api_key=right", "engine.collocated=true")
    with MockEngine(tiny.save_model("llama", tmp_path / "other", seed=1)) as engine:
        with pytest.raises(InputError, match=r"doesn't compute what the trainer does.*must be started on .*llama"):
            train(engine, f"output_dir={tmp_path / 'stopped'}")
        train(engine, "loop.batch_size=6", "engine.max_probe_gap=null")
    assert "must have the weights of model.name. If it has, bf16 may be rounding part of the adapter" in caplog.text


def test_a_route_that_the_engine_lacks_is_an_error_that_says_how_to_start_it(folder_of):
    with MockEngine(folder_of("llama")) as engine:
        assert httpx.post(f"{engine.url}/v1/no_such_route", trust_env=False).status_code == 404
        server = Vllm(f"{engine.url}/elsewhere", EngineConfig(name="vllm", url=engine.url))
        with pytest.raises(InputError, match=r"answered /sleep with 404.*--enable-sleep-mode"):
            asyncio.run(server.set_asleep(True))


def test_a_request_may_queue_for_as_long_as_the_engine_answers_others():
    def queued(body):
        time.sleep(body["seconds"])
        return 200, {}

    async def call(url, *seconds):
        server = Vllm(url, EngineConfig(name="vllm", url=url, timeout_seconds=1.5))
        try:
            return await asyncio.gather(*(server.call("/any", {"seconds": own}) for own in seconds))
        finally:
            await server.close()

    with MockApp(queued) as engine:
        assert asyncio.run(call(engine.url, 0.5, 1, 1.5, 2, 2.5)) == [{}] * 5
        with pytest.raises(sapwood.SapwoodError, match=r"has not answered /any within 1.5 s.*timeout_seconds"):
            asyncio.run(call(engine.url, 0, 4))


def test_a_long_reply_takes_several_requests(subject, monkeypatch):
    (whole,) = subject.sample(params := {"temperature": 0, "max_tokens": 8, "stop": []})
    monkeypatch.setattr("sapwood.engine.remote.remote_engine.MAX_TOKENS_AT_ONCE", 3)
    (joined,) = subject.sample(params)
    assert (joined.tokens, joined.logprobs) == (whole.tokens, pytest.approx(whole.logprobs, abs=1e-3))


@pytest.mark.parametrize(("kind", "context"), [pytest.param("vllm", 40, marks=pytest.mark.slow), ("sglang", 34)])
def test_a_reply_ends_with_the_servers_context(folder_of, tmp_path, kind, context):
    with MockEngine(folder_of("llama"), context=40) as engine:
        subject = Subject(kind, model_named(folder_of("llama")), engine.url, tmp_path / "weights", is_probed=True)
        (sample,) = subject.sample({"max_tokens": 100, "stop": []})
        assert (len(subject.prompt) + len(sample.tokens), sample.stop_reason) == (context, "length")
        subject.prompt = [5] * context
        with pytest.raises(PromptTooLongError, match=f"holds {context}"):
            subject.sample({})


@pytest.mark.parametrize("lora_rank", [16, 0])
@pytest.mark.parametrize("subject", LIVE, indirect=True)
def test_the_quickstart_trains_on_a_live_engine(subject, tmp_path, lora_rank):
    keys = f"model.lora_rank={lora_rank}", f"loop.learning_rate={3e-4 if lora_rank else 2e-5}", "loop.iterations=4"
    keys += "eval.every_steps=0", f"output_dir={tmp_path / 'run'}", "model.device=cpu"
    engine = {"engine": {"name": subject.kind, "url": subject.url, "api_key": KEY}}
    with subject.changing_weights(lora_rank):
        lines = sapwood.train(sapwood.load_config(QUICKSTART, [*keys, engine])).metrics()
    assert [(line["updates"], line["logprob_gap"] < 1e-3) for line in lines] == [(1, True)] * 4
    assert lines[-1]["reward"] > lines[0]["reward"]


def test_a_thought_is_closed_at_its_budget(subject):
    (sample,) = subject.sample({"max_tokens": 16, "stop": [], "thought": Thought("", "", "!?", " ", 3)})
    closing = subject.model.tokenizer.encode("!? ", add_special_tokens=False)
    assert list(sample.tokens[3 : 3 + len(closing)]) == closing and len(sample.tokens) == 16
    subject.assert_scored_alike(sample)
