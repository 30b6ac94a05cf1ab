"""A sharded teacher that scores several micro-batches in one pass."""

import gkd_plus
from gkd_plus.core.distributed import world_size
from gkd_plus.models.fast.end_to_end import end_to_end_of
from tests import tiny
from tests.ranks.setting import outcome


def a_sharded_teacher_is_gathered_once_a_step(at):
    class Shortening(gkd_plus.GKDTrainer):
        def compute_loss(self, model, inputs, **options):
            """On one rank alone, and not in its first micro-batch, it hands on a row that nobody expected."""
            inputs["labels"][inputs["input_ids"][:, -1] == 33, -1] = -100
            return super().compute_loss(model, inputs, **options)

    rows = [{"input_ids": [5 + (i * j) % 200 for j in range(24 - i)] + [20 + i]} for i in range(14)]
    data, results = tiny.Dataset.from_list(rows), {}
    cases = {"all": ({}, 1), "some": ({"teacher_tokens_at_once": 100}, 2), "subclass": ({"kind": Shortening}, 4)}
    for name, (options, passes) in cases.items():
        trainer = at.gkd(data=data, teacher_sharding="shard", gradient_accumulation_steps=4, **options)
        end_to_end_of(trainer.teacher_model).decide()  # The probes are no part of a step.
        calls = []
        trainer.teacher_model.model.norm.register_forward_hook(
            lambda _, args, out, calls=calls: calls.append(out.shape)
        )
        results[name] = outcome(trainer, evaluate=False)
        real = [shape for shape in calls if shape[1] > 4]  # The others only check the head.
        assert len(real) == (passes if world_size() > 1 else 4), calls
    return {"update": results["some"]["update"]} | {name: result["loss"] for name, result in results.items()}
