"""Starts a real vLLM or SGLang on a CPU, on loopback.

SAPWOOD_TEST_VLLM_PYTHON or SAPWOOD_TEST_SGLANG_PYTHON names an interpreter that has it, as docs/guides/engines.md says.
For a server of your own with the real model in fp32, set SAPWOOD_TEST_VLLM or SAPWOOD_TEST_SGLANG to its URL instead,
and SAPWOOD_TEST_ENGINE_KEY to any key.
"""

import os
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest
import tiny
from transformers import AutoModelForCausalLM

KEY = os.environ.get("SAPWOOD_TEST_ENGINE_KEY", "a-test-key")
START_SECONDS = 600
_COMMANDS = {
    "sglang": "-m sglang.launch_server --device cpu --attention-backend torch_native --disable-overlap-schedule "
    "--max-total-tokens 4096 --grammar-backend none",
    "vllm": "-m vllm.entrypoints.cli.main serve --enforce-eager --logprobs-mode processed_logprobs "
    "--no-enable-chunked-prefill --max-num-seqs 64",
}
_LORA_FLAGS = {
    "sglang": "--enable-lora --max-lora-rank 16 --lora-backend torch_native --lora-target-modules all "
    "--lora-strict-loading",
    "vllm": "--enable-lora --max-lora-rank 16",
}
_VARIABLES = {
    "sglang": {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": "127.0.0.1"},
    "vllm": {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_CPU_KVCACHE_SPACE": "1"}
    | {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_SERVER_DEV_MODE": "1"},
}


def interpreter(kind):
    variable = f"SAPWOOD_TEST_{kind.upper()}_PYTHON"
    return os.environ.get(variable) or pytest.skip(f"{variable} is not set")


@contextmanager
def live_server(kind, model, log_path, *flags, lora=False, dtype="float32"):
    """Gives its URL. The model must be a folder, or in the hub's local cache."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [interpreter(kind), *_COMMANDS[kind].split(), *(_LORA_FLAGS[kind].split() if lora else ()), *flags]
    command += ["--model", str(model), "--dtype", dtype, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--admin-api-key" if kind == "sglang" else "--api-key", KEY]
    variables = {name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", "PYTHONPATH")}
    variables |= _VARIABLES[kind] | {"GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1", "HF_HUB_OFFLINE": "1"}
    with log_path.open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=variables, start_new_session=True)
    try:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + START_SECONDS
        while not _is_ready(url):
            assert process.poll() is None and time.monotonic() < deadline, log_path.read_text()[-3000:]
            time.sleep(1)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _is_ready(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False, timeout=30).is_success
    except httpx.TransportError:
        return False


class RealModelServers(ExitStack):
    """A server of each kind with the real model, started when it is first asked for."""

    def __init__(self, log_folder):
        super().__init__()
        self._log_folder = log_folder
        self._urls = {kind: os.environ.get(f"SAPWOOD_TEST_{kind.upper()}") for kind in _COMMANDS}

    def url(self, kind):
        if not self._urls[kind]:
            interpreter(kind)
            AutoModelForCausalLM.from_pretrained(tiny.REAL_MODEL)  # the server downloads nothing
            flags = ("--max-model-len", "1024") if kind == "vllm" else ()
            server = live_server(kind, tiny.REAL_MODEL, self._log_folder / f"{kind}.log", *flags, lora=True)
            self._urls[kind] = self.enter_context(server)
        return self._urls[kind]
