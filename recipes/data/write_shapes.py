"""Draws the pictures of `gkd_vision.yaml`, with questions whose answers are known. Usage: write_shapes.py FOLDER"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "yellow", "purple", "orange")
SHAPES = ("circle", "square", "triangle")
QUESTIONS = {
    "colour": "What color is the shape? Answer with one word.",
    "shape": "What shape is this? Answer with one word.",
}
SIDE = 256


def picture(rng: random.Random, colour: str, shape: str) -> Image.Image:
    image, radius = Image.new("RGB", (SIDE, SIDE), "white"), rng.randint(60, 100)
    x, y = (rng.randint(radius + 4, SIDE - radius - 4) for _ in range(2))
    if shape == "circle":
        ImageDraw.Draw(image).circle((x, y), radius, colour)
    elif shape == "square":
        ImageDraw.Draw(image).rectangle((x - radius, y - radius, x + radius, y + radius), colour)
    else:
        ImageDraw.Draw(image).regular_polygon((x, y, radius), 3, fill=colour)
    return image


def write(folder: Path) -> None:
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    for split, count in {"train": 192, "validation": 30, "test": 50}.items():
        rng, lines = random.Random(split), []
        for number in range(count):
            facts, name = {"colour": rng.choice(COLOURS), "shape": rng.choice(SHAPES)}, f"pictures/{split}-{number}.png"
            picture(rng, **facts).save(folder / name)
            asked = rng.choice(list(QUESTIONS))
            answer = f"{facts[asked].capitalize()}."
            lines.append(json.dumps({"image": name, "question": QUESTIONS[asked], "answer": answer}))
        (folder / f"{split}.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
