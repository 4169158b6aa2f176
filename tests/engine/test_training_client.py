import pickle
from dataclasses import replace

import pytest
import tiny
import torch

from sapwood import AdamParams, Datum, InputError, Model, SapwoodError, TrainingClient

DATA = [tiny.next_token_datum([5, 6, 7, 8, 9]), tiny.next_token_datum([5, 6, 7, 3], -0.2)]


@pytest.fixture
def client(model_of):
    return tiny.perturb(TrainingClient(model_of(), lora_rank=4))


def saved_for_backward(client, data):
    """The sizes of the activations that autograd keeps, a list for each micro-batch."""
    weights = {x.data_ptr() for x in (*client.model.module.parameters(), *client.parameters.values())}
    pieces = [[]]

    def record(tensor):
        in_backward = torch._C._current_graph_task_id() != -1
        if not in_backward and tensor.data_ptr() not in weights:
            pieces[-1].append(tensor.numel())
        return tensor

    def loss(batch):
        pieces.append([])
        return -batch.logprobs

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        client.forward_backward(data, loss)
    return pieces[:-1]


def test_the_eos_is_trained_and_the_whole_prompt_attended_when_pad_is_eos(model_of, tmp_path):
    for share in (True, False):
        client = tiny.perturb(TrainingClient(model_of(share_prefixes=share)))
        data = [Datum([5, 2, 6, 7], [7, 2], weights=[0.0, 1.0], positions=[2, 3]), tiny.next_token_datum([4, 5], 0.0)]
        assert tiny.assert_matches_plain(client, tiny.plain_model(client, tmp_path), data).loss > 0


