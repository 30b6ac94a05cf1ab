"""`micro_batch_tokens` changes how a step's rows are grouped, and nothing else."""

import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import get_peft_model
from torch.testing import assert_close
from transformers import TrainerCallback

from gkd_plus import GKDConfig, GKDTrainer, Seq2SeqGKDConfig, Seq2SeqGKDTrainer, SFTConfig, SFTTrainer
from gkd_plus.layouts.flat import FlatLayout
from gkd_plus.layouts.padded import PaddedLayout
from gkd_plus.losses.single_pass import GPU_BLOCK_BYTES
from gkd_plus.micro_batches.by_tokens import FILE, ByTokens, TokenLimits
from gkd_plus.micro_batches.footprint import footprint
from gkd_plus.models.fast.end_to_end import end_to_end_of
from gkd_plus.models.replica import inference
from gkd_plus.types import Row
from tests import tiny

CPU = torch.device("cpu")
MIXED = {"lmbda": 0.5, "temperature": 0.0, "max_steps": -1, "num_train_epochs": 2, "learning_rate": 0.05}


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=20), st.integers(1, 200), st.booleans())
def test_every_row_is_kept_and_only_a_row_alone_is_over_the_limit(lengths, most, padded):
    rows, layout = [Row([1] * n, [1] * n) for n in lengths], (PaddedLayout if padded else FlatLayout)(CPU)
    sizes = [[row.size for row in group] for group in ByTokens(TokenLimits(most, 1))([rows[:1], rows[1:]], layout)]
    assert sorted(sum(sizes, [])) == sorted(lengths)
    assert all(len(group) == 1 or (len(group) * max(group) if padded else sum(group)) <= most for group in sizes)
    assert len(sizes) == 1 or (len(lengths) * max(lengths) if padded else sum(lengths)) > most


class Events(TrainerCallback):
    def __init__(self):
        self.seen = []
        for name in "step_begin substep_end pre_optimizer_step optimizer_step step_end epoch_end".split():
            setattr(self, f"on_{name}", lambda _, state, *__, name=name, **___: self.note(name, state))

    def note(self, name, state):
        self.seen.append((name, state.global_step, state.epoch))


