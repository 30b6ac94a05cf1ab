"""The paths for CUDA on several ranks. One process, which they are compared with, takes the plain ones."""

from contextlib import nullcontext
from unittest import TestCase
from unittest.mock import patch

from gkd_plus.core.distributed import gathered, rank, world_size
from gkd_plus.generation.fixed_batch import FixedBatch
from gkd_plus.losses.single_pass import GPU_BLOCK_BYTES
from gkd_plus.models.fast import varlen
from gkd_plus.teachers.local import LocalTeacher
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
    assert all(varlen.attends_in_one_call(model) for model in (parts.loaded.writer.model, trainer.teacher_model))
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
    kernel, attend = (None, None) if rank() else (varlen.causal_varlen_attention, FixedBatch.attend)
    logs = nullcontext() if rank() else TestCase().assertLogs("gkd_plus")
    with (
        cuda_path(),
        patch.object(varlen, "causal_varlen_attention", kernel),
        patch.object(FixedBatch, "attend", attend),
    ):
        trainer = at.gkd(**options)
        with logs as said:
            result = outcome(trainer, evaluate=False)
    writer = trainer.distillation_parts.loaded.writer
    assert not (writer.decoder.is_on or varlen.attends_in_one_call(writer.model))
    # One each for the student's attention, the teacher's attention and the decoder.
    assert rank() or sum("failed its check (TypeError" in line for line in said.output) == 3
    return result
