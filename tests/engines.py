"""A stand-in that speaks vLLM's and SGLang's routes, over plain `transformers` and PEFT."""

import json
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import torch
from peft import PeftModel
from servers import LoopbackServer
from transformers import AutoModelForCausalLM


class MockEngine(LoopbackServer):
    request_queue_size = 512
    saves_memory = True

    def __init__(self, folder, is_tempered=True, key=None):
        self.folder, self.is_tempered, self.is_asleep, self.routes = folder, is_tempered, False, []
        self.models, lock, engine = {None: AutoModelForCausalLM.from_pretrained(folder)}, threading.Lock(), self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
                status, reply = 401, {"error": f"wrong key {self.headers['Authorization']}"}
                if not key or self.headers["Authorization"] == f"Bearer {key}":
                    with lock, torch.no_grad():
                        reply = engine.answer(self.path.partition("?")[0], body)
                    status, reply = (404, {"error": "no such route"}) if reply is None else (200, reply)
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

            do_GET = do_POST

            def log_message(self, *arguments):
                pass

        super().__init__(Handler)

    def answer(self, route, body):
        self.routes.append(route)
        match route.removeprefix("/v1"):
            case "/models" | "/reset_prefix_cache":
                return {"data": [{"id": "base"}], "success": True}
            case "/server_info":
                return dict.fromkeys(["enable_memory_saver", "enable_weights_cpu_backup"], self.saves_memory)
            case "/load_lora_adapter":
                base = AutoModelForCausalLM.from_pretrained(self.folder)
                self.models[body["lora_name"]] = PeftModel.from_pretrained(base, body["lora_path"])
            case "/unload_lora_adapter":
                del self.models[body["lora_name"]]
            case "/collective_rpc" | "/update_weights_from_disk":
                path = Path(body.get("model_path") or body["kwargs"]["weights_path"])
                self.models[None] = AutoModelForCausalLM.from_pretrained(path)
            case "/sleep" | "/release_memory_occupation":
                self.is_asleep = True
            case "/wake_up" | "/resume_memory_occupation":
                self.is_asleep = False
            case "/completions":
                model, prompt = self.models[None if body["model"] == "base" else body["model"]], body["prompt"]
                ids, logprobs = self.generate(model, prompt, body, body["max_tokens"], body.get("seed", 0))
                scores = [None, *({str(t): {"logprob": x}} for x, t, _ in self.score(model, prompt)[1:])]
                return {
                    "choices": [{"token_ids": ids, "logprobs": {"token_logprobs": logprobs}, "prompt_logprobs": scores}]
                }
            case "/generate":
                model, prompt, options = self.models[body["lora_path"]], body["input_ids"], body["sampling_params"]
                ids, logprobs = self.generate(
                    model, prompt, options, options["max_new_tokens"], options.get("sampling_seed", 0)
                )
                output = [[logprob, token, None] for token, logprob in zip(ids, logprobs, strict=True)]
                return {
                    "meta_info": {"output_token_logprobs": output, "input_token_logprobs": self.score(model, prompt)}
                }
            case _:
                return None
        return {}

    def score(self, model, tokens):
        logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        return [[logprobs[i - 1, token].item() if i else None, token, None] for i, token in enumerate(tokens)]

    def generate(self, model, prompt, options, count, seed):
        """It ignores stop strings, so the client must cut what runs past one."""
        assert not self.is_asleep
        ids, logprobs, generator = [], [], torch.Generator().manual_seed(seed)
        while len(ids) < count and not (ids and ids[-1] in options.get("stop_token_ids", ())):
            raw = model(torch.tensor([prompt + ids])).logits[0, -1]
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
