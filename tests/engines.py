"""A stand-in that speaks vLLM's and SGLang's routes, over plain `transformers` and PEFT.

Its replies and refusals follow those of a live SGLang 1.0.1 and vLLM 0.32.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import torch
from peft import PeftModel
from servers import LoopbackServer
from transformers import AutoModelForCausalLM

OPEN_ROUTES = ("/generate", "/server_info")
"""SGLang's admin key doesn't guard these."""


class RefusalError(Exception):
    pass


class MockEngine(LoopbackServer):
    request_queue_size = 512
    saves_memory = True

    def __init__(self, folder, is_tempered=True, key=None, dtype=torch.float32, context=None):
        self.folder, self.is_tempered, self.is_asleep, self.routes, self.dtype = folder, is_tempered, False, [], dtype
        self.models, lock, engine = {None: self.read(folder)}, threading.Lock(), self
        self.context = context or self.models[None].config.max_position_embeddings

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
                status, reply = 401, {"error": f"wrong key {self.headers['Authorization']}"}
                if not key or self.path in OPEN_ROUTES or self.headers["Authorization"] == f"Bearer {key}":
                    try:
                        with lock, torch.no_grad():
                            status, reply = 200, engine.answer(self.path.partition("?")[0], body)
                    except RefusalError as error:
                        status, reply = error.args[0], {"error": {"message": error.args[1]}}
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

            do_GET = do_POST

            def log_message(self, *arguments):
                pass

        super().__init__(Handler)

    def read(self, folder):
        return AutoModelForCausalLM.from_pretrained(folder, dtype=self.dtype)

    def load_adapter(self, name, folder):
        self.models[name] = PeftModel.from_pretrained(self.read(self.folder), folder)

    def load_weights(self, folder):
        self.models[None] = self.read(folder)

    def model_for(self, adapter, prompt, count, longest_prompt):
        if adapter not in self.models:
            raise RefusalError(400, f"no adapter {adapter}")
        if len(prompt) > longest_prompt or len(prompt) + count > self.context:
            raise RefusalError(400, f"the maximum context length is {self.context} tokens")
        return self.models[adapter]

    def answer(self, route, body):
        self.routes.append(route)
        match route.removeprefix("/v1"):
            case "/models" | "/reset_prefix_cache":
                return {"data": [{"id": "base", "max_model_len": self.context}], "success": True}
            case "/server_info":
                flags = dict.fromkeys(["enable_memory_saver", "enable_weights_cpu_backup"], self.saves_memory)
                return flags | {"max_req_input_len": self.context - 6}
            case "/load_lora_adapter":
                self.load_adapter(body["lora_name"], Path(body["lora_path"]))
            case "/unload_lora_adapter":
                del self.models[body["lora_name"]]
            case "/collective_rpc" | "/update_weights_from_disk":
                self.load_weights(Path(body.get("model_path") or body["kwargs"]["weights_path"]))
            case "/sleep" | "/release_memory_occupation":
                self.is_asleep = True
            case "/wake_up" | "/resume_memory_occupation":
                self.is_asleep = False
            case "/completions":
                adapter, prompt, count = body["model"], body["prompt"], body["max_tokens"]
                model = self.model_for(None if adapter == "base" else adapter, prompt, count, self.context - 1)
                ids, logprobs = self.generate(model, prompt, body, count, body.get("seed", 0))
                choice = {"token_ids": ids, "logprobs": {"token_logprobs": logprobs}, "prompt_logprobs": None}
                if "prompt_logprobs" in body:
                    scores = ({str(t): {"logprob": x}} for x, t, _ in self.score(model, prompt)[1:])
                    choice["prompt_logprobs"] = [None, *scores]
                return {"choices": [choice]}
            case "/generate":
                prompt, options = body["input_ids"], body["sampling_params"]
                count, longest = options["max_new_tokens"], self.context - 6
                model = self.model_for(body["lora_path"], prompt, count, longest)
                count = min(count, self.context - 2 - len(prompt))  # it ends such a reply early, with no error
                ids, logprobs = self.generate(model, prompt, options, count, options.get("sampling_seed", 0))
                output = [[logprob, token, None] for token, logprob in zip(ids, logprobs, strict=True)]
                scores = self.score(model, prompt) if body["logprob_start_len"] == 0 else []
                return {"meta_info": {"output_token_logprobs": output, "input_token_logprobs": scores}}
            case _:
                raise RefusalError(404, "no such route")
        return None

    def score(self, model, tokens):
        logprobs = model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)
        return [[logprobs[i - 1, token].item() if i else None, token, None] for i, token in enumerate(tokens)]

    def generate(self, model, prompt, options, count, seed):
        """It ignores stop strings, so the client must cut what runs past one."""
        assert not self.is_asleep
        ids, logprobs, generator = [], [], torch.Generator().manual_seed(seed)
        while len(ids) < count and not (ids and ids[-1] in options.get("stop_token_ids", ())):
            raw = model(torch.tensor([prompt + ids])).logits[0, -1].float()
            logits = raw / (options.get("temperature") or 1)
            if allowed := options.get("allowed_token_ids"):
                logits = logits.where(torch.isin(torch.arange(len(raw)), torch.tensor(allowed)), -torch.inf)
            drawn = (
                torch.multinomial(logits.softmax(0), 1, generator=generator)
                if options.get("temperature")
                else logits.argmax()
            )
            ids.append(int(drawn))
            logprobs.append((logits if self.is_tempered else raw).log_softmax(0)[drawn].item())
        return ids, logprobs
