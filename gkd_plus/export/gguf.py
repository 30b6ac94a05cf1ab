"""A GGUF file for llama.cpp, and a Modelfile for Ollama."""

import re
import subprocess
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from ..models.loading.compatibility import ModelInfo
from . import llama_cpp
from .modelfile import modelfile
from .runtime import Runtime
from .student import load_whole

_EXACT = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
_STOP_KEYS = ("eos", "eot", "eom")  # A GGUF file has room for three stop tokens.


@dataclass(frozen=True)
class GgufFormat:
    quantize: str | None
    suffix = ".gguf"

    def check(self, student: ModelInfo) -> None:
        for program in (llama_cpp.CONVERTER, "llama-quantize", "llama-server"):
            llama_cpp.find(program)
        if find_spec("sentencepiece") is None:
            raise ValueError("llama.cpp's converter needs sentencepiece. Install the `export` extra.")
        usage = subprocess.run(llama_cpp.command("llama-quantize", "--help"), capture_output=True, text=True).stdout
        types = [name.lower() for name in re.findall(r"^\s*\d+\s+or\s+(\w+)", usage, re.M)]
        if self.quantize is not None and types and self.quantize not in types:
            raise ValueError(f"llama.cpp has no type {self.quantize}. Choose one of: {', '.join(types)}.")
        if len(set(student.stop_ids)) > len(_STOP_KEYS):
            raise ValueError(
                "A GGUF file holds three stop tokens. Keep no more in the student's generation_config.json."
            )

    def paths(self, output: Path) -> list[Path]:
        return [output, output.with_suffix(".Modelfile")]

    def write(self, student: ModelInfo, output: Path) -> None:
        model, stops = load_whole(student), dict.fromkeys([student.tokenizer.eos_token_id, *student.stop_ids])
        keys = zip(_STOP_KEYS, (token for token in stops if token is not None), strict=False)
        overrides = [x for key, token in keys for x in ("--override-kv", f"tokenizer.ggml.{key}_token_id=int:{token}")]
        with TemporaryDirectory(dir=output.parent) as folder:
            model.save_pretrained(folder), student.tokenizer.save_pretrained(folder)
            whole, exact = Path(folder, "whole.gguf"), _EXACT[model.dtype]  # So that the weights are rounded only once.
            del model
            options = ["--outfile", whole, "--outtype", exact, f"--model-name={output.stem}"]
            llama_cpp.run(llama_cpp.CONVERTER, folder, *options)
            llama_cpp.run("llama-quantize", *overrides, whole, output, self.quantize or exact)
        self.paths(output)[1].write_text(modelfile(student, output.name), encoding="utf-8")

    def running(self, output: Path, context: int) -> AbstractContextManager[Runtime]:
        return llama_cpp.serving(output, context)