def test_dropout_is_off(model_of):
    client = TrainingClient(model_of("gpt2", gradient_checkpointing=True))
    assert client.model.module.config.resid_pdrop > 0
    first, second = (client.forward_backward(DATA, "cross_entropy").logprobs for _ in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_tokens_are_shared_across_prompts_and_none_past_the_last_target_is_computed(client):
    data = [Datum([1, 2, 3, 4], [5], positions=[3]), Datum([1, 2, 6, 7, 8], [7], positions=[2]), Datum([], [])]
    output = client.forward(data)
    assert output.tokens_computed == 5
    assert [len(values) for values in output.logprobs] == [1, 1, 0]


def test_no_tokens_by_vocabulary_tensor_is_kept_for_backward(tmp_path, monkeypatch):
    model_type, settings = tiny.ARCHITECTURES["llama"]
    monkeypatch.setitem(tiny.ARCHITECTURES, "big", (model_type, settings | {"vocab_size": 30_000}))
    client = TrainingClient(Model(tiny.save_model("big", tmp_path), device="cpu", token_budget=2048), lora_head=True)
    data = [tiny.next_token_datum([10 + i] * 257) for i in range(8)]
    (sizes,) = saved_for_backward(client, data)
    assert sum(sizes) < 2048 * 30_000 / 10


def test_logits_in_many_chunks_equal_plain(client, tmp_path, monkeypatch):
    monkeypatch.setattr("sapwood.engine.backends.logprobs.CHUNK_LOGITS", 2 * tiny.VOCAB)
    monkeypatch.setattr("sapwood.engine.backends.logprobs.FEW_TOKENS", 3)
    data = [replace(DATA[0], allowed=[[6, 9], None, range(50), [9, 1]]), DATA[1]]
    tiny.assert_matches_plain(client, tiny.plain_model(client, tmp_path), data)


def test_in_bf16_the_heads_gradient_is_summed_over_chunks_in_fp32(model_of, monkeypatch):
    """In bf16, a sum of like terms stops growing at 256 of them."""
    monkeypatch.setattr("sapwood.engine.backends.logprobs.CHUNK_LOGITS", tiny.VOCAB)
    client, gradients = TrainingClient(model_of("qwen2", dtype="bfloat16"), lora_rank=0), []
    for count in 1, 600:  # temperatures that differ make a chunk of each
        data = [Datum([5], [6], weights=[1], temperature=1 + 1e-6 * i) for i in range(count)]
        client.forward_backward(data, "cross_entropy")
        gradients.append(tiny.take_gradients(client)["lm_head.weight"] / count)
    assert (gradients[1] - gradients[0]).norm() < 0.01 * gradients[0].norm()


def test_memory_is_bounded_however_large_the_batch(model_of):
    client = TrainingClient(model_of(token_budget=60))
    small, large = ([tiny.next_token_datum([i] * 21) for i in range(count)] for count in (3, 60))
    assert max(map(sum, saved_for_backward(client, large))) <= 1.01 * max(map(sum, saved_for_backward(client, small)))


def test_an_unshared_sequence_far_over_the_budget_has_its_layers_recomputed(model_of):
    data = [tiny.next_token_datum([5] * 100)]
    roomy, tight = (
        saved_for_backward(TrainingClient(model_of(share_prefixes=False, token_budget=n)), data)[0] for n in (50, 40)
    )
    assert sum(tight) < sum(roomy) / 4


def test_gradient_checkpointing_keeps_less(model_of):
    plain, recomputed = (TrainingClient(model_of(gradient_checkpointing=on)) for on in (False, True))
    assert sum(saved_for_backward(recomputed, DATA)[0]) < sum(saved_for_backward(plain, DATA)[0]) / 4


def test_sampler_trainer_and_reference_share_the_base_weights(client):
    sampler = client.save_weights_and_get_sampling_client()
    assert sampler.model is client.model
    assert all("lora_" in name for name in (*client.parameters, *sampler._weights.tensors))


@pytest.mark.parametrize("rank", [4, 0])
def test_the_reference_is_the_starting_model(model_of, rank):
    client = TrainingClient(model_of(), lora_rank=rank)
    start = client.forward(DATA).logprobs
    client.forward_backward(DATA, "cross_entropy")
    client.optim_step(AdamParams(learning_rate=0.01))
    torch.testing.assert_close(client.forward(DATA, reference=True).logprobs, start, atol=1e-6, rtol=0)
    assert not torch.allclose(client.forward(DATA).logprobs[0], start[0], atol=1e-2)


def test_gradients_add_up_and_steps_equal_torch_adamw(client, tmp_path):
    plain = tiny.plain_model(client, tmp_path / "start")
    trainable = [x for x in plain.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=0.01, betas=(0.8, 0.9), eps=1e-4, weight_decay=0.1)
    adam = AdamParams(learning_rate=0.01, beta1=0.8, beta2=0.9, eps=1e-4, weight_decay=0.1, grad_clip_norm=0.5)
    for _ in range(3):
        tiny.plain_cross_entropy(plain, DATA)
        norm = torch.nn.utils.clip_grad_norm_(trainable, 0.5)
        optimizer.step()
        for datum in DATA:
            client.forward_backward([datum], "cross_entropy")
        assert client.optim_step(adam) == pytest.approx(norm.item(), rel=1e-3)
    torch.testing.assert_close(list(client.parameters.values()), trainable, atol=1e-4, rtol=0)


def test_named_losses_take_their_config(client):
    now = client.forward(DATA[:1]).logprobs[0]
    data = [replace(DATA[0], logprobs=(now - torch.tensor(2.0).log()).tolist(), advantages=[1.0] * 4)]
    assert client.forward(data, "importance_sampling").loss == pytest.approx(-8)
    assert client.forward(data, "ppo").loss == pytest.approx(-4.8)
    assert client.forward(data, "ppo", {"clip_high_threshold": 1.5}).loss == pytest.approx(-6)
    with pytest.raises(InputError, match="Did you mean clip_high_threshold"):
        client.forward(data, "ppo", {"clip_high": 1.5})


def test_a_custom_loss_may_couple_datums_in_different_pieces(model_of, tmp_path):
    def preference(data, logprobs):
        return -torch.nn.functional.logsigmoid(logprobs[0].mean() - logprobs[1].mean())

    client = tiny.perturb(TrainingClient(model_of(token_budget=1)))
    data = [DATA[0], tiny.next_token_datum([9, 8, 7])]
    plain = tiny.plain_model(client, tmp_path)
    expected = preference(data, [tiny.plain_logprobs(plain, datum) for datum in data])
    expected.backward()
    assert client.forward_backward_custom(data, preference).loss == pytest.approx(expected.item(), abs=1e-5)
    gradients = [x.grad for x in plain.parameters() if x.requires_grad]
    torch.testing.assert_close(list(tiny.take_gradients(client).values()), gradients, atol=1e-4, rtol=0)


@pytest.mark.parametrize("rank", [4, 0])
def test_load_state_restores_weights_and_optimizer_exactly(model_of, tmp_path, rank):
    def step(client):
        client.forward_backward(DATA, "cross_entropy")
        client.optim_step(AdamParams(learning_rate=0.01))

    first, second = (TrainingClient(model_of(), lora_rank=rank, seed=seed) for seed in (0, 1))
    step(first)
    first.save_state(tmp_path)
    second.forward_backward(DATA, "cross_entropy")
    second.load_state(tmp_path)
    step(first)
    step(second)
    assert second.version == 2
    torch.testing.assert_close(dict(first.parameters), dict(second.parameters), atol=0, rtol=0)


def test_state_that_does_not_fit_is_refused(client, model_of, tmp_path):
    client.save_state(tmp_path / "state")
    other_base = Model(tiny.save_model("llama", tmp_path / "other", seed=1), device="cpu")
    for other, message in [
        (TrainingClient(model_of(), lora_rank=8), "doesn't fit"),
        (TrainingClient(model_of(), lora_rank=4, lora_alpha=1), "lora_alpha 32"),
        (TrainingClient(model_of(), lora_rank=0), "another lora_rank"),
        (TrainingClient(other_base, lora_rank=4), "other base weights"),
    ]:
        with pytest.raises(InputError, match=message):
            other.load_state(tmp_path / "state")


def test_saved_state_cannot_run_code(client, tmp_path):
    client.save_state(tmp_path)
    torch.save({"format_version": 1, "call": print}, tmp_path / "trainer_state.pt")
    with pytest.raises(pickle.UnpicklingError):
        client.load_state(tmp_path)


def test_a_gradient_that_is_not_finite_changes_nothing(client):
    before = {name: x.detach().clone() for name, x in client.parameters.items()}
    client.forward_backward(DATA, lambda batch: batch.logprobs * float("inf"))
    with pytest.raises(SapwoodError, match="NaN or infinite"):
        client.optim_step(AdamParams())
    assert client.optim_step(AdamParams()) == 0
    torch.testing.assert_close(dict(client.parameters), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights": None}, "needs `weights`"),
        ({"weights": [1.0]}, "datum 1: weights has 1 entries"),
        ({"weights": [float("nan")] * 4}, "NaN"),
        ({"target_tokens": [1, 2, 3, 999]}, "token id 999"),
        ({"positions": [0, 1, 2, 4]}, "from 0 to 3"),
        ({"allowed": [[1]] * 4}, "not in its allowed set"),
        ({"temperature": 0}, "temperature above 0"),
        ({"model_input": [5] * 600}, "600 tokens.* 512"),
    ],
)
def test_a_bad_datum_is_refused_before_any_gradient_is_added(model_of, change, message):
    client = TrainingClient(model_of(token_budget=1))
    with pytest.raises(InputError, match=message):
        client.forward_backward([tiny.next_token_datum([1, 3]), replace(DATA[0], **change)], "cross_entropy")
    assert not tiny.take_gradients(client)


