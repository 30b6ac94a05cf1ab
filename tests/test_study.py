"""The study's tasks and its intervals. Its runs are timed, and belong to `make study`."""

import random
from itertools import combinations

import pytest
from scipy.stats import ttest_rel

from benchmarks.study import tables
from benchmarks.study.methods import METHODS
from benchmarks.study.tasks import TASKS, symbols_of, written


@pytest.mark.parametrize("name", TASKS)
def test_no_prompt_stands_in_two_splits_whatever_the_seeds(name):
    splits = [set(TASKS[name].prompts(split, 5000, n)) for n, split in enumerate(("train", "validation", "test"))]
    assert {len(each) for each in splits} == {5000}
    assert not any(one & other for one, other in combinations(splits, 2))


@pytest.mark.parametrize(("name", "share"), [("chain", 1.0), ("shuffle", 1.0), ("sort", 0.65)])
def test_the_answers_that_a_teacher_learns_from_are_right_as_often_as_the_task_says(name, share):
    task, rng = TASKS[name], random.Random(0)
    pairs = [(prompt, written(task.answer(symbols_of(prompt), rng))) for prompt in task.prompts("train", 2000, 0)]
    assert sum(task.is_right(*pair) for pair in pairs) / len(pairs) == pytest.approx(share, abs=0.03)
    assert not any(task.is_right(prompt, answer + task.symbols[0]) for prompt, answer in pairs)


def test_a_right_answer_counts_once():
    assert TASKS["shuffle"].score("a,b,c,d,e,", ["b,a,c,d,e,", "b,a,c,d,e,", "e,d,c,b,a,", "a,a,c,d,e,"]) == 0.5


def test_every_method_has_the_same_number_of_settings_to_choose_from():
    assert {len(method.settings) for task in TASKS for method in METHODS[task].values()} == {4}


def test_a_time_is_the_first_at_which_the_rivals_best_score_is_reached():
    theirs, ours = {"curve": [[4, 0.1], [8, 0.6], [12, 0.5]]}, {"curve": [[4, 0.7], [8, 0.2], [12, 0.9]]}
    assert (tables.time_against([ours], [theirs]), tables.time_against([theirs], [ours])) == ("0.5", "never")


def test_an_interval_is_that_of_a_paired_test():
    ours, theirs = [0.5, 0.7, 0.6, 0.9, 0.8], [0.45, 0.6, 0.55, 0.8, 0.78]
    low, high = ttest_rel(ours, theirs).confidence_interval()
    found = tables.paired(*([{"curve": [[1.0, score]]} for score in each] for each in (ours, theirs)))
    assert found == f"**+0.064 ({low:+.3f} to {high:+.3f})**"
