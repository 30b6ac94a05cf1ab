"""Three generated tasks whose answers can be checked. Prompts and answers are lists of symbols, such as `3,1,4,`."""

import random
import zlib
from itertools import accumulate

DIGITS, LETTERS = "01234", "abcdefghijklmnop"


def written(symbols: list[str]) -> str:
    return "".join(f"{symbol}," for symbol in symbols)


def symbols_of(text: str) -> list[str]:
    return text.split(",")[:-1]


class Task:
    name: str
    symbols: str
    length: int  # Of a prompt and of a right answer, in symbols.
    samples = 1  # That are scored for each prompt.
    temperature = 0.0  # Of those samples.

    def prompt(self, rng: random.Random) -> list[str]:
        return rng.choices(self.symbols, k=self.length)

    def answer(self, prompt: list[str], rng: random.Random) -> list[str]:
        """What the teacher is trained to write."""
        raise NotImplementedError

    def is_right(self, prompt: str, answer: str) -> bool:
        raise NotImplementedError

    def score(self, prompt: str, answers: list[str]) -> float:
        """The share of the samples that are right, where an answer counts only once."""
        return len({answer for answer in answers if self.is_right(prompt, answer)}) / len(answers)

    def prompts(self, split: str, count: int, seed: int) -> list[str]:
        """A prompt's hash decides its split, so no model is trained on a prompt that is scored."""
        rng, found = random.Random(f"{self.name} {split} {seed}"), {}
        while len(found) < count:
            prompt = written(self.prompt(rng))
            if {0: "test", 1: "validation"}.get(zlib.crc32(prompt.encode()) % 10, "train") == split:
                found[prompt] = None
        return list(found)


class Chain(Task):
    """Every running sum of ten digits, modulo 5. Each builds on the one before, so an early slip ruins the rest."""

    name, symbols, length = "chain", DIGITS, 10

    def answer(self, prompt: list[str], rng: random.Random | None = None) -> list[str]:
        return [str(total % 5) for total in accumulate(map(int, prompt))]

    def is_right(self, prompt: str, answer: str) -> bool:
        return answer == written(self.answer(symbols_of(prompt)))


class Shuffle(Task):
    """Five different letters in any order. There are 120 right answers, and a repeated one earns nothing."""

    name, symbols, length, samples, temperature = "shuffle", LETTERS, 5, 4, 1.0

    def prompt(self, rng: random.Random) -> list[str]:
        return rng.sample(self.symbols, self.length)

    def answer(self, prompt: list[str], rng: random.Random) -> list[str]:
        return rng.sample(prompt, len(prompt))

    def is_right(self, prompt: str, answer: str) -> bool:
        return answer.endswith(",") and sorted(symbols_of(answer)) == sorted(symbols_of(prompt))


class Sort(Task):
    """Five letters in order. Half of the prompts repeat a letter, and the teacher has mostly seen repeats left out."""

    name, symbols, length = "sort", LETTERS, 5

    def answer(self, prompt: list[str], rng: random.Random) -> list[str]:
        return sorted(set(prompt) if rng.random() < 0.7 else prompt)

    def is_right(self, prompt: str, answer: str) -> bool:
        return answer == written(sorted(symbols_of(prompt)))


TASKS = {task.name: task for task in (Chain(), Shuffle(), Sort())}
