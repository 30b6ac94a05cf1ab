"""The tasks of the proving ground. Each has prompts to train on, a validation split and a test split."""

import json
import random
import re
from dataclasses import dataclass
from pathlib import Path

Rows = list[dict[str, str]]
SUMS = Path(__file__).parents[1] / "recipes/data"


@dataclass(frozen=True)
class Task:
    splits: dict[str, Rows]
    metric: str
    new_tokens: int
    rows_a_step: int
    steps: int
    system_prompt: str  # For the methods whose teacher has a prompt of its own.


def _read(path: Path) -> Rows:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def sums(folder: Path | None) -> Task:
    """The demo's. Its training rows get their answers here, for the methods that need them."""
    splits = {split: _read(SUMS / f"sums_{split}.jsonl") for split in ("train", "validation", "test")}
    for row in splits["train"]:
        row["answer"] = str(sum(map(int, re.findall(r"\d+", row["question"]))))
    prompt = "You are a calculator. Reply with only the result."
    return Task(splits, "answer_match", new_tokens=32, rows_a_step=16, steps=6, system_prompt=prompt)


def xquad(folder: Path | None) -> Task:
    """English XQuAD (Artetxe et al. 2019), with each passage cut to the sentence that holds the answer.

    Validation takes the last passages of the training file, so that no passage stands in two splits.
    """
    if folder is None:
        raise SystemExit("Give --data, a folder with xquad_en_train.jsonl and xquad_en_test.jsonl.")
    train, test = (_read(folder / f"xquad_en_{split}.jsonl") for split in ("train", "test"))
    held_out = {row["context"] for row in train[-170:]}
    splits = {"train": [row for row in train if row["context"] not in held_out]}
    splits |= {"validation": [row for row in train if row["context"] in held_out], "test": test}
    asked = {split: list(filter(None, map(_asked, rows))) for split, rows in splits.items()}
    for split in ("validation", "test"):
        asked[split] = random.Random(0).sample(asked[split], 100)
    return Task(asked, "token_f1", new_tokens=16, rows_a_step=8, steps=16, system_prompt="You answer in a few words.")


def _asked(row: dict[str, str]) -> dict[str, str] | None:
    sentences = re.split(r"(?<=[a-z0-9)][.?!]) +(?=[A-Z])", row["context"])
    sentence = next((each for each in sentences if row["answer"] in each and len(each) < 400), None)
    question = f"{sentence}\n\nQuestion: {row['question']}\nReply with only a few words from the text."
    return None if sentence is None else {"question": question, "answer": row["answer"]}


NAMES = """Maria Okafor Priya Tomasz Yusuf Ingrid Kenji Amara Lucas Fatima Oliver Sofia Nikolai Chloe Mateo Hannah
Ravi Elena Samuel Noor Diego Freya Hassan Beatrice Wei Giulia Anders Zainab Patrick Leila""".split()
CITIES = """Denver Lisbon Nairobi Osaka Krakow Toronto Marseille Auckland Bogota Helsinki Jakarta Seville Tbilisi
Glasgow Mumbai Zurich Dakar Hanoi Phoenix Bergen Quito Naples Ankara Perth Leipzig Havana Busan Riga Austin
Porto""".split()
SENTENCES = [
    "{name} sent order {number} to {city}.",
    "Order {number} reached {name} in {city}.",
    "In {city}, {name} paid for order {number}.",
]
FIELDS = {"name": "the person's name", "city": "the city", "number": "the order number"}


def fields(folder: Path | None) -> Task:
    """Pull one field out of a made-up sentence. The training rows share no name and no city with the others."""
    splits = {}
    for split, count in {"train": 320, "validation": 100, "test": 100}.items():
        rng, own = random.Random(split), slice(0, 20) if split == "train" else slice(20, None)
        splits[split] = [_field(rng, NAMES[own], CITIES[own]) for _ in range(count)]
    return Task(splits, "token_f1", new_tokens=10, rows_a_step=8, steps=24, system_prompt="You copy one field.")


def _field(rng: random.Random, names: list[str], cities: list[str]) -> dict[str, str]:
    values = {"name": rng.choice(names), "city": rng.choice(cities), "number": str(rng.randrange(1000, 10000))}
    wanted, sentence = rng.choice(list(FIELDS)), rng.choice(SENTENCES).format(**values)
    return {"question": f"{sentence}\nReply with only {FIELDS[wanted]}.", "answer": values[wanted]}


TASKS = {"sums": sums, "xquad": xquad, "fields": fields}
