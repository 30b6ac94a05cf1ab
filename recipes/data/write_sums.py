"""Writes the demo's sums. No sum stands in two files, and the training rows have no answers."""

import json
import random
from pathlib import Path

SIZES = {"train": 512, "validation": 100, "test": 100}

if __name__ == "__main__":
    draw = random.Random(0)
    pairs = [(a, b) for a in range(10, 100) for b in range(a, 100)]
    draw.shuffle(pairs)
    for split, size in SIZES.items():
        with Path(__file__).with_name(f"sums_{split}.jsonl").open("w") as file:
            for _ in range(size):
                a, b = draw.sample(pairs.pop(), 2)
                answer = {} if split == "train" else {"answer": str(a + b)}
                print(json.dumps({"question": f"What is {a} + {b}?"} | answer), file=file)
