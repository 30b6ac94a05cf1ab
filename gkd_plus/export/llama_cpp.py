"""Finds and runs llama.cpp's own programs."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import httpx2

from ..core.distributed import note
from ..data.messages import Message
from ..generation.settings import Ids
from .runtime import TIMED_TOKENS

HOME, CONVERTER = "LLAMA_CPP_DIR", "convert_hf_to_gguf.py"
_SLOTS, _SECONDS_TO_START = 4, 600


def find(program: str) -> str:
    homes = [Path(home, inner) for home in filter(None, [os.environ.get(HOME)]) for inner in ("", "bin", "build/bin")]
    path = os.pathsep.join([*map(str, homes), os.environ.get("PATH", "")])
    if (found := shutil.which(program, os.F_OK, path)) is None:
        raise ValueError(
            f"`--format gguf` needs llama.cpp's {program}, which is neither in {HOME} nor on the PATH. Get all with:\n"
            "  git clone https://github.com/ggml-org/llama.cpp && cd llama.cpp\n"
            f'  cmake -B build && cmake --build build -j --target llama-quantize llama-server && export {HOME}="$PWD"\n'
            "Do not install its Python requirements, which would replace torch. See docs/guides/export.md."
        )
    return found


def command(program: str, *arguments: object) -> list[str]:
    return [*[sys.executable] * (program == CONVERTER), find(program), *map(str, arguments)]


def run(program: str, *arguments: object) -> None:
    done = subprocess.run(command(program, *arguments), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise ValueError(f"llama.cpp's {program} has failed. It ended with:\n{done.stderr.strip()[-800:]}")


@dataclass
class LlamaServer:
    http: httpx2.Client
    name: str = "llama.cpp"

    def _post(self, path: str, **body: object) -> Any:
        try:
            return self.http.post(path, json=body).raise_for_status().json()
        except httpx2.HTTPError as error:
            said = error.response.text[:300] if isinstance(error, httpx2.HTTPStatusError) else error
            raise ValueError(f"llama-server could not answer {path} for the export: {said}") from None

    def _complete(self, prompt: list[int], count: int, **options: object) -> Any:
        greedy = {"temperature": 0, "samplers": ["temperature"], "cache_prompt": False, "return_tokens": True}
        return self._post("/completion", prompt=prompt, n_predict=count, **greedy, **options)

    def _answer(self, prompt: list[int], room: int) -> list[int]:
        try:
            return list(self._complete(prompt, room)["tokens"])
        except ValueError as error:
            if "Failed to parse" not in str(error):
                raise
            return []

    def answers(self, prompts: Ids, room: int) -> Ids:
        with ThreadPoolExecutor(_SLOTS) as pool:
            answers = list(pool.map(lambda prompt: self._answer(prompt, room), prompts))
        if failed := answers.count([]):
            note(f"llama-server withheld {failed:,} answers, whose bytes are no valid text. They count as empty.")
        return answers

    def token_ids(self, text: str) -> list[int]:
        return list(self._post("/tokenize", content=text)["tokens"])

    def prompt_ids(self, turns: Sequence[Message]) -> list[int]:
        text = self._post("/apply-template", messages=turns)["prompt"]
        return list(self._post("/tokenize", content=text, add_special=True)["tokens"])

    def tokens_a_second(self, prompt: list[int]) -> float:
        only_a_letter = [[self.token_ids("a")[-1], 1e4]]  # It then neither stops nor writes broken text.
        return float(self._complete(prompt, TIMED_TOKENS, logit_bias=only_a_letter)["timings"]["predicted_per_second"])

    def size(self) -> tuple[int, int]:
        about = self.http.get("/v1/models").json()["data"][0]["meta"]
        return about["n_params"], about["size"]


@contextmanager
def serving(file: Path, context: int) -> Iterator[LlamaServer]:
    """It listens only on this machine, and answers only to a key that nobody else has."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, key = free.getsockname()[1], secrets.token_hex()
    options = ["--host", "127.0.0.1", "--port", port, "--parallel", _SLOTS, "--ctx-size", _SLOTS * context, "--jinja"]
    environment = {name: x for name, x in os.environ.items() if not name.startswith("LLAMA_ARG")} | {
        "LLAMA_API_KEY": key
    }
    headers, arguments = {"Authorization": f"Bearer {key}"}, command("llama-server", "--model", file, *options)
    with (
        TemporaryFile() as log,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=None, trust_env=False) as http,
        subprocess.Popen(arguments, stdout=log, stderr=log, env=environment) as server,
    ):
        try:
            deadline = time.monotonic() + _SECONDS_TO_START
            while not _is_ready(http):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise ValueError(
                        f"llama-server cannot load the export:\n{log.read().decode(errors='replace')[-800:]}"
                    )
                time.sleep(0.1)
            yield LlamaServer(http)
        finally:
            server.kill()


def _is_ready(http: httpx2.Client) -> bool:
    with suppress(httpx2.TransportError):
        return bool(http.get("/health", timeout=5).is_success)
    return False
