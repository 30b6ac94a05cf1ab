"""Whose completions a micro-batch uses.

Choices and seeds are functions of the step, not of any generator's state. Ranks thus agree without talking, and a
resumed run repeats an unbroken one.
"""

import random

SOURCES = ("student", "teacher", "dataset")


def derived_seed(*parts: int | str) -> int:
    return random.Random(repr(parts)).getrandbits(62)


def choose_source(seed: int, step: int, micro_batch: int, lmbda: float, seq_kd: bool) -> str:
    if random.Random(derived_seed("source", seed, step, micro_batch)).random() < lmbda:
        return "student"
    return "teacher" if seq_kd else "dataset"
