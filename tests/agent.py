"""A tiny student that calls tools. Its turns are scripted, since a random model writes no call."""

import json

from trl.chat_template_utils import qwen2_5_chat_template

from tests import tiny


def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One.
        b: Other.
    """
    return a + b


class Counter:
    def reset(self, goal, **columns):
        self.count = goal
        return f" from {goal}"

    def step(self) -> str:
        """Count down."""
        self.count -= 1
        return f"{self.count} left"

    def get_reward(self):
        return -self.count


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def tokenizer():
    return tiny.tokenizer(template=qwen2_5_chat_template)


def save_models(folder):
    """With room for the template's long text about tools."""
    for seed, name in enumerate(("student", "teacher")):
        tiny.model(seed=seed, max_position_embeddings=2048).save_pretrained(folder / name)
        tokenizer().save_pretrained(folder / name)
    return folder


class Script:
    """`turns` maps a word of the question to that row's turns. It stands in for the student's sampler."""

    def __init__(self, turns):
        self.turns, self.tokenizer = turns, tokenizer()

    def next_turn(self, prompt):
        text = self.tokenizer.decode(prompt)
        own = next(turns for word, turns in self.turns.items() if f"user\n{word}" in text)
        turn = own[min(text.count("<|im_start|>assistant") - 1, len(own) - 1)]
        return [token for character in turn for token in self.tokenizer.encode(character)] + [2]  # Not the usual cut.

    def completions(self, rows, sampling, seed):
        return [self.next_turn(row.prompt) for row in rows]

    def frozen(self):
        return self
