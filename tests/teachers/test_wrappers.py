"""The contract of a wrapper: around any teacher it changes nothing that it does not mean to change."""

import pytest
import torch
from datasets import Dataset
from torch.testing import assert_close

from gkd_plus import Teacher
from gkd_plus.cli.main import run
from tests import tiny
from tests.ranks.launch import ROOT
from tests.server import serving
from tests.test_docs import blocks

ROWS = [row | {"teacher_id": "only"} for row in tiny.chats(8)]
OWN = """
from gkd_plus import Teacher

class Passing(Teacher):
    def __init__(self, inner):
        self.held = inner

class First(Teacher):
    def __init__(self, teachers):
        self.teachers = teachers

    def score(self, rows, needs):
        return self.teachers[0].score(rows, needs)
"""
# Each makes the options for a wrapper that should have no effect, from the entry of the teacher inside it.
WRAPPERS = {
    "own": lambda entry, own: {"teachers": [entry | {"import_path": f"{own}:Passing"}]},
    "own, of a list": lambda entry, own: {"teachers": [{"import_path": f"{own}:First", "teachers": [entry]}]},
    "the manual's": lambda entry, own: {
        "teachers": [entry | {"import_path": f"{own}:Censored", "options": {"banned": []}}]
    },
    "routed": lambda entry, own: {"teachers": [entry | {"id": "only"}]},
    "prompted": lambda entry, own: {"teachers": [entry | {"prompt_template": "{prompt}"}]},
    "narrowed": lambda entry, own: {"teachers": [entry], "distillation_mode": "topk_logits", "loss_top_k": tiny.VOCAB},
    "prefetching": lambda entry, own: {"teachers": [entry], "micro_batch_tokens": 40, "padding_free": True},
    "blended": lambda entry, own: {"teachers": [entry | {"weight": 1}, entry | {"weight": 2}]},
    "aligned": lambda entry, own: {"teachers": [entry | {"align_tokenizers": True}]},
}
SOURCES = ("local", "ema", "live", "exact", "top_k", "cache")
CANNOT = {
    ("aligned", "ema"),
    ("aligned", "live"),
    ("aligned", "top_k"),
    ("aligned", "cache"),
    ("blended", "top_k"),
    ("the manual's", "top_k"),
}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    path = tmp_path_factory.mktemp("own") / "own.py"
    path.write_text(OWN + blocks(ROOT / "docs/guides/extending.md", "python")[-1].partition("\nargs = ")[0])
    return path


@pytest.fixture(scope="module")
def entries(zoo):
    model = {"model": str(zoo / "tied")}
    with serving(zoo / "tied", "pooling") as exact, serving(zoo / "tied", "vllm") as top_k:
        served = {"exact": model | {"server_url": exact.url}, "top_k": model | {"server_url": top_k.url}}
        yield {"local": model, "cache": model, "ema": {"kind": "ema"}, "live": {"kind": "live"}} | served


def result(zoo, folder, source, options, stops_at=None):
    """The weights after three steps, and the evaluation's loss."""
    options = {"max_steps": 3, "ce_weight": 0.5, "gradient_accumulation_steps": 2, "max_length": 64} | options
    options |= {"ema": {"teacher_update_rate": 0.5}, "top_k": {"loss_top_k": tiny.VOCAB}}.get(source, {})
    if source == "cache":
        options["teacher_cache_dir"] = str(folder / "cache")
        Dataset.from_list(ROWS).to_json(folder / "rows.jsonl")
        recipe = options | {"model_name_or_path": str(zoo / "student"), "dataset_name": str(folder / "rows.jsonl")}
        (folder / "recipe.yaml").write_text(repr(recipe | {"lmbda": 0}))
        run(["cache", "--config", str(folder / "recipe.yaml")])

    def build(**more):
        return tiny.gkd(zoo, folder / "out", teacher=None, data=ROWS, per_device_train_batch_size=2, **options | more)

    if stops_at:
        build(max_steps=stops_at, save_strategy="steps", save_steps=stops_at).train()
    trainer = build()
    trainer.train(resume_from_checkpoint=bool(stops_at) or None)
    return tiny.weights(trainer.model) | {"eval": torch.tensor(trainer.evaluate(ROWS[:3])["eval_loss"])}


@pytest.mark.parametrize("source", SOURCES)
def test_every_wrapper_trains_saves_resumes_and_evaluates_as_its_teacher_does(zoo, tmp_path, own, entries, source):
    (tmp_path / "plain").mkdir()
    expected = result(zoo, tmp_path / "plain", source, {"teachers": [entries[source]]})
    for number, (name, wrap) in enumerate(WRAPPERS.items()):
        if (name, source) not in CANNOT:
            (folder := tmp_path / str(number)).mkdir()
            found = result(zoo, folder, source, wrap(entries[source], own), stops_at=2)
            assert_close(found, expected, rtol=1e-3, atol=2e-4, msg=lambda text, name=name: f"{name}: {text}")


def test_a_teacher_is_told_of_training_and_evaluation_whatever_the_gradient_mode(zoo, tmp_path):
    told = []

    class Listening(Teacher):
        def __init__(self, inner):
            self.inner = inner

        def score(self, rows, needs):
            told.append(self.training)
            return self.inner.score(rows, needs)

    trainer = tiny.gkd(zoo, tmp_path)
    step = trainer.distillation_step
    step.teacher = Listening(step.teacher)
    trainer.evaluate(ROWS[:1])
    with torch.no_grad():
        trainer.compute_loss(trainer.model, trainer.data_collator(ROWS[:1]))
    assert told == [False, True]
