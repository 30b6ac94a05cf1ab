"""A user's function gets what `GRPOTrainer` gives it, and its failure is never lost."""

import sys

import pytest
import trl
from datasets import Dataset
from trl.chat_template_utils import add_response_schema

import gkd_plus
from gkd_plus.core.own_code import loaded
from gkd_plus.generation.toolbox import called
from gkd_plus.metrics.functions import BuiltIn, OwnMetric, Sample, sample_of
from gkd_plus.types import Row
from tests import tiny
from tests.data.test_formats import encode
from tests.data.test_masks import with_template

THOUGHT = "<think>\nAdd.\n</think>\n\nFour.<|im_end|>"
SAMPLES = [Sample("q", "c", [], None, {})] * 2


class Room:
    def reset(self, **columns):
        return "A door."

    def look(self) -> str:
        """Look around."""
        return "A wall."


def given(library, folder, question, parses, **parts):
    tokenizer, calls = with_template("qwen3"), []
    tokenizer = add_response_schema(tokenizer) if parses else tokenizer
    ids = tokenizer.encode(THOUGHT)
    options = tiny.SGD | {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 32}
    options |= {"generation_kwargs": {"sequence_bias": [[ids[:n], 100.0 * n] for n in range(1, len(ids) + 1)]}}

    def reward(prompts, completions, completion_ids, level, **others):
        calls.append((prompts, completions, completion_ids, level))
        return [0.0] * len(prompts)

    models = [tiny.model(vocab_size=len(tokenizer), max_position_embeddings=2048) for _ in range(2)]
    parts |= {"train_dataset": Dataset.from_list([{"prompt": tiny.chat(question), "level": 1}])}
    parts |= {"processing_class": tokenizer, "reward_funcs": reward}
    if library is trl:
        trl.GRPOTrainer(models[0], args=trl.GRPOConfig(str(folder), **options), **parts).train()
    else:
        gkd_plus.DistillationTrainer(*models, gkd_plus.DistillationConfig(str(folder), **options), **parts).train()
    return calls


@pytest.mark.parametrize(
    ("question", "parses", "parts"),
    [
        ("Go. ", False, {}),
        ("Go. ", True, {}),
        ("Go. ", False, {"environment_factory": Room}),
        ("", True, {"environment_factory": Room}),
    ],
)
def test_a_reward_gets_what_grpo_gives_it(tmp_path, question, parses, parts):
    ours, theirs = (given(library, tmp_path, question, parses, **parts) for library in (gkd_plus, trl))
    assert ours == theirs and "Four." in ours[0][1][0][0]["content"]


@pytest.mark.parametrize("name", ["exact_match", "token_f1", "rougeL", "answer_match"])
def test_a_built_in_metric_reads_the_answer_alone(name):
    texts = "<think>No.</think> Four.", "No.</think>Four.", "<think>Four.", "<think>Four.</think>No."
    assert BuiltIn(name).scores([Sample("q", text, [], "Four.", {}) for text in texts]) == [1, 1, 0, 0]


def exits(**given):
    sys.exit(0)


async def exits_later(**given):
    sys.exit(0)


@pytest.mark.parametrize("function", [exits, exits_later])
def test_an_exit_is_a_failure_like_any_other(function):
    result, failed = called({"run": function}, {"function": {"name": "run", "arguments": {}}})
    assert failed and "exit(0)" in result["content"]
    with pytest.raises(ValueError, match=r"`mine` raised.*exit\(0\)"):
        OwnMetric("mine", function).scores(SAMPLES)


@pytest.mark.parametrize("result", [{0: 1.0, 1: 1.0}, {3, 4}, "12"])
def test_only_a_list_of_numbers_is_taken_for_scores(result):
    with pytest.raises(ValueError, match="must return a list"):
        OwnMetric("mine", lambda: result).scores(SAMPLES)


def test_a_nan_is_named():
    with pytest.warns(match="`mine` returned NaN"):
        assert OwnMetric("mine", lambda: [float("nan"), 1]).scores(SAMPLES) == [None, 1]


def test_the_functions_of_one_file_share_its_state(tmp_path):
    (tmp_path / "own.py").write_text("SEEN = []\ndef add():\n    SEEN.append(1)\ndef count():\n    return len(SEEN)\n")
    add, count = (loaded(f"{tmp_path / 'own.py'}:{name}", "tool") for name in ("add", "count"))
    add()
    assert count() == 1


def test_a_thought_that_the_prompt_opened_is_no_answer():
    tokenizer = with_template("deepseek_r1_distill")
    row = Row([], [], encode({"question": "cat"}, tokenizer).prompt_ids)
    rows = (row.completed(tokenizer.encode(text), "student") for text in ("maybe 4", "maybe 3</think>4"))
    assert BuiltIn("answer_match").scores([sample_of(each, "cat", "4", tokenizer) for each in rows]) == [0, 1]
