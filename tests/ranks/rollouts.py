"""Scenarios with rewards, reuse and tools."""

from dataclasses import replace
from unittest.mock import patch

import pytest
from torch.testing import assert_close

import gkd_plus
from gkd_plus.core.distributed import rank, world_size
from gkd_plus.generation.student import Snapshot
from gkd_plus.rollouts.order import in_order, real_rows, with_rows
from tests import agent, tiny
from tests.ranks.setting import Setting, outcome
from tests.tiny import chats, logged, weights


def sums_of_ids(completion_ids):
    return [sum(ids) % 7 for ids in completion_ids]


def rewarded_and_reused(at):
    """A prompt's samples lie on several ranks. The last step is short, and the teacher's head is sharded."""

    class Differing:  # Greedy samples of one prompt would all get the same reward.
        def rows(self, batches, step):
            rows = real_rows(batches := inner.rows(batches, step))
            places = in_order(batches, rows)[1]
            answers = [[5 + place] * (place % 3) + row.last_answer for row, place in zip(rows, places, strict=True)]
            return with_rows(batches, [row.completed(ids, "student") for row, ids in zip(rows, answers, strict=True)])

    options = {"lmbda": 1.0, "temperature": 0.0, "num_generations": 4, "num_iterations": 2, "learning_rate": 0.05}
    options |= {"reward_funcs": sums_of_ids, "teacher_sharding": "shard", "gradient_accumulation_steps": 2}
    trainer = at.gkd(data=chats(3), **options)
    rewarded = trainer.distillation_step.rollout.inner
    inner, rewarded.inner = rewarded.inner, Differing()
    result = outcome(trainer, evaluate=False)
    assert all(logged(trainer, "reward_std"))
    return result | {key: logged(trainer, key) for key in ("reward", "reward_std", "policy_drift")}


def a_cold_start_and_then_a_reward_threshold(at):
    """The sharded teacher first only writes, or gives the hidden states for which DDP needs a gradient in each step."""
    options = {"lmbda": 1.0, "cold_start": 0.5, "seq_kd": True, "temperature": 0.0, "teacher_sharding": "shard"}
    options |= {"reward_funcs": sums_of_ids, "reward_threshold": 3, "learning_rate": 0.05}
    result = {}
    for hidden_weight in (0.0, 0.1):
        trainer = at.gkd(hidden_weight=hidden_weight, **options)
        result = outcome(trainer) | {"earlier": result.get("loss"), "rewarded": logged(trainer, "share/rewarded")}
        assert logged(trainer, "share/student") == [0, 0, 1, 1]
    return result


def tools_with_different_numbers_of_turns(at):
    """The sharded student samples at every turn, and its tokens are then replaced by a script's."""
    turns = {"red": [agent.call("add", a=1, b=2)] * 2 + ["cat"], "dog": ["runs"], "tree": ["a"], "bird": ["sings"]}
    script, real = agent.Script(turns), Snapshot.completions

    def scripted(self, rows, sampling, seed):
        real(self, rows, replace(sampling, max_length=1), seed)
        return script.completions(rows, sampling, seed)

    models = at.zoo / "agent"
    options = {"ds3_gather_for_generation": False, "distillation_mode": "sampled_token", "shuffle_dataset": False}
    args = gkd_plus.DistillationConfig(str(at.folder / "run"), **at.args(learning_rate=0.02, **options))
    rows = [{"prompt": tiny.chat(word)} for word in turns]
    trainer = gkd_plus.DistillationTrainer(
        str(models / "student"), str(models / "teacher"), args, rows, tools=[agent.add]
    )
    with patch.object(Snapshot, "completions", scripted):
        return outcome(trainer, evaluate=False) | {"calls": logged(trainer, "tools/call_frequency")}


def a_rollout_resumes_and_a_failing_reward_ends_every_rank(at):
    def fussy(completion_ids, trainer_state):
        assert trainer_state.global_step < 2 or rank() == 0 and world_size() > 1
        return sums_of_ids(completion_ids)

    def build(output, reward):
        options = {"lmbda": 1.0, "num_generations": 2, "num_iterations": 2, "max_steps": 3, "learning_rate": 0.05}
        options |= {"optim": "adamw_torch", "reward_funcs": reward, "save_strategy": "steps", "save_steps": 1}
        return Setting(at.zoo, at.folder / output, at.layout).gkd(trainer={"eval_dataset": None}, **options)

    broken = build("broken", fussy)
    with pytest.raises(ValueError, match="reward function `fussy` raised AssertionError"):
        broken.train()
    resumed = build("resumed", sums_of_ids)
    resumed.args.max_steps = 2
    resumed.train(str(at.folder / "broken/checkpoint-1"))
    assert_close(weights(resumed.model), weights(broken.model), rtol=0, atol=0)
    return {}
