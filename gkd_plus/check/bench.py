"""The small random models and rows that the checks run on. They are the same on every rank."""

import random
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel, PreTrainedTokenizerFast

from ..core._compat import outside_student_sharding, saving_on_any_rank
from ..losses.functional import IGNORE

VOCAB = 1024
_SHAPES = {"student": (128, 2), "teacher": (256, 3)}  # Width and layers.


@dataclass(frozen=True)
class Bench:
    folder: Path  # This rank's own.
    device: torch.device

    def path(self, name: str) -> str:
        """Of the `student`, its `adapter` or the `teacher`."""
        return str(self.folder / name)

    def load(self, name: str, **options: object) -> PreTrainedModel:
        """A whole model on the device, whatever the launcher shards. `adapter` is the student with LoRA."""
        with outside_student_sharding():
            model = AutoModelForCausalLM.from_pretrained(self.path("student" if name == "adapter" else name), **options)
            if name == "adapter":
                model = PeftModel.from_pretrained(model, self.path(name), is_trainable=True)
        return model.to(self.device).eval()

    def write_models(self) -> None:
        torch.manual_seed(0)
        words = Tokenizer(models.WordLevel({f"t{i}": i for i in range(VOCAB)}, unk_token="t0"))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="t0", eos_token="t2")
        tokenizer.chat_template = "{{ eos_token }}"  # The rows are token ids, so it is never used.
        with outside_student_sharding():
            built = {name: AutoModelForCausalLM.from_config(_config(*shape)) for name, shape in _SHAPES.items()}
            for name, model in built.items():
                with saving_on_any_rank(model):
                    _exact_in_bf16(model).save_pretrained(self.path(name))
            built["student"].name_or_path = self.path("student")
            lora = LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
            _exact_in_bf16(get_peft_model(built["student"], lora)).save_pretrained(self.path("adapter"))
        for name in (*built, "adapter"):
            tokenizer.save_pretrained(self.path(name))


def _exact_in_bf16(model: PreTrainedModel) -> PreTrainedModel:
    """A bf16 run and its fp32 reference then start from the same weights."""
    for parameter in model.parameters():
        parameter.data.copy_(parameter.data.bfloat16())
    return model


def _config(width: int, layers: int) -> LlamaConfig:
    return LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 128,
        initializer_range=width**-0.5,
        pad_token_id=0,
        eos_token_id=2,
    )


def rows(count: int, opening: int = 4) -> list[dict[str, list[int]]]:
    """Tokenized rows of unequal length that open alike, as rows with a system prompt do."""
    draw, made = random.Random(0), []
    for _ in range(count):
        prompt, answer = (draw.choices(range(3, VOCAB), k=draw.randint(2, 40)) for _ in range(2))
        prompt = [*range(5, 5 + opening), *prompt]
        made.append({"input_ids": prompt + answer, "labels": [IGNORE] * len(prompt) + answer})
    return made
