"""Writes a tiny sample of all that this version stores: PYTHONPATH=tests python scripts/format_fixture.py FOLDER

Run it once for each new format version. A released sample is never written again.
"""

import os
import shutil
import sys
from pathlib import Path

import tinker
import tiny
from servers import KEY, service
from tinker import types

import sapwood

MADE_IN = Path("/tmp/sapwood-format")
"""Configs hold absolute paths, so it is made in a place that says nothing of the machine."""
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def make() -> None:
    tiny.ARCHITECTURES["small"] = "llama", tiny.ARCHITECTURES["llama"][1] | SMALL
    model = str(tiny.save_model("small", MADE_IN / "model"))
    (MADE_IN / "rows.csv").write_text("prompt,answer\n" + "".join(f"Question {i}?,n\n" for i in range(8)))
    text = {
        "model": {"name": model, "lora_rank": 2, "device": "cpu"},
        "env": {"name": "dataset", "path": str(MADE_IN / "rows.csv"), "choices": ["y", "n"]},
        "loop": {"iterations": 2, "batch_size": 2, "learning_rate": 0.03, "advantage": "gae", "beta_kl": 0.01},
        "eval": {"temperature": 1.0, "samples": 4},
    }
    control = {
        "env": {"name": "gymnasium", "id": "CartPole-v1"},
        "policy": {"hidden": [4]},
        "control": {"horizon": 8},
        "loop": {"iterations": 2, "batch_size": 2, "num_substeps": 1, "epochs": 1},
        "eval": {"max_tasks": 2},
    }
    sapwood.train(control | {"output_dir": MADE_IN / "control"})
    layout = {"fsdp": True, "tensor_parallel": 2, "component_placement": {"actor": "0:0-3"}}
    sharded = {"model": text["model"] | {"lora_rank": 0}, "cluster": layout, "output_dir": MADE_IN / "sharded"}
    sapwood.train(text | sharded)
    with service(MADE_IN / "service", "--model", model) as served:
        job = sapwood.RLJob.from_config(text, served.url, KEY)
        job.submit()
        assert job.poll_until_complete(interval=0.2)["status"] == "succeeded"
        client = tinker.ServiceClient(base_url=served.url, api_key=KEY)
        trainer = client.create_lora_training_client(model, rank=1).result()
        inputs = {"target_tokens": [4, 5], "weights": [1.0, 1.0]}
        datum = types.Datum(model_input=types.ModelInput.from_ints([3, 4]), loss_fn_inputs=inputs)
        trainer.forward_backward([datum], "cross_entropy").result()
        trainer.optim_step(types.AdamParams(learning_rate=0.1)).result()
        trainer.save_state("first").result()
    (run,) = MADE_IN.glob("service/tinker/[!.]*")
    run.rename(run.with_name("trained"))  # git can't check out a name with a colon everywhere


if __name__ == "__main__":
    os.environ["TINKER_TELEMETRY"] = "0"
    MADE_IN.mkdir()
    try:
        make()
        shutil.copytree(MADE_IN, sys.argv[1], ignore=shutil.ignore_patterns(".lock", "locks", "*.png"))
    finally:
        shutil.rmtree(MADE_IN)
