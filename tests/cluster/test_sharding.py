"""Every layout of a model over ranks trains as one process does, on a real local Ray."""

import json
import random
import shutil

import pytest
import tiny
import torch
from crews import Talker, train_once, train_spread
from safetensors.torch import load_file

import sapwood
from sapwood.config.cluster import ClusterConfig
from sapwood.config.model import ModelConfig
from sapwood.config.peft_adapter import is_foreign_adapter
from sapwood.text.factories import load_model

FSDP, TENSOR = {"fsdp": True}, {"tensor_parallel": 2}
MEGATRON = {"backend": "megatron"}
PIPELINE = MEGATRON | {"pipeline_parallel": 2}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    with sapwood.Cluster(timeout_seconds=300) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def pair(cluster):
    return Talker.create_group().launch(cluster, "0:0-1")


@pytest.fixture(scope="module")
def four(cluster):
    return Talker.create_group().launch(cluster, "0:0-3", name="four")


def uneven_batches():
    rng = random.Random(0)
    prompts = [[rng.randrange(3, tiny.VOCAB) for _ in range(length)] for length in (20, 3, 7)]
    uneven = [
        tiny.next_token_datum(
            prompt + [rng.randrange(3, tiny.VOCAB) for _ in range(rng.randrange(1, 9))], rng.random() / 50
        )
        for prompt, count in zip(prompts, (6, 1, 2), strict=True)
        for _ in range(count)
    ]
    choice = sapwood.Datum(
        [*prompts[0], tiny.EOS], [250], positions=[20], allowed=[[4, 250]], weights=[0.1], temperature=0.7
    )
    return [[*uneven, choice], uneven[:1], []]  # the second leaves a rank with no work


def restored(model, settings, folder):
    """The weights and Adam's state, as one process loads them."""
    (client := sapwood.TrainingClient(model, **settings)).load_state(folder)
    state = client._optimizer.state
    return dict(client.parameters), {name: state[x] for name, x in client.parameters.items() if x in state}


def assert_trains_as_one_process(group, folder, tmp_path, lora_rank, layout, adapter=(), most_held=0.9, **model_keys):
    batches = uneven_batches()
    config = ModelConfig(name=str(folder), device="cpu", token_budget=9, **model_keys)
    settings = {"lora_rank": lora_rank, "lora_head": bool(lora_rank), "value_head": True} | dict(adapter)
    first = tiny.perturb(sapwood.TrainingClient(model := load_model(config), **settings))
    first.forward_backward(batches[0], "cross_entropy")
    first.optim_step(sapwood.AdamParams())
    first.save_state(tmp_path / "start")

    expected, norm, whole = train_once(model, settings, tmp_path / "start", batches, tmp_path / "one")
    arguments = (config, layout, settings, tmp_path / "start", batches, tmp_path / "many")
    results = group.run(train_spread, *arguments).wait()
    for outputs, own_norm, held in results:
        assert own_norm == pytest.approx(norm, rel=1e-5)
        assert (held < most_held * whole) == bool(layout.keys() - MEGATRON.keys())
        for output, alone in zip(outputs, expected, strict=True):
            for name in ("logprobs", "entropy", "values", "loss", "metrics"):
                torch.testing.assert_close(getattr(output, name), getattr(alone, name), atol=1e-4, rtol=1e-5)
            if ClusterConfig(**layout).replicas(len(results)) == 1:
                assert output.tokens_computed == alone.tokens_computed
    (weights, many), (its_weights, one) = (restored(model, settings, tmp_path / name) for name in ("many", "one"))
    torch.testing.assert_close(many, one, atol=1e-5, rtol=1e-5)
    many, one = ({name: state["exp_avg"] for name, state in side.items()} for side in (many, one))
    assert max(gradient.abs().max() for name, gradient in one.items() if "layers" in name or ".h." in name) > 0.01
    torch.testing.assert_close(many, one, atol=1e-5 * max(1, *(x.abs().max().item() for x in one.values())), rtol=0)
    torch.testing.assert_close(weights, its_weights, atol=1e-5, rtol=0)
    assert (tmp_path / "many/trainer_state.pt").exists() != bool(layout)
    assert not is_foreign_adapter(tmp_path / "many")  # or a start from it would lose the value head
    return max((many[name] - one[name]).abs().max().item() for name in one)


@pytest.mark.parametrize("lora_rank", [4, 0])
@pytest.mark.parametrize("layout", [{}, FSDP, TENSOR], ids=str)
def test_two_ranks_give_the_gradients_of_one_process(pair, folder_of, tmp_path, lora_rank, layout):
    assert_trains_as_one_process(pair, folder_of("odd"), tmp_path, lora_rank, layout)


@pytest.mark.parametrize(
    ("architecture", "layout", "recomputes"),
    [
        ("llama", PIPELINE, False),
        ("qwen3", MEGATRON | TENSOR, True),
        pytest.param("llama", MEGATRON | TENSOR, False, marks=slow),
        pytest.param("qwen2", MEGATRON | TENSOR, False, marks=slow),
        pytest.param("qwen3", PIPELINE, True, marks=slow),
        pytest.param("llama", MEGATRON, False, marks=slow),
    ],
    ids=str,
)
def test_so_does_megatron(pair, folder_of, tmp_path, architecture, layout, recomputes):
    folder = folder_of(architecture)
    assert assert_trains_as_one_process(pair, folder, tmp_path, 0, layout, gradient_checkpointing=recomputes) < 1e-5


