"""Tinker's API, through the unmodified `tinker` package and against plain PyTorch."""

import asyncio
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import tinker
import tiny
import torch
from hypothesis import given, strategies as st
from peft import PeftModel
from servers import KEY, service, wait_for
from tinker import types
from tinker.proto import request_conv, response_conv
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import sapwood
from sapwood.cli.main import app
from sapwood.net.server import ApiError
from sapwood.service.tinker import futures, sessions, wire
from sapwood.service.tinker.checkpoint_store import CheckpointStore, Label, TinkerPath

# As existing scripts do, these use a future as its client, which the SDK still allows.
pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated.*:FutureWarning")

PROMPT = [1, 40, 41, 42, 43]
ADAM = types.AdamParams(learning_rate=0.01, eps=1e-4)


def connect(served):
    return tinker.ServiceClient(base_url=served.url, api_key=KEY)


@pytest.fixture(scope="module")
def base(folder_of):
    return str(folder_of("llama"))


@pytest.fixture(scope="module")
def served(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    with service(folder, "--model", base, "--max-prompt-tokens", 100, "--max-samples", 3) as process:
        process.folder = folder
        yield process


@pytest.fixture
def client(served):
    with connect(served) as client:
        yield client


@pytest.fixture
def trainer(client, base):
    """One that has taken a step, so that both halves of its adapter have a gradient."""
    return trained(client.create_lora_training_client(base, rank=4, seed=0))


@pytest.fixture
def plain(served, base):
    """A trainer's weights as they are now, in `transformers` and PEFT."""

    def load(trainer):
        path = trainer.save_weights_for_sampler(f"at-{time.time_ns()}").result().path
        model = AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
        folder = served.folder / "tinker" / path.removeprefix("tinker://")
        return PeftModel.from_pretrained(model, folder, is_trainable=True).eval()

    return load


def text(tokens):
    return types.ModelInput.from_ints(tokens)


def datum(tokens, **inputs):
    return types.Datum(text(tokens[:-1]), {"target_tokens": torch.tensor(tokens[1:])} | inputs)


def supervised(*endings):
    return [datum([*PROMPT, *own], weights=torch.ones(len(PROMPT) + len(own) - 1)) for own in endings or ([50, 51],)]


def trained(trainer, data=None, steps=1):
    for _ in range(steps):
        trainer.forward_backward(data or supervised(), "cross_entropy")
        last = trainer.optim_step(ADAM)
    last.result()
    return trainer


def scores(trainer):
    return trainer.forward(supervised(), "cross_entropy").result().loss_fn_outputs[0]["logprobs"].to_torch()


def table(model, tokens):
    return model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def logprobs_of(model, datum):
    targets = datum.loss_fn_inputs["target_tokens"].to_torch()
    return table(model, datum.model_input.to_ints()).gather(1, targets.view(len(targets), -1)).view_as(targets)


def assert_steps_alike(trainer, model, loss, plain):
    """From a fresh optimizer on both sides."""
    parameters = [x for x in model.parameters() if x.requires_grad]
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(parameters, 0.5)
    torch.optim.AdamW(parameters, lr=0.01, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1).step()
    adam = types.AdamParams(learning_rate=0.01, beta1=0.8, beta2=0.9, eps=1e-3, weight_decay=0.1, grad_clip_norm=0.5)
    assert trainer.optim_step(adam).result().metrics["unclipped_grad_l2:mean"] == pytest.approx(norm.item(), rel=1e-4)
    torch.testing.assert_close(plain(trainer).state_dict(), model.state_dict(), atol=1e-5, rtol=0)


def restarted(client, trainer):
    return client.create_training_client_from_state(trainer.save_state("start").result().path)


def clipped(ratio, advantages, low, high):
    return -torch.minimum(ratio * advantages, ratio.clamp(low, high) * advantages)


def gspo(lp, q, a, mask):
    return clipped((((lp - q) * mask).sum() / mask.sum()).exp().detach() * (lp - lp.detach()).exp(), a, 0.9, 1.05)


LOSSES = {
    "importance_sampling": (None, lambda lp, q, a, _: -(lp - q).exp() * a),
    "ppo": (None, lambda lp, q, a, _: clipped((lp - q).exp(), a, 0.8, 1.2)),
    "cispo": ({"clip_high_threshold": 1.1}, lambda lp, q, a, _: -(lp - q).exp().clamp(0, 1.1).detach() * lp * a),
    "dro": ({"beta": 0.3}, lambda lp, q, a, _: -(lp * a - 0.15 * (lp - q) ** 2)),
    "gspo": ({"clip_low_threshold": 0.9, "clip_high_threshold": 1.05}, gspo),
}


@pytest.mark.parametrize("name", LOSSES)
def test_an_rl_loss_and_its_adam_step_are_pytorchs(client, trainer, plain, name):
    torch.manual_seed(0)
    trainer, (config, formula) = restarted(client, trainer), LOSSES[name]
    model, data, loss = plain(trainer), [], 0
    for ending in ([50, 51, 52], [50, 60, 61, 62], [70, 71]):
        lp = logprobs_of(model, datum([*PROMPT, *ending]))
        mask = (torch.arange(len(lp)) >= len(PROMPT) - 1).float()
        q, a = (lp.detach() + 0.3 * torch.randn(len(lp))) * mask, torch.randn(len(lp)) * mask
        own = {"sequence_ratio_mask": mask} if name == "gspo" else {}
        data.append(datum([*PROMPT, *ending], logprobs=q, advantages=a, **own))
        loss = loss + formula(lp, q, a, mask).sum()
    only_forward = trainer.forward(data, name, config).result()
    parts = [trainer.forward_backward(part, name, config).result() for part in (data[:2], data[2:])]
    assert only_forward.metrics["loss:sum"] == pytest.approx(loss.item(), abs=1e-4)
    assert sum(part.metrics["loss:sum"] for part in parts) == pytest.approx(loss.item(), abs=1e-4)
    assert only_forward.metrics["tokens_computed:sum"] == len(PROMPT) + 5  # each distinct token once
    assert_steps_alike(trainer, model, loss, plain)


def test_cross_entropy_takes_signed_weights_and_several_targets(client, trainer, plain):
    torch.manual_seed(0)
    trainer, sparse = restarted(client, trainer), torch.zeros(4, 40)
    sparse[2, 7] = -2
    data = [
        datum(PROMPT, weights=torch.randn(4)),
        datum(PROMPT, target_tokens=torch.randint(tiny.VOCAB, (4, 3)), weights=torch.randn(4, 3)),
        datum(PROMPT, target_tokens=(sparse * -20).long(), weights=sparse),
    ]
    assert data[2].loss_fn_inputs["weights"].sparse_crow_indices
    model, output = plain(trainer), trainer.forward_backward(data, "cross_entropy").result()
    expected = [logprobs_of(model, own) for own in data]
    torch.testing.assert_close([x["logprobs"].to_torch() for x in output.loss_fn_outputs], expected, atol=1e-4, rtol=0)
    loss = -sum((own.loss_fn_inputs["weights"].to_torch() * lp).sum() for own, lp in zip(data, expected, strict=True))
    assert output.metrics["loss:sum"] == pytest.approx(loss.item(), abs=1e-4)
    assert_steps_alike(trainer, model, loss, plain)


def test_a_custom_loss_has_its_own_gradient(client, trainer, plain):
    def preference(data, logprobs):
        return -torch.nn.functional.logsigmoid(0.1 * (logprobs[1].sum() - logprobs[0].sum())), {"own": 1.0}

    trainer, data = restarted(client, trainer), supervised([50, 51], [60, 61])
    model, output = plain(trainer), trainer.forward_backward_custom(data, preference).result()
    loss, _ = preference(data, [logprobs_of(model, own) for own in data])
    assert (output.metrics["own"], output.metrics["loss:sum"]) == pytest.approx((1, loss.item()), abs=1e-5)
    assert_steps_alike(trainer, model, loss, plain)


def test_a_batch_of_several_chunks_is_whole_before_its_step(client, base):
    many, one = (client.create_lora_training_client(base, rank=2, seed=1) for _ in range(2))
    trained(many, [datum(PROMPT, weights=torch.full((4,), 1 / 1100))] * 1100)
    trained(one, [datum(PROMPT, weights=torch.ones(4))])
    torch.testing.assert_close(scores(many), scores(one), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("part", "layer"), [("attn", "self_attn"), ("mlp", "mlp"), ("unembed", "lm_head")])
def test_only_the_chosen_part_is_adapted(client, base, plain, part, layer):
    parts = {f"train_{name}": name == part for name in ("attn", "mlp", "unembed")}
    trainer = trained(client.create_lora_training_client(base, rank=2, **parts))
    model = plain(trainer)
    assert {layer in name for name, x in model.named_parameters() if x.requires_grad} == {True}
    torch.testing.assert_close(scores(trainer), logprobs_of(model, supervised()[0]), atol=1e-4, rtol=0)
    path = trainer.save_state("state").result().path
    info = client.create_rest_client().get_weights_info_by_tinker_path(path).result()
    assert {name: getattr(info, name) for name in parts} == parts


def test_samples_have_the_logprobs_of_their_snapshot(trainer, plain):
    model, sampler = plain(trainer), trainer.save_weights_and_get_sampling_client()
    trained(trainer)
    params = types.SamplingParams(max_tokens=5, seed=0, stop=[], temperature=0.7)
    reply = sampler.sample(text(PROMPT), 3, params, True, topk_prompt_logprobs=2, topk_sample_logprobs=3).result()
    assert len({tuple(sequence.tokens) for sequence in reply.sequences}) == 3
    assert sampler.sample(text(PROMPT), 1, params).result().sequences[0].tokens == reply.sequences[0].tokens

    def assert_top(found, rows, k):
        best = rows.detach().topk(k)
        np.testing.assert_allclose(found, torch.stack([best.indices.float(), best.values], -1), atol=1e-4)

    for sequence in reply.sequences:
        rows = (table(model, PROMPT + sequence.tokens[:-1])[len(PROMPT) - 1 :, : tiny.KNOWN] / 0.7).log_softmax(-1)
        assert sequence.logprobs == pytest.approx(rows[range(5), sequence.tokens].tolist(), abs=1e-4)
        assert_top(sequence.topk_logprobs, rows, 3)
    expected = pytest.approx([None, *logprobs_of(model, datum(PROMPT)).tolist()], abs=1e-4)
    assert reply.prompt_logprobs == expected and sampler.compute_logprobs(text(PROMPT)).result() == expected
    assert reply.topk_prompt_logprobs[0] is None
    assert_top(reply.topk_prompt_logprobs[1:], table(model, PROMPT[:-1]), 2)


def test_an_inflight_sampler_follows_inflight_saves_only(trainer):
    def logprobs(sampler):
        return pytest.approx(sampler.compute_logprobs(text(PROMPT)).result()[1:], abs=1e-4)

    first = trainer.save_weights_and_get_sampling_client(kind="inflight").result()
    before = logprobs(first).expected
    snapshot = trained(trainer).save_weights_and_get_sampling_client().result()
    assert before == logprobs(first) and before != logprobs(snapshot)
    second = trainer.save_weights_and_get_sampling_client(kind="inflight").result()
    after = logprobs(snapshot).expected
    assert after == logprobs(first) and after == logprobs(second)


def test_a_stop_is_among_the_tokens(client, trainer, base):
    tokenizer = trainer.get_tokenizer()
    trained(trainer, supervised([*tokenizer.encode("ab!c", add_special_tokens=False), tiny.EOS, 50]), steps=30)
    sampler = client.create_sampling_client(trainer.save_weights_for_sampler("stops").result().path)

    def sample(**params):
        (own,) = sampler.sample(text(PROMPT), 1, types.SamplingParams(temperature=0, **params)).result().sequences
        return tokenizer.decode(own.tokens), own.stop_reason

    assert sample() == ("ab!c</s>", "stop")
    assert sample(stop="b!") == sample(stop=tokenizer.encode("!", add_special_tokens=False)) == ("ab!", "stop")
    assert sample(stop=[], max_tokens=6) == ("ab!c</s>" + tokenizer.decode([50]), "length")
    assert sampler.get_base_model() == base


def test_state_is_loaded_with_and_without_the_optimizer(client, trainer):
    path = trainer.save_state("state").result().path
    same = client.create_training_client_from_state_with_optimizer(path)
    fresh = client.create_training_client_from_state(path)
    assert torch.equal(scores(fresh), scores(trainer))
    for own in (trainer, same, fresh):
        trained(own, supervised([60, 61]))
    assert torch.equal(scores(same), scores(trainer)) and not torch.allclose(scores(fresh), scores(trainer), atol=1e-3)
    with pytest.raises(tinker.RequestFailedError, match="no optimizer state"):
        client.create_training_client_from_state_with_optimizer(
            trainer.save_weights_for_sampler("x").result().path
        ).result()


def test_runs_and_checkpoints_are_listed_overwritten_expired_and_deleted(served, client, base):
    rest, trainer = client.create_rest_client(), client.create_lora_training_client(base, 2, user_metadata={"a": "b"})
    state, sampled = trainer.save_state("one").result().path, trainer.save_weights_for_sampler("one").result().path
    run = rest.list_training_runs(limit=1).result().training_runs[0]
    assert (run.base_model, run.lora_rank, run.user_metadata) == (base, 2, {"a": "b"})
    assert (run.last_checkpoint.tinker_path, run.last_sampler_checkpoint.tinker_path) == (state, sampled)
    assert rest.get_training_run_by_tinker_path(state).result() == run
    assert [own.tinker_path for own in rest.list_user_checkpoints(limit=2).result().checkpoints] == [sampled, state]

    unused = client.create_sampling_client(sampled).result()
    before = trainer.save_weights_and_get_sampling_client().compute_logprobs(text(PROMPT)).result()
    with pytest.raises(tinker.RequestFailedError, match="already exists"):
        trained(trainer).save_state("one").result()
    trainer.save_state("one", overwrite=True), trainer.save_weights_for_sampler("one").result()
    assert torch.equal(scores(client.create_training_client_from_state(state)), scores(trainer))
    assert unused.compute_logprobs(text(PROMPT)).result() == pytest.approx(before)
    assert client.create_sampling_client(sampled).compute_logprobs(text(PROMPT)).result() != before

    rest.delete_checkpoint_from_tinker_path(state).result()
    trainer.save_state("brief", ttl_seconds=1).result()
    rest.set_checkpoint_ttl_from_tinker_path(sampled, 3600).result()
    assert rest.list_checkpoints(run.training_run_id).result().checkpoints[-1].expires_at
    rest.delete_checkpoint_from_tinker_path(sampled).result()
    wait_for(lambda: not rest.list_checkpoints(run.training_run_id).result().checkpoints)
    with pytest.raises(tinker.RequestFailedError, match="there is no checkpoint"):
        client.create_training_client_from_state(state).result()
    assert served.client.delete(f"/api/v1/training_runs/{run.training_run_id}").is_success
    with pytest.raises(tinker.NotFoundError):
        rest.get_training_run(run.training_run_id).result()


def test_a_save_that_a_crash_cut_short_is_finished_and_what_expired_is_deleted(tmp_path):
    shelf, new, old = (
        CheckpointStore(tmp_path),
        TinkerPath("run", "weights", "new"),
        TinkerPath("run", "weights", "old"),
    )
    shelf.add_run("run", {"name": "base"}, None)
    for place, expires in ((new, None), (old, 1.0)):
        label = Label(time=1, user_metadata=None, expires=expires)
        shelf.save(place, 3, lambda folder: (folder / "weights").write_text("x"), label, overwrite=False)
    shelf.folder(new).rename(shelf.folder(new).with_name(".whole-new"))
    shelf.tidy()
    assert list(shelf.folder(new).parent.iterdir()) == [shelf.open(new).checkpoint]


@pytest.mark.slow
def test_saved_state_outlives_the_service_and_is_exported_and_chatted_with(served, trainer, base, tmp_path):
    path, expected = trainer.save_state("kept").result().path, scores(trainer)
    run = f"tinker/{trainer.model_id}"
    shutil.copytree(served.folder / run, tmp_path / "data" / run)
    assert CliRunner().invoke(app, ["export", path, str(tmp_path / "out"), "--merge"]).exit_code == 0
    assert CliRunner().invoke(app, ["chat", path, "--data-dir", str(served.folder)], input="Hi\n").exit_code == 0
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(logprobs_of(merged, supervised()[0]), expected, atol=1e-4, rtol=0)

    flags = ("--model", base, "--session-seconds", 3, "--max-trainers", 1, "--snapshots-gb", 0)
    with service(tmp_path / "data", *flags) as later:
        messages, tokenizer = [{"role": "user", "content": "Hi"}], tiny.make_tokenizer()
        body = {"model": path, "messages": messages, "temperature": 0, "max_tokens": 6}
        reply = later.client.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert reply == tokenizer.decode(tiny.plain_greedy(merged, prompt, 6), skip_special_tokens=True)

        with connect(later) as client:
            loaded = client.create_training_client_from_state_with_optimizer(path)
            torch.testing.assert_close(scores(loaded), expected)
            first, second = (loaded.save_weights_and_get_sampling_client().result() for _ in range(2))
            assert len(second.compute_logprobs(text(PROMPT)).result()) == len(PROMPT)
            with pytest.raises(tinker.RequestFailedError, match="evicted"):
                first.compute_logprobs(text(PROMPT)).result()
            with pytest.raises(tinker.RequestFailedError, match="--max-trainers"):
                client.create_lora_training_client(base).result()
            wait_for(lambda: "error" not in Raw(later, base).created)  # heartbeats are 10 s apart, so it has died
            with pytest.raises(tinker.RequestFailedError, match="session has ended"):
                scores(loaded)


class Raw:
    """A model driven by hand, to send what the client sends only over a bad network."""

    def __init__(self, served, base):
        self.http = served.client
        session = self.post("create_session")["session_id"]
        body = {"session_id": session, "model_seq_id": 0, "base_model": base, "lora_config": {"rank": 2, "seed": 1}}
        self.created = self.result(self.post("create_model", **body)).json()
        self.id = self.created.get("model_id")

    def post(self, route, **body):
        return self.http.post(f"/api/v1/{route}", json=body).json()

    def result(self, future):
        return self.http.post("/api/v1/retrieve_future", json=future)

    def backward(self, number):
        content = encoded(supervised(), self.id, number)
        return self.http.post("/api/v1/forward_backward", content=content).json()

    def step(self, number):
        return self.post("optim_step", model_id=self.id, seq_id=number, adam_params=ADAM.model_dump())


def encoded(data, model_id="model", number=1):
    passed = types.ForwardBackwardInput(data=data, loss_fn="cross_entropy")
    request = types.ForwardBackwardRequest(forward_backward_input=passed, model_id=model_id, seq_id=number)
    return request_conv.forward_backward_request_to_proto(request).SerializeToString()


def test_operations_run_in_order_and_a_retried_one_runs_once(served, client, base):
    raw, alone = Raw(served, base), trained(client.create_lora_training_client(base, rank=2, seed=1))
    last, step, *_ = raw.backward(3), raw.step(2), raw.step(2), raw.backward(1), raw.backward(1)
    output = response_conv.deserialize_forward_backward_output(raw.result(last).content)
    expected = alone.forward_backward(supervised(), "cross_entropy").result()
    assert torch.equal(*(each.loss_fn_outputs[0]["logprobs"].to_torch() for each in (output, expected)))
    assert raw.result(raw.step(2)).json() == raw.result(step).json()
    assert "already run" in raw.result(raw.step(0)).json()["error"]
    assert raw.result({"request_id": "unknown"}).status_code == 410


def test_a_poll_is_told_to_try_again_and_a_sample_that_nobody_wants_is_dropped(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(futures, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(futures, "monotonic", lambda: now[0])

    async def main():
        waiting, others = futures.Futures(), asyncio.all_tasks()
        for name in ("training", "polled", "forgotten", "cancelled"):
            waiting.submit(name, asyncio.Event().wait, is_sample=name != "training")
        now[0] = 50
        await waiting.retrieve("polled")
        now[0] = 100
        waiting.cancel_sample("cancelled"), waiting.cancel_sample("training"), waiting.sweep()
        assert [(await waiting.retrieve(name)).status_code for name in ("training", "polled")] == [408, 408]
        assert len(asyncio.all_tasks() - others) == 2
        for name in ("forgotten", "cancelled"):
            with pytest.raises(ApiError, match="expired"):
                await waiting.retrieve(name)

    asyncio.run(main())


def test_a_session_lives_while_it_is_heard_from(monkeypatch):
    known, start = sessions.Sessions(SimpleNamespace(session_seconds=10, max_samples=1)), time.monotonic()
    heard, silent = known.begin(), known.begin()
    for seconds in (8, 16):
        monkeypatch.setattr(sessions, "monotonic", lambda seconds=seconds: start + seconds)
        known.sweep(), known.of(heard)
    with pytest.raises(sapwood.InputError, match="session has ended"):
        known.of(silent)


@pytest.mark.slow
def test_a_number_that_never_comes_is_passed_over(served, base):
    raw = Raw(served, base)
    assert "metrics" in raw.result(raw.step(2)).json()
    assert "too late" in raw.result(raw.backward(1)).json()["error"]


def test_clients_that_train_at_once_get_what_they_get_alone(served, base, plain):
    def train(seed):
        with connect(served) as client:
            trainer = client.create_lora_training_client(base, rank=2 + seed, seed=seed)
            for step in range(4):
                params = types.SamplingParams(max_tokens=4, seed=step)
                reply = trainer.save_weights_and_get_sampling_client().sample(text(PROMPT), 4, params).result()
                trained(trainer, supervised(*(sequence.tokens for sequence in reply.sequences)))
            with one_at_a_time:
                return plain(trainer).state_dict()

    one_at_a_time = threading.Lock()  # which loading a model needs
    with ThreadPoolExecutor(2) as threads:
        together = list(threads.map(train, (0, 1)))
    torch.testing.assert_close(together, [train(0), train(1)], atol=1e-5, rtol=0)


def test_a_bad_request_fails_its_own_future_and_nothing_else(client, trainer, base):
    ones, before, sampler = torch.ones(4), scores(trainer), client.create_sampling_client(base_model=base)
    image = types.ModelInput(chunks=[types.ImageChunk(data=b"x", format="png", expected_tokens=4)])

    def backward(bad, loss="cross_entropy", config=None):
        return trainer.forward_backward([*(supervised() if loss == "cross_entropy" else []), bad], loss, config)

    def sample(prompt=None, options=(), **params):
        return sampler.sample(prompt or text(PROMPT), 1, types.SamplingParams(**params), **dict(options))

    rl = datum(PROMPT, logprobs=ones, advantages=ones)
    failures = {
        "datum 1: target_tokens has the token id 9999": backward(datum([1, 2, 3, 4, 9999], weights=ones)),
        "datum 1: weights has the shape": backward(datum(PROMPT, weights=ones[1:])),
        "datum 1: weights holds NaN": backward(datum(PROMPT, weights=ones * torch.nan)),
        "datum 1: .*--max-prompt-tokens": backward(datum([5] * 102, weights=torch.ones(101))),
        "datum 1: only text": backward(types.Datum(image, supervised()[0].loss_fn_inputs)),
        "ppo takes .* has .*weights": backward(datum(PROMPT, logprobs=ones, advantages=ones, weights=ones), "ppo"),
        "clip_high_threshold": backward(rl, "ppo", {"clip_high_threshold": 0.2}),
        "'stable_reinforce' is not supported": backward(rl, "stable_reinforce"),
        "only AdamParams": trainer.optim_step(types.DimuonParams(learning_rate=0.1)),
        "beta1 can't be": trainer.optim_step(types.AdamParams(beta1=2)),
        "rules out '../up'": trainer.save_state("../up"),
        "sapwood export": trainer.save_weights_external("out"),
        "not offered.*--model": client.create_lora_training_client("Qwen/Qwen3-8B"),
        "LoRA rank": client.create_lora_training_client(base, rank=0),
        "'dimuon' is not supported": client.create_lora_training_client(base, optimizer=types.DimuonOptimizerConfig()),
        "not of the form": client.create_training_client_from_state("tinker://../../etc/passwd"),
        "the prompt has an image": sample(image),
        "the prompt has the token id": sample(text([-1])),
        "temperature must be": sample(temperature=-1),
        "temperature must be from": sample(temperature=1e39, top_k=2),
        "times max_tokens": sample(max_tokens=10**5, options={"topk_sample_logprobs": 200}),
        "stop may have 256 entries": sample(stop=list(map(str, range(300)))),
        "each of up to 1,000 characters": sample(stop="x" * 1001),
        "rank from 1 to 512": client.create_lora_training_client(base, rank=10**9),
        "prompt_alt_tokens_k": sample(options={"prompt_alt_tokens_k": 2}),
    }
    for message, future in failures.items():
        with pytest.raises(tinker.RequestFailedError, match=message) as caught:
            future.result(timeout=60)
        assert caught.value.category == types.RequestErrorCategory.User
    assert trainer.optim_step(ADAM).result().metrics == {"unclipped_grad_l2:mean": 0}
    assert torch.equal(scores(trainer), before)
    assert len(sample(max_tokens=2, stop=[], temperature=1e-40).result().sequences[0].tokens) == 2
    assert sample(max_tokens=10**30, top_k=10**30, seed=10**30, stop=list(range(200))).result().sequences[0].tokens
    with pytest.raises(tinker.NotFoundError, match="doesn't support"):
        client.create_rest_client().list_sessions().result()


def test_the_key_is_needed(served, base):
    assert [own.model_name for own in connect(served).get_server_capabilities().supported_models] == [base]
    with pytest.raises(tinker.AuthenticationError, match="TINKER_API_KEY"):
        tinker.ServiceClient(base_url=served.url, api_key="tml-wrong").get_server_capabilities()


SPARSE = encoded([datum(PROMPT, target_tokens=torch.eye(4, 40).long(), weights=torch.eye(4, 40)), *supervised()])


@given(st.dictionaries(st.integers(0, len(SPARSE) - 1), st.integers(0, 255), max_size=4))
def test_a_damaged_body_is_read_or_refused(changes):
    try:
        for message in wire.read_pass(bytes(changes.get(place, byte) for place, byte in enumerate(SPARSE))).data:
            wire.read_tokens(message.chunks)
            for entry in message.inputs:
                assert wire.read_tensor(entry.value, entry.key).size <= wire.cells_of(entry.value)
    except sapwood.InputError:
        assert changes


@pytest.mark.slow
def test_memory_is_flat_over_500_snapshots(served, client, base):
    trainer, sizes = client.create_lora_training_client(base, rank=256), []  # 1.3 MB a snapshot
    for _ in range(500):
        sampler = trained(trainer).save_weights_and_get_sampling_client()
        sampler.sample(text(list(range(3, 90))), 4, types.SamplingParams(max_tokens=4)).result()
        sizes.append(psutil.Process(served.pid).memory_info().rss / 1e6)
    print(f"MB after 100 and 500 steps: {sizes[99]:.0f}, {sizes[-1]:.0f}")
    assert sizes[-1] - sizes[99] < 15
