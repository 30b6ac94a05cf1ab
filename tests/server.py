"""A loopback server that speaks vLLM's and SGLang's protocols from a tiny real model, and fails on demand.

To put a real vLLM behind those faults, save the tiny models with `tests.tiny.save_zoo`, and serve their `wide_teacher`
in fp32 twice: for pooling, and for generation with `--max-logprobs 384`. Give the two addresses as
`GKD_PLUS_TEST_POOLING_URL` and `GKD_PLUS_TEST_VLLM_URL`, and run `tests/teachers/test_served.py` and
`tests/cli/test_generate.py`.
"""

import json
import math
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gkd_plus.core._compat import outside_student_sharding

SCORING = ("/pooling", "/v1/completions", "/generate", "/v1/chat/completions")
# With these set, the tests use a real vLLM in place of the tiny model.
REAL = {"pooling": os.environ.get("GKD_PLUS_TEST_POOLING_URL"), "vllm": os.environ.get("GKD_PLUS_TEST_VLLM_URL")}


class Refusal(Exception):
    pass


class Engine:
    """`kind` is `pooling`, `vllm` or `sglang`."""

    def __init__(self, folder, kind, context=2048, most_logprobs=1000):
        with outside_student_sharding(), torch.random.fork_rng(devices=[]):
            self.model = AutoModelForCausalLM.from_pretrained(folder).eval()
        self.tokenizer, self.name, self.kind = AutoTokenizer.from_pretrained(folder), str(folder), kind
        self.context, self.most_logprobs, self.lock = context, most_logprobs, threading.Lock()

    def __call__(self, path, body):
        routes = {"/v1/models": self.models, "/detokenize": self.detokenize}
        routes |= {
            "pooling": {"/pooling": self.pooling},
            "vllm": {"/v1/completions": self.completions, "/v1/chat/completions": self.chat},
            "sglang": {"/generate": self.generate},
        }[self.kind]
        if path not in routes:
            return 404, b'{"detail": "Not Found"}'
        try:
            with self.lock, torch.no_grad():
                reply = routes[path](body)
        except Refusal as error:
            return 400, json.dumps({"error": {"message": str(error)}}).encode()
        return 200, reply if isinstance(reply, bytes) else json.dumps(reply).encode()

    def models(self, body):
        owner = "sglang" if self.kind == "sglang" else "vllm"
        return {"data": [{"id": self.name, "root": self.name, "owned_by": owner, "max_model_len": self.context}]}

    def detokenize(self, body):
        return {"text" if self.kind == "sglang" else "prompt": self.tokenizer.decode(body["tokens"])}

    def ids(self, tokens, more=0):
        if len(tokens) + more > self.context:
            raise Refusal(f"This model's maximum context length is {self.context} tokens.")
        return torch.tensor([tokens])

    def pooling(self, body):
        assert (body["task"], body["use_activation"], body["encoding_format"]) == ("token_embed", False, "bytes")
        states = self.model.base_model(self.ids(*body["input"]))[0]
        return states.to(getattr(torch, body["embed_dtype"])).view(torch.uint8).numpy().tobytes()

    def log_probs(self, tokens, k):
        """For each token but the first: the top k, and then the token itself."""
        if k > self.most_logprobs:
            raise Refusal(f"Requested prompt logprobs of {k}, which is greater than max allowed: {self.most_logprobs}")
        rows = self.model(self.ids(tokens, 1)).logits[0].log_softmax(-1)
        chosen = [[*row.topk(k).indices.tolist(), token] for row, token in zip(rows, tokens[1:], strict=False)]
        return [list(zip(row[ids].tolist(), ids, strict=True)) for row, ids in zip(rows, chosen, strict=False)]

    def sampled(self, prompt, room, temperature, stops, seed):
        generator, ids = torch.Generator().manual_seed(seed), []
        while len(ids) < room and not (ids and ids[-1] in stops):
            logits = self.model(self.ids(prompt + ids)).logits[0, -1]
            probs = (logits / (temperature or 1)).softmax(-1)
            ids.append(int(torch.multinomial(probs, 1, generator=generator) if temperature else logits.argmax()))
        return ids

    def completions(self, body):
        if "prompt_logprobs" not in body:
            prompts = body["prompt"] if isinstance(body["prompt"][0], list) else [body["prompt"]]
            settings = [*(body[name] for name in ("max_tokens", "temperature", "stop_token_ids")), body.get("seed", 0)]
            told = [{"prompt_token_ids": ids, "token_ids": self.sampled(ids, *settings)} for ids in prompts]
            return {"choices": [each | {"logprobs": None} for each in told]}
        rows = self.log_probs(body["prompt"], body["prompt_logprobs"])
        entries = [{str(i): {"logprob": value} for value, i in reversed(row)} for row in rows]
        return {"choices": [{"prompt_logprobs": [None, *entries]}]}

    def generate(self, body):
        settings = body["sampling_params"]
        if settings["max_new_tokens"]:
            values = (settings[name] for name in ("max_new_tokens", "temperature", "stop_token_ids"))
            return {"output_ids": self.sampled(body["input_ids"], *values, 0)}
        rows = self.log_probs(body["input_ids"], body["top_logprobs_num"])
        told = {"input_token_logprobs": [[None, body["input_ids"][0], None], *([*row[-1], None] for row in rows)]}
        if body["top_logprobs_num"]:
            told["input_top_logprobs"] = [None, *([[*pair, None] for pair in row[:-1]] for row in rows)]
        return {"meta_info": {name: values[body["logprob_start_len"] :] for name, values in told.items()}}

    def chat(self, body):
        prompt = self.tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True)["input_ids"]
        ids = self.sampled(prompt, body["max_tokens"], body["temperature"], [2], body.get("seed", 0))
        message = {"role": "assistant", "content": self.tokenizer.decode(ids, skip_special_tokens=True)}
        return {"choices": [{"message": message, "finish_reason": "stop" if ids[-1] == 2 else "length"}]}


