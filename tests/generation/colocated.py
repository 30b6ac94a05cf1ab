"""Trains with a colocated vLLM, in a process of its own because the engine sets up torch.distributed."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from trl.generation import vllm_generation

from gkd_plus.types import Row
from tests import tiny

PROMPTS = [[9, 8, 7, *range(20, 20 + n)] for n in (5, 0, 9, 2)]


def shortfall(model, prompts, completions, top=1):
    """The most by which a drawn token's logit is below the model's `top` likeliest."""
    gaps = []
    for prompt, new in zip(prompts, completions, strict=True):
        logits = model(torch.tensor([prompt + new], device=model.device)).logits[0, len(prompt) - 1 : -1].float()
        gaps += (logits.topk(top).values[:, -1] - logits[range(len(new)), new]).tolist()
    return max(gaps)


def main(folder):
    vllm_generation.LLM = partial(vllm_generation.LLM, enforce_eager=True)  # Compiling takes minutes.
    if not torch.cuda.is_available():  # vLLM's CPU kernels repack the weights once, and would never see an update.
        import vllm._custom_ops
        import vllm.model_executor.layers.utils

        vllm._custom_ops._supports_onednn = False
        vllm.model_executor.layers.utils.check_cpu_sgl_kernel = lambda *args: False
    for seed, name in enumerate(("student", "teacher")):
        network = tiny.model(seed=seed, width=128, initializer_range=0.15, tie_word_embeddings=True)
        network.bfloat16().save_pretrained(folder / name)
        tiny.tokenizer().save_pretrained(folder / name)
    options = {"use_vllm": True, "vllm_max_model_length": 128, "use_cpu": not torch.cuda.is_available()}
    options |= {"lmbda": 1.0, "max_steps": 3, "optim": "adamw_torch", "learning_rate": 0.02}
    lora = tiny.lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    trainer = tiny.gkd(folder, folder, trainer={"peft_config": lora}, model_init_kwargs={"dtype": "auto"}, **options)

    def draw(prompts=PROMPTS, seed=0, **settings):
        trainer.generation_config.update(**{"do_sample": True, "top_k": 0, "top_p": 1.0, "min_p": None} | settings)
        return trainer.distillation_step.rollout.student.completions(
            [Row([], [], p) for p in prompts], trainer.distillation_parts.sampling, seed
        )

    untrained = draw(do_sample=False)
    trainer.train()
    assert tiny.logged(trainer, "share/student") == [1, 1, 1]
    model, rounding = trainer.model.eval(), 0.25
    assert shortfall(model, PROMPTS, draw(do_sample=False)) < rounding < shortfall(model, PROMPTS, untrained)
    assert shortfall(model, PROMPTS, draw(top_k=2), top=2) < rounding < shortfall(model, PROMPTS, draw(), top=2)
    assert shortfall(model, PROMPTS, draw(top_p=0.001)) < rounding
    assert shortfall(model, PROMPTS, draw(min_p=0.999)) < rounding
    same = PROMPTS[:1] * 4
    assert draw(same, seed=1) == draw(same, seed=1) != draw(same, seed=100)
    assert len(set(map(tuple, draw(same)))) > 1
    with pytest.raises(ValueError, match="no_repeat_ngram_size"):
        draw(no_repeat_ngram_size=2)
    print("ALL HELD")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
