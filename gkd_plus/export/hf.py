"""A folder that transformers and vLLM load, with its weights packed by compressed-tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from ..models.layers import repeated_layers
from ..models.loading.compatibility import ModelInfo
from ..models.loading.weights import skeleton
from ..quantization.grids import HF_TYPES, hf_scales, hf_scheme
from ..quantization.training import refuse_unless_roundable
from .runtime import Runtime, Transformers
from .student import load_whole


@dataclass(frozen=True)
class HfFormat:
    quantize: str | None
    suffix = ""

    def check(self, student: ModelInfo) -> None:
        if self.quantize is not None:
            if self.quantize not in HF_TYPES:
                raise ValueError(f"`--format hf` takes `--quantize` {' or '.join(HF_TYPES)}, and not {self.quantize}.")
            hf_scheme(self.quantize)
            refuse_unless_roundable(skeleton(student.config), self.quantize)

    def paths(self, output: Path) -> list[Path]:
        return [output]

    def write(self, student: ModelInfo, output: Path) -> None:
        model = load_whole(student)
        student.tokenizer.save_pretrained(output)
        if self.quantize is None:
            return model.save_pretrained(output)  # type: ignore[no-any-return]
        _save_compressed(model, self.quantize, output)

    @contextmanager
    def running(self, output: Path, context: int) -> Iterator[Runtime]:
        size = sum(file.stat().st_size for file in output.glob("*.safetensors"))
        yield Transformers(AutoModelForCausalLM.from_pretrained(output), AutoTokenizer.from_pretrained(output), size)


@torch.no_grad()
def _save_compressed(model: PreTrainedModel, quantize: str, output: Path) -> None:
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme, apply_quantization_config

    scheme, inside = hf_scheme(quantize), {part for layer in repeated_layers(model) for part in layer.modules()}
    linear = {name: part for name, part in model.named_modules() if isinstance(part, torch.nn.Linear)}
    groups = {"group_0": QuantizationScheme(targets=["Linear"], weights=scheme)}
    left = [name for name, part in linear.items() if part not in inside]
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=left))
    for layer in (part for name, part in linear.items() if name not in left):
        layer.get_parameter("weight_scale").copy_(hf_scales(scheme, layer.weight))
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(output)
    compressor.update_config(output)