def forwarding_to(url):
    client = httpx2.Client(timeout=120)
    served = client.get(f"{url}/v1/models").json()["data"][0]["id"]  # It has the same model from another folder.

    def forward(path, body):
        reply = client.request("GET" if body is None else "POST", url + path, json=body and body | {"model": served})
        return reply.status_code, reply.content

    return forward


def spoiled(path, content, fault):
    """A reply that arrives whole, and is wrong."""
    if fault == "garbage":
        return b"<html>Bad gateway</html>"
    if path == "/pooling":
        return content[: len(content) // 2] if fault == "short" else b"\xff" * len(content)
    reply = json.loads(content)
    entries = (
        reply["meta_info"]["input_top_logprobs"] if path == "/generate" else reply["choices"][0]["prompt_logprobs"]
    )
    if fault == "short":
        entries.pop()
    elif path == "/generate":
        entries[-1][1][0] = math.nan
    else:
        next(iter(entries[-1].values()))["logprob"] = math.nan
    return json.dumps(reply).encode()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, size = self.server, int(self.headers.get("Content-Length", 0))
        body = json.loads(self.rfile.read(size)) if size else None
        given, fault = self.headers.get("Authorization", ""), None
        if self.path in SCORING:
            server.requests.append(body)
            fault = server.fault(body)
        if server.key and given != f"Bearer {server.key}":
            status, content = 401, f"Wrong key: {given}".encode()
        elif fault == "drop":
            return
        elif isinstance(fault, int):
            status, content = fault, b"Try later."
        else:
            status, content = server.engine(self.path, body)
            content = spoiled(self.path, content, fault) if fault in ("short", "nan", "garbage") else content
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[:-3] if fault == "cut" else content)

    do_POST = do_GET

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256
    key = None

    def fault(self, body):
        """None, a status, `drop`, `cut`, `short`, `nan` or `garbage`. A test replaces this."""


@contextmanager
def serving(folder, kind, real=False, **options):
    """With `real`, faults are injected in front of a real vLLM, if the environment names one."""
    server = Server(("127.0.0.1", 0), Handler)
    url = REAL.get(kind) if real else None
    server.engine, server.requests = forwarding_to(url) if url else Engine(folder, kind, **options), []
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