@slow
@pytest.mark.parametrize(
    ("architecture", "lora_rank", "layout"),
    [
        ("odd", 4, TENSOR),
        ("odd", 4, FSDP | TENSOR),
        ("odd", 0, FSDP | TENSOR),
        ("llama", 0, FSDP | TENSOR),
        ("llama", 0, PIPELINE | TENSOR),
        ("qwen3", 0, PIPELINE | TENSOR),
        ("llama", 0, PIPELINE),
        ("deep", 0, MEGATRON | {"pipeline_parallel": 4}),
    ],
    ids=str,
)
def test_so_do_four_ranks(four, folder_of, tmp_path, architecture, lora_rank, layout):
    assert assert_trains_as_one_process(four, folder_of(architecture), tmp_path, lora_rank, layout) < 1e-5


@pytest.mark.parametrize(
    ("architecture", "layout"),
    [("llama", FSDP), pytest.param("gpt2", FSDP, marks=slow), pytest.param("gemma2", TENSOR, marks=slow)],
    ids=str,
)
def test_so_do_other_architectures_with_recomputed_layers(pair, folder_of, tmp_path, architecture, layout):
    assert_trains_as_one_process(pair, folder_of(architecture), tmp_path, 0, layout, gradient_checkpointing=True)


@pytest.mark.parametrize(("lora_rank", "layout"), [(0, FSDP), pytest.param(4, TENSOR, marks=slow)], ids=str)
def test_so_do_hybrid_models(pair, folder_of, tmp_path, lora_rank, layout):
    most_held = 0.9 if layout is FSDP else 0.95  # tensor parallelism leaves the vision tower whole
    assert_trains_as_one_process(pair, folder_of("qwen3_5"), tmp_path, lora_rank, layout, most_held=most_held)


@slow
@pytest.mark.parametrize(
    ("architecture", "lora_rank", "layout"),
    [("qwen3_moe", 4, FSDP), ("qwen3_moe", 0, FSDP), ("qwen3_moe", 4, TENSOR), ("gpt_oss", 4, FSDP)],
    ids=str,
)
def test_so_do_experts_and_routers(pair, folder_of, tmp_path, architecture, lora_rank, layout):
    folder, adapter = folder_of(architecture), {"lora_routers": True}
    most_held = 0.9 if layout is FSDP else 0.95  # tensor parallelism leaves the experts whole
    assert_trains_as_one_process(
        pair, folder, tmp_path, lora_rank, layout, adapter, most_held, gradient_checkpointing=layout is FSDP
    )


@slow
def test_so_do_frozen_recurrent_layers_under_fsdp(pair, folder_of, tmp_path):
    assert_trains_as_one_process(pair, folder_of("lfm2"), tmp_path, 4, FSDP, {"lora_mlp": False})


@slow
def test_so_does_megatron_with_a_model_that_must_be_loaded_whole(pair, folder_of, tmp_path):
    folder = shutil.copytree(folder_of("llama"), tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(folder_of("llama") / "model.safetensors"), folder / "pytorch_model.bin")
    assert assert_trains_as_one_process(pair, folder, tmp_path, 0, PIPELINE) < 1e-5


def test_a_model_with_no_plan_for_tensor_parallelism_is_refused(pair, folder_of, tmp_path):
    with pytest.raises(sapwood.InputError, match=r"Use cluster\.fsdp"):
        assert_trains_as_one_process(pair, folder_of("gpt2"), tmp_path, 4, TENSOR)


@slow
def test_a_checkpoint_goes_from_any_layout_to_any_other(pair, four, folder_of, tmp_path):
    config = ModelConfig(name=str(folder_of("llama")), device="cpu", token_budget=9)
    model, settings, batches = load_model(config), {"lora_rank": 0, "value_head": True}, uneven_batches()[:1]
    for name in ("one-0", "many-0"):
        sapwood.TrainingClient(model, **settings).save_state(tmp_path / name)
    layouts = [
        (four, PIPELINE | TENSOR),
        (four, FSDP | TENSOR),
        (pair, PIPELINE),
        (four, FSDP),
        (pair, MEGATRON | TENSOR),
    ]
    for step, (group, layout) in enumerate(layouts):
        train_once(model, settings, tmp_path / f"one-{step}", batches, tmp_path / f"one-{step + 1}")
        folders = tmp_path / f"many-{step}", batches, tmp_path / f"many-{step + 1}"
        group.run(train_spread, config, layout, settings, *folders).wait()
    many, one = (restored(model, settings, tmp_path / f"{name}-5") for name in ("many", "one"))
    torch.testing.assert_close(many, one, atol=1e-5, rtol=1e-4)
    assert json.loads((tmp_path / "many-5/trainer_state.json").read_text())["version"] == 5


@slow
@pytest.mark.parametrize("layout", [FSDP | TENSOR, PIPELINE | TENSOR], ids=str)
def test_in_bf16_the_gradient_is_one_processs_and_has_fp32_digits(four, folder_of, tmp_path, layout):
    config = ModelConfig(name=str(folder_of("llama")), device="cpu", dtype="bfloat16", token_budget=9)
    model, settings, batches = load_model(config), {"lora_rank": 0, "value_head": True}, uneven_batches()
    sapwood.TrainingClient(model, **settings).save_state(tmp_path / "start")
    train_once(model, settings, tmp_path / "start", batches, tmp_path / "one")
    four.run(train_spread, config, layout, settings, tmp_path / "start", batches, tmp_path / "many").wait()
    states = (restored(model, settings, tmp_path / name)[1].values() for name in ("many", "one"))
    many, one = (torch.cat([own["exp_avg"].flatten() for own in state]) for state in states)
    assert (many - one).norm() < 0.05 * one.norm() and (many != many.bfloat16()).float().mean() > 0.5