def test_a_missing_model_or_device_is_named(tmp_path, folder_of):
    with pytest.raises(InputError, match="no model folder"):
        Model(tmp_path / "absent")
    with pytest.raises(InputError, match="can't load the model"):
        Model(tmp_path)
    with pytest.raises(InputError, match="no device 'cuda:99'"):
        Model(folder_of("llama"), device="cuda:99")


def test_a_loss_that_reduces_its_piece_is_refused(client):
    with pytest.raises(InputError, match="one value per token"):
        client.forward_backward(DATA, lambda batch: -batch.logprobs.mean())


def test_longrope_is_kept_to_the_length_at_which_rows_cannot_affect_each_other(tmp_path, monkeypatch):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    settings = tiny.ARCHITECTURES["qwen2"][1] | {"rope_parameters": rope, "original_max_position_embeddings": 24}
    monkeypatch.setitem(tiny.ARCHITECTURES, "phi3", ("phi3", settings))
    client = tiny.perturb(TrainingClient(Model(tiny.save_model("phi3", tmp_path / "phi3"), device="cpu")))
    tiny.assert_matches_plain(client, tiny.plain_model(client, tmp_path), [*DATA, tiny.next_token_datum([7] * 25)])
    with pytest.raises(InputError, match=r"25 tokens.* 24"):
        client.forward([tiny.next_token_datum([7] * 26)])


def test_a_pass_that_fails_midway_leaves_no_part_of_its_gradient(model_of):
    client, pieces = TrainingClient(model_of(token_budget=8), lora_rank=2), []

    def fails_on_the_second(batch):
        pieces.append(batch)
        if len(pieces) == 2:
            raise torch.OutOfMemoryError
        return -batch.logprobs

    with pytest.raises(torch.OutOfMemoryError, match="gradient was dropped"):
        client.forward_backward([Datum([first] * 8, [5] * 8) for first in (3, 4)], fails_on_the_second)
    assert client.optim_step(AdamParams()) == 0
