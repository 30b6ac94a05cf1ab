"""The paths for CUDA on several ranks. One process, which they are compared with, takes the plain ones."""

from contextlib import nullcontext
from unittest import TestCase
from unittest.mock import patch

import torch

from gkd_plus.core._compat import outside_student_sharding, saving_on_any_rank
from gkd_plus.core.distributed import gathered, rank, world_size
from gkd_plus.generation.fixed_batch import FixedBatch
from gkd_plus.losses.single_pass import GPU_BLOCK_BYTES
from gkd_plus.models.fast import varlen
from gkd_plus.models.fast.end_to_end import end_to_end_of
from gkd_plus.teachers.local import LocalTeacher
from tests import architectures, tiny
from tests.cuda_path import Graph, cuda_path
from tests.ranks.setting import outcome

MIXED = {"lmbda": 0.5, "temperature": 0.0, "teacher_sharding": "shard"}


def the_cuda_path_by_tokens(at):
    """A step has up to 4 micro-batches in place of one, and the last step leaves a rank with too few rows."""
    options = MIXED | {"rows": 8, "seq_kd": True, "seed": 1, "eval_generate": True}
    if world_size() == 1:
        return outcome(at.gkd(trainer=at.lora(), **options))
    with cuda_path():
        trainer = at.gkd(trainer=at.lora(), micro_batch_tokens=40, **options)
        result = outcome(trainer)
    parts = trainer.distillation_parts
    assert all(end_to_end_of(model).one_call for model in (parts.loaded.writer.model, trainer.teacher_model))
    assert Graph.replays and parts.loaded.writer.decoder.is_on and parts.loaded.writer._kept
    assert not parts.loaded.all_of(LocalTeacher)[0].decoder._is_checked  # Its weights are not gathered.
    return result


def auto_is_alike_on_all_ranks(at):
    """One rank has room for all of its rows at once, which is fewer micro-batches than the loader gives."""
    options = MIXED | {"rows": 2, "gradient_accumulation_steps": 4}
    if world_size() == 1:
        return outcome(at.gkd(**options), evaluate=False)
    free = (GPU_BLOCK_BYTES + (2 << 20 if rank() else 1 << 30)) / 0.8
    trainer = at.gkd(micro_batch_tokens="auto", **options)
    with patch("gkd_plus.wiring.micro_batches.free_and_total", lambda device: (free, free)):
        result = outcome(trainer, evaluate=False)
    (chosen,) = set(gathered([trainer.distillation_parts.by_tokens.limits]))
    assert 64 <= chosen.micro_batch <= 512, chosen
    return result


def a_fast_path_that_fails_on_one_rank_is_dropped_by_all(at):
    options = MIXED | {"lmbda": 1.0, "max_steps": 2}
    if world_size() == 1:
        return outcome(at.gkd(**options), evaluate=False)
    kernel, step = (None, None) if rank() else (varlen.varlen_attention, FixedBatch.step)
    logs = nullcontext() if rank() else TestCase().assertLogs("gkd_plus")
    with (
        cuda_path(),
        patch.object(varlen, "varlen_attention", kernel),
        patch.object(FixedBatch, "step", step),
    ):
        trainer = at.gkd(**options)
        with logs as said:
            result = outcome(trainer, evaluate=False)
    writer = trainer.distillation_parts.loaded.writer
    assert not (writer.decoder.is_on or end_to_end_of(writer.model).one_call)
    # One each for the student's attention, the teacher's attention and the decoder.
    assert rank() or sum("failed its check (TypeError" in line for line in said.output) == 3
    return result


def a_hybrid_and_a_model_that_fails_its_probe(at):
    """The first probe of Doge ends in an error inside a layer, which must leave the sharded weights in order."""
    results = {}
    for student, teacher in (("lfm2", "doge"), ("doge", "qwen3_5_text")):
        for kind in (student, teacher):
            with outside_student_sharding():
                model = architectures.build(f"AutoModelForCausalLM/{kind}", initializer_range=0.3)
            with saving_on_any_rank(model):
                model.save_pretrained(at.folder / f"{kind}{rank()}")
        folders = [str(at.folder / f"{kind}{rank()}") for kind in (student, teacher)]
        with cuda_path() if world_size() > 1 else nullcontext():
            trainer = at.gkd(*folders, trainer={"processing_class": tiny.tokenizer()}, max_steps=2, **MIXED)
            results[student] = outcome(trainer, evaluate=False)
        assert not any(end_to_end_of(each).obstacle() for each in (trainer.model, trainer.teacher_model))
    return {"update": torch.cat([each.pop("update") for each in results.values()])} | results
