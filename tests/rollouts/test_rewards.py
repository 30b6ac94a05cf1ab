"""Rewards and reuse."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from gkd_plus import GKDConfig, GKDTrainer, count_targets
from gkd_plus.cli.main import run
from tests import tiny
from tests.server import serving
from tests.tiny import logged, trained

ROWS = [{"prompt": tiny.chat(q), "goal": len(a)} for q, a in tiny.pairs(6)]
GROUPS = {"lmbda": 1.0, "num_generations": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
STORED = Path(__file__).parents[1] / "stored/rollout_v1.json"


def near(completion_ids, goal, **columns):
    return [-abs(sum(ids) % 40 - each) for ids, each in zip(completion_ids, goal, strict=True)]


async def odd(completion_ids, trainer_state, log_metric, **columns):
    log_metric("asked_at", trainer_state.global_step)
    return [None if ids[0] % 3 == 0 else ids[0] % 2 for ids in completion_ids]


class Scripted:
    """The same samples, of unequal lengths, for any trainer."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def draw(self, count):
        lengths = torch.randint(1, 6, (count,), generator=self.generator).tolist()
        return [torch.randint(5, 290, (n,), generator=self.generator).tolist() + [2] for n in lengths]

    def completions(self, rows, sampling, seed):
        return self.draw(len(rows))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_iterations": 3, "max_steps": 6, "epsilon": 0.1, "epsilon_high": 0.15, "temperature": 0.7},
        {"scale_rewards": "batch", "reward_weights": [0.5, 2.0]},
        {"scale_rewards": "none", "learning_rate": 0.01},
    ],
)
def test_without_the_teacher_the_update_is_grpos(zoo, tmp_path, options):
    shared = tiny.SGD | GROUPS | {"temperature": 1.0, "learning_rate": 0.1, "reward_weights": [1.0, 1.0]} | options
    extra = {"reward_funcs": [near, odd]}
    ours = tiny.gkd(
        zoo, tmp_path, data=ROWS, trainer=extra, distill_weight=0.0, train_sampling_strategy="sequential", **shared
    )
    ours.distillation_parts.sampled.student = Scripted()
    del shared["lmbda"]
    script, args = Scripted(), trl.GRPOConfig(str(tmp_path / "trl"), shuffle_dataset=False, **shared)

    class Theirs(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            return script.draw(len(prompt_ids)), None, None

    theirs = Theirs(str(zoo / "student"), args=args, train_dataset=Dataset.from_list(ROWS), **extra)
    assert_close(trained(ours), trained(theirs), atol=2e-5, rtol=1e-4)
    assert logged(ours, "reward")[0] == pytest.approx(logged(theirs, "reward")[0])
    assert logged(ours, "asked_at")[0] == 0
    if "num_iterations" in options:
        assert max(logged(ours, "policy_clipped")) > 0
        assert [bool(drift) for drift in logged(ours, "policy_drift")] == [False, True, True] * 2


def test_the_teacher_and_the_rewards_add_up(zoo, tmp_path):
    def update(**options):
        before = tiny.weights(AutoModelForCausalLM.from_pretrained(zoo / "student"))
        after = trained(tiny.gkd(zoo, tmp_path, data=ROWS, **GROUPS | options))
        return torch.cat([(after[name] - before[name]).flatten() for name in after])

    both = update(reward_funcs=near, policy_weight=0.3)
    assert_close(both, update() + 0.3 * update(reward_funcs=near, distill_weight=0.0), atol=1e-5, rtol=1e-4)


def test_with_a_threshold_the_student_is_fine_tuned_on_the_samples_that_reach_it(zoo, tmp_path):
    options = {"lmbda": 1.0, "temperature": 1.0, "distill_weight": 0.0, "per_device_train_batch_size": 6}
    rewards = {"reward_funcs": lambda completion_ids: [len(ids) if len(ids) != 6 else None for ids in completion_ids]}
    trainer, rows = tiny.gkd(zoo, tmp_path, data=ROWS, reward_threshold=4, **options, **rewards), []
    trainer.distillation_parts.sampled.student, trainer._observe = Scripted(), lambda x: rows.extend(*x.batches)
    model, lengths = AutoModelForCausalLM.from_pretrained(zoo / "student"), []
    after = trained(trainer)
    for row in rows:
        lengths.append(len(row.last_answer))
        if lengths[-1] in (4, 5):
            mean = model(torch.tensor([row.input_ids]), labels=torch.tensor([row.labels])).loss
            (mean * lengths[-1] / count_targets(rows)).backward()
    assert min(lengths) < 4 and {4, 5} & set(lengths) and 6 in lengths
    assert_close(after, {name: p - 0.5 * p.grad for name, p in model.named_parameters()}, atol=1e-5, rtol=1e-4)
    assert logged(trainer, "share/rewarded") == [
        pytest.approx(sum(n in (4, 5) for n in lengths) / (6 - lengths.count(6)))
    ]


def test_a_recipe_names_its_rewards(zoo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text("def short(completions):\n    return [-len(text) for text in completions]\n")
    Dataset.from_list([{"question": q, "answer": a} for q, a in tiny.pairs(4)]).to_json("rows.jsonl")
    recipe = {"model_name_or_path": str(zoo / "student"), "teacher_model_name_or_path": str(zoo / "teacher")}
    recipe |= {"dataset_name": "rows.jsonl", "test_split_size": 1, "output_dir": "run", "max_steps": 2}
    recipe |= {"reward_funcs": ["mine.py:short", "token_f1"], "num_generations": 2, "num_iterations": 2}
    Path("recipe.yaml").write_text(json.dumps(recipe | {"max_completion_length": 4, "logging_steps": 1}))
    run(["distillation", "--config", "recipe.yaml"])
    first = json.loads(Path("run/trainer_state.json").read_text())["log_history"][0]
    assert first["rewards/short/mean"] < 0 <= first["rewards/token_f1/mean"]
    for command in ("inspect", "eval"):
        run([command, "--job", "distillation", "--config", "recipe.yaml"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward_funcs": lambda completions: [1.0]}, "reward function `reward_1` must return a list"),
        ({"reward_funcs": lambda completions: 1 / 0}, "reward function `reward_1` raised ZeroDivisionError"),
        ({"reward_funcs": lambda solution: []}, "takes \\['solution'\\]"),
        ({"reward_funcs": "answer_match"}, "Give the rows answers"),
        ({"reward_funcs": "some/reward-model"}, "`module:function`"),
        ({"reward_funcs": near, "num_generations": 1}, "`num_generations` to 2 or more"),
        ({"reward_funcs": near, "reward_weights": [1, 2]}, "one number for each"),
        ({"num_generations": 3}, "whole groups"),
        ({"lmbda": 0.0}, "would only repeat the data set's answers"),
        ({"policy_weight": 2.0}, "has no effect without `reward_funcs`"),
        ({"reward_threshold": 1.0}, "has no effect without `reward_funcs`"),
        ({"reward_funcs": near, "reward_threshold": float("nan")}, "`reward_threshold` is nan"),
        ({"distill_weight": 0.0}, "are all 0"),
        ({"distill_weight": 0.0, "ce_weight": 1.0}, "Set `lmbda=0` or a `distill_weight`"),
    ],
)
def test_refusals(zoo, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        tiny.gkd(zoo, tmp_path, data=ROWS, **GROUPS | options).train()


@pytest.mark.parametrize("stream", [False, True])
def test_each_prompt_is_sampled_and_scored_once_for_all_its_updates(zoo, tmp_path, stream):
    """Five prompts do not fill the last step. An evaluation comes between the updates."""
    data = Dataset.from_list(ROWS[:5])
    options = GROUPS | {"num_iterations": 2, "max_steps": 6, "eval_strategy": "steps", "eval_steps": 1}
    options |= {"data": data.to_iterable_dataset() if stream else data, "trainer": {"eval_dataset": tiny.chats(1)}}
    with serving(zoo / "teacher", "pooling") as server:
        trainer, seen = tiny.gkd(zoo, tmp_path, teacher_model_server_url=server.url, **options), []
        trainer._observe = lambda window: seen.append(
            [row for rows in window.batches for row in rows if row.supervised]
        )
        server.requests.clear()
        trainer.train()
    assert [[row.input_ids for row in rows] for rows in seen[::2]] == [[row.input_ids for row in x] for x in seen[1::2]]
    prompts = [tuple(row.prompt) for rows in seen[::2] for row in rows]
    assert sorted(map(prompts.count, set(prompts))) == [4] * 5
    assert len(server.requests) == len({tuple(row.input_ids) for rows in seen for row in rows}) + 6
    assert logged(trainer, "divergence")[1] != logged(trainer, "divergence")[0]


def test_remembered_scores_are_those_of_scoring_again(zoo, tmp_path):
    rows = [row | {"teacher_id": "ab"[i % 2]} for i, row in enumerate(ROWS)]
    teachers = {"a": str(zoo / "other_family"), "b": str(zoo / "teacher")}
    options = GROUPS | {
        "data": rows,
        "teacher": teachers,
        "align_tokenizers": True,
        "num_iterations": 3,
        "max_steps": 3,
    }
    remembering, forgetting = (tiny.gkd(zoo, tmp_path, **options) for _ in range(2))
    remembering.distillation_step.teacher.copies_heads = True
    forgetting.distillation_step.teacher = forgetting.distillation_step.teacher.inner
    assert_close(trained(remembering), trained(forgetting), rtol=0, atol=0)


def reusing(zoo, folder, **options):
    options |= {"num_iterations": 3, "max_steps": 5, "reward_funcs": near, "learning_rate": 0.05, "beta": 1.0}
    options |= {"distillation_mode": "sampled_token", "temperature": 1.0, "save_strategy": "steps", "save_steps": 1}
    return tiny.gkd(zoo, folder, data=ROWS, **GROUPS | options)


@pytest.mark.parametrize("kind", [None, "live", "ema"])
def test_a_checkpoint_in_the_middle_of_a_rollout_resumes_exactly(zoo, tmp_path, kind):
    options = {"teacher": None, "teacher_model_kind": kind, "teacher_system_prompt": "a cat"} if kind else {}
    expected = trained(reusing(zoo, tmp_path / "whole", **options))
    for step in (2, 3, 4):
        checkpoint = tmp_path / f"whole/checkpoint-{step}"
        assert (checkpoint / "gkd_plus_rollout.json").exists() == (step != 3)
        resumed = reusing(zoo, tmp_path / "resumed", **options)
        assert_close(trained(resumed, resume_from_checkpoint=str(checkpoint)), expected, rtol=0, atol=0)


def test_a_stored_rollout_opens_and_a_missing_one_is_named(zoo, tmp_path, caplog):
    reusing(zoo, tmp_path).train()
    file, seen = tmp_path / "checkpoint-1/gkd_plus_rollout.json", []
    shutil.copy(STORED, file)
    resumed = reusing(zoo, tmp_path / "resumed")
    resumed._observe = lambda window: seen.append(sorted(row.input_ids for rows in window.batches for row in rows))
    resumed.train(str(file.parent))
    assert seen[0] == sorted(row["input_ids"] for row in json.loads(STORED.read_text())["rows"])
    assert "sampled again" not in caplog.text
    file.unlink()
    reusing(zoo, tmp_path / "resumed").train(str(file.parent))
    assert "sampled again" in caplog.text


def test_async_rewards_share_one_loop_and_leave_the_callers_config_alone(zoo, tmp_path):
    async def judge(completion_ids):
        loops.add(asyncio.get_running_loop())
        return [len(ids) for ids in completion_ids]

    async def in_a_notebook():
        GKDTrainer(*models, args, train_dataset=ROWS, reward_funcs=judge).train()

    loops, models = set(), (str(zoo / "student"), str(zoo / "teacher"))
    args = GKDConfig(str(tmp_path), **tiny.SGD | GROUPS | {"max_steps": 2, "max_new_tokens": 3})
    asyncio.run(in_a_notebook())
    assert len(loops) == 1 and args.reward_funcs is None


def test_log_extra_logs_numbers_and_names_text(zoo, tmp_path):
    def reward(completion_ids, **given):
        given["log_extra"]("three", [3] * len(completion_ids))
        given["log_extra"]("words", ["a"] * len(completion_ids))
        return [len(ids) for ids in completion_ids]

    trainer = tiny.gkd(zoo, tmp_path, data=ROWS, trainer={"reward_funcs": reward}, temperature=1.0, **GROUPS)
    with pytest.warns(UserWarning, match="`words` is not kept"):
        trainer.train()
    assert tiny.logged(trainer, "three") == [3]