class Counting(GKDTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        self.sizes = [*getattr(self, "sizes", []), len(inputs["input_ids"])]
        return super().training_step(model, inputs, num_items_in_batch)


@pytest.mark.parametrize(
    ("accumulation", "stream"), [(1, False), (3, False), (3, True)], ids=["one batch", "three batches", "stream"]
)
def test_updates_callbacks_and_epochs_stay_with_fewer_micro_batches_and_with_more(zoo, tmp_path, accumulation, stream):
    def run(tokens):
        data, events = tiny.chats(17).to_iterable_dataset() if stream else tiny.chats(17), Events()
        options = MIXED | {"gradient_accumulation_steps": accumulation, "include_num_input_tokens_seen": "non_padding"}
        options |= {"micro_batch_tokens": tokens, "max_steps": 4 if stream else -1}
        trainer = tiny.gkd(zoo, tmp_path, data=data, trainer={"callbacks": [events]}, kind=Counting, **options)
        numbers = tiny.trained(trainer), tiny.logged(trainer, "loss"), tiny.logged(trainer, "divergence")
        state = events.seen, trainer.state.num_input_tokens_seen, trainer.state.total_flos, sum(trainer.sizes)
        return numbers, state, len(trainer.sizes)

    numbers, state, usual = run(None)
    steps = len(numbers[1])
    for tokens, is_right in ((1, lambda n: n == 34), (60, lambda n: usual < n < 34), (10**6, lambda n: n == steps)):
        found = run(tokens)
        assert_close(found[0], numbers, rtol=1e-4, atol=1e-5)
        assert found[1] == state and is_right(found[2])


@pytest.mark.parametrize("tokens", [30, "auto"])
def test_the_other_trainers_make_the_same_update(zoo, tmp_path, tokens):
    def run(config, trainer, student, teacher, **options):
        args = config(str(tmp_path), **tiny.SGD, gradient_accumulation_steps=2, **options)
        data = tiny.Dataset.from_list([{"prompt": q, "completion": f" {a}"} for q, a in tiny.pairs(8)])
        return tiny.trained(trainer(str(zoo / student), args, train_dataset=data, teacher_model=str(zoo / teacher)))

    for job in (
        (SFTConfig, SFTTrainer, "student", "teacher"),
        (Seq2SeqGKDConfig, Seq2SeqGKDTrainer, "t5", "t5_teacher"),
    ):
        options = {"lmbda": 0.0} if "t5" in job else {}
        assert_close(run(*job, **options, micro_batch_tokens=tokens), run(*job, **options), rtol=1e-4, atol=1e-5)


def test_batches_that_a_collator_packed_are_left_with_a_word(zoo, tmp_path, caplog):
    args = SFTConfig(str(tmp_path), **tiny.SGD | {"max_steps": 2}, packing=True, max_length=48, micro_batch_tokens=9)
    SFTTrainer(str(zoo / "student"), args, train_dataset=tiny.chats(20), teacher_model=str(zoo / "teacher")).train()
    assert caplog.text.count("`micro_batch_tokens` leaves these batches as they are") == 1
    with pytest.raises(ValueError, match="`micro_batch_tokens` has no effect without a teacher"):
        SFTTrainer(str(zoo / "student"), args, train_dataset=tiny.chats(4))


@pytest.mark.parametrize(("at_once", "calls"), [(16384, 1), (150, 2), (0, 8)])
def test_the_teacher_scores_a_step_in_as_few_calls_as_fit(zoo, tmp_path, at_once, calls):
    options = {"micro_batch_tokens": 1, "teacher_tokens_at_once": at_once, "per_device_train_batch_size": 8}
    trainer, sizes = tiny.gkd(zoo, tmp_path, **options), []
    end_to_end_of(trainer.teacher_model).decide()  # The probes are no part of a step.
    trainer.teacher_model.model.norm.register_forward_hook(lambda _, args, out: sizes.append(out.shape[1]))
    trainer.train()
    assert len(real := [size for size in sizes if size > 4]) == calls and (not at_once or max(real) <= at_once)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_a_footprint_bounds_what_a_backward_pass_keeps(kind, checkpointing):
    model, layout = get_peft_model(tiny.model(kind, layers=6, vocab_size=8), tiny.lora()).train(), PaddedLayout(CPU)
    if checkpointing:
        model.activation_checkpointing_enable()
    row = Row([5] * 50, [5] * 50)

    def kept(count):
        sizes = {}

        def keep(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            model(**layout.pack([row] * count).inputs, use_cache=False)
        return sum(tensor.untyped_storage().nbytes() for tensor in sizes.values())

    def run(rows):
        with inference(model):
            model(**layout.pack(rows).inputs, use_cache=False)

    measured, real = footprint(model, run, row), (kept(2) - kept(1)) / 50
    assert real <= measured.in_training(checkpointing) and (checkpointing or measured.in_training(False) < 4 * real)
    assert measured.in_training(True) < 0.6 * measured.in_training(False)


def with_room(monkeypatch, room):
    free = (GPU_BLOCK_BYTES + room) / 0.8
    monkeypatch.setattr("gkd_plus.wiring.micro_batches.free_and_total", lambda device: (free, free))


def test_auto_follows_the_free_memory_and_a_resumed_run_keeps_its_choice(zoo, tmp_path, monkeypatch, caplog):
    def run(folder, room, **train):
        with_room(monkeypatch, room)
        options = MIXED | {"micro_batch_tokens": "auto", "save_strategy": "steps", "save_steps": 1, "temperature": 1.0}
        options |= {"gradient_accumulation_steps": 2, "activation_checkpointing": False}
        trainer = tiny.gkd(zoo, tmp_path / folder, data=tiny.chats(17), **options)
        return tiny.trained(trainer, **train), trainer.distillation_parts.by_tokens.limits.micro_batch

    (weights, small), large, none = run("small", 1 << 20), run("large", 1 << 23)[1], run("none", 0)[1]
    assert none == 1 and 16 <= small <= 128 and large >= 8 * small and f"chose {small} tokens" in caplog.text
    resumed, chosen = run("again", 1 << 23, resume_from_checkpoint=str(tmp_path / "small/checkpoint-4"))
    assert chosen == small
    assert_close(resumed, weights, rtol=0, atol=0)


def test_the_stored_choice_opens_and_a_later_format_is_refused(tmp_path):
    shutil.copy("tests/stored/micro_batches_v1.json", tmp_path / FILE)
    auto, fixed = ByTokens(None, lambda row: 1 / 0), ByTokens(TokenLimits(7, 9))
    auto.load(tmp_path), fixed.load(tmp_path)
    assert (auto.limits, fixed.limits) == (TokenLimits(2048, 16384), TokenLimits(7, 9))
    (tmp_path / FILE).write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ValueError, match="later gkd_plus"):
        auto.load(tmp_path)


@pytest.mark.parametrize("value", [0, -5, 2.5, True, "all", ""])
def test_a_bad_value_is_refused(tmp_path, value):
    with pytest.raises(ValueError, match="`auto`, or a whole number"):
        GKDConfig(str(tmp_path), **tiny.QUIET, micro_batch_tokens=value)
