"""A row's loss and greedy sample depend on nothing but the row and the two models."""

import copy
import math

import pytest
import torch
from datasets import Dataset
from torch.testing import assert_close
from transformers import AutoConfig, GenerationConfig

from gkd_plus import SFTConfig, SFTTrainer
from gkd_plus.cli.main import run
from gkd_plus.generation.sampling import sample
from gkd_plus.generation.settings import Sampling
from tests import reference, tiny
from tests.tiny import chats, gkd, logged, weights

TOKENIZED = {"processing_class": tiny.tokenizer()}


def test_the_same_run_twice_on_several_threads_gives_the_same_weights(zoo, tmp_path):
    data = Dataset.from_list([{"input_ids": [5] * 30 + [6 + i * j % 99 for j in range(9 * i + 2)]} for i in range(12)])
    data = data.map(lambda row: {"labels": [-100] * 30 + row["input_ids"][30:]})
    threads, results = torch.get_num_threads(), []
    torch.set_num_threads(3)
    try:
        for _ in range(4):
            options = {"max_steps": 3, "lmbda": 0.3, "per_device_train_batch_size": 12}
            trainer = gkd(zoo, tmp_path, tiny.model(width=128, layers=1), data=data, trainer=TOKENIZED, **options)
            trainer.train()
            results.append(weights(trainer.model))
    finally:
        torch.set_num_threads(threads)
    assert_close(results[1:], results[:1] * 3, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "rates"),
    [
        ("opt", {"dropout": 0.3, "attention_dropout": 0.3, "layerdrop": 0.3, "ffn_dim": 24, "init_std": 0.3}),
        ("llama", {"attention_dropout": 0.3}),
        ("gpt2", {"resid_pdrop": 0.3}),
        ("falcon", {"hidden_dropout": 0.3, "attention_dropout": 0.3}),
        ("mixtral", {"router_jitter_noise": 0.3}),
    ],
)
def test_a_model_distilled_from_its_own_copy_has_no_loss(zoo, tmp_path, kind, rates):
    shape = {
        "vocab_size": tiny.VOCAB,
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "initializer_range": 0.3,
    }
    config = AutoConfig.for_model(kind, **shape, **rates) if kind == "falcon" else tiny.config(kind, **rates)
    student, losses = tiny.AutoModelForCausalLM.from_config(config), []
    for disable in (False, True):
        trainer = gkd(
            zoo, tmp_path, copy.deepcopy(student), copy.deepcopy(student), trainer=TOKENIZED, disable_dropout=disable
        )
        losses.append(trainer.train().training_loss)
    trainer.save_model()
    assert losses[1] < 1e-6 < losses[0]
    assert all(getattr(AutoConfig.from_pretrained(tmp_path), name) == rate for name, rate in rates.items())


def greedy(model, prompts, max_length=None, **settings):
    config = GenerationConfig(**{"max_new_tokens": 12, "pad_token_id": 0} | settings)
    return sample(model, prompts, Sampling(config, torch.device("cpu"), max_length=max_length), 0)


def alone(model, prompt, tokens, **settings):
    ids = torch.tensor([prompt])
    return model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, eos_token_id=[-1], **settings
    )[0, len(prompt) :].tolist()


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.95}, {"repetition_penalty": 9.0}, {"no_repeat_ngram_size": 1}])
def test_each_row_has_its_own_room_and_sees_no_padding(settings):
    model = tiny.model("gpt2", max_position_embeddings=32)
    prompts = [[5, 6], list(range(10, 40)), [7, 8, 9, 10, 11]]
    settings |= {"pad_token_id": alone(model, prompts[0], 1)[0]}  # A penalty on the padding would then show at once.
    expected = [alone(model, prompt, min(12, 32 - len(prompt)), **settings) for prompt in prompts]
    assert greedy(model, prompts, 32, **settings) == expected and list(map(len, expected)) == [12, 2, 12]


def longrope(seed=0):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    return tiny.model("phi3", seed, original_max_position_embeddings=24, rope_parameters=rope)


def test_longrope_samples_equal_generates():
    model, prompts = longrope(), [[9, 8, 7, *range(20, 20 + n)] for n in (1, 5, 15, 26, 30)]
    assert greedy(model, prompts) == [alone(model, prompt, 12) for prompt in prompts]


@pytest.mark.parametrize("packing", [False, True])
def test_longrope_scores_each_row_as_if_alone(tmp_path, packing):
    student, teacher, rows = longrope(), longrope(1), [[5 + i * n % 99 for i in range(n)] for n in (10, 40, 20)]
    sums = [
        reference.divergences(*(model(torch.tensor([ids])).logits[0, :-1] for model in (student, teacher))).sum()
        for ids in rows
    ]
    args = SFTConfig(str(tmp_path), **tiny.SGD, ce_weight=0.0, packing=packing, max_length=128)
    data = Dataset.from_dict({"input_ids": rows})
    trainer = SFTTrainer(student, args, train_dataset=data, teacher_model=teacher, **TOKENIZED)
    assert trainer.train().training_loss == pytest.approx(sum(sums).item() / 67, rel=1e-5)


def test_the_router_loss_leaves_padding_out(zoo, tmp_path):
    student, rows = tiny.model("mixtral"), [list(range(5, 45)), [5, 6, 7]]
    batch = tiny.tokenizer().pad({"input_ids": rows}, return_tensors="pt")
    expected, padded = (
        student(batch["input_ids"], mask, output_router_logits=True).aux_loss
        for mask in (batch["attention_mask"], None)
    )
    data = {"train_dataset": Dataset.from_dict({"input_ids": rows}), "teacher_model": str(zoo / "teacher")}
    trainer = SFTTrainer(student, SFTConfig(str(tmp_path), **tiny.SGD), **data, **TOKENIZED)
    trainer.train()
    assert logged(trainer, "aux_loss") == [pytest.approx(expected.item())] and abs(expected - padded) > 0.1


def broken_teacher(part):
    teacher = tiny.model(seed=1)
    teacher.get_parameter(part).data.view(-1)[5] = math.nan
    return teacher


@pytest.mark.parametrize("part", ["lm_head.weight", "model.norm.weight"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lmbda": 1.0},
        {"seq_kd": True, "distill_weight": 0.0, "ce_weight": 1.0},
        {"seq_kd": True, "distill_weight": 0.0, "ce_weight": 1.0, "top_p": 0.9},
        {"distill_weight": 0.0, "hidden_weight": 1.0},
        {"evaluate": True},
    ],
)
def test_a_teacher_that_is_not_finite_stops_every_mode(zoo, tmp_path, part, options):
    options = dict(options)
    top_p, evaluate = options.pop("top_p", 1.0), options.pop("evaluate", False)
    trainer = gkd(zoo, tmp_path, teacher=broken_teacher(part), trainer={"eval_dataset": chats(2)}, **options)
    trainer.generation_config.top_p, before = top_p, weights(trainer.model)
    with pytest.raises(FloatingPointError, match="The teacher's outputs are not finite"):
        trainer.evaluate() if evaluate else trainer.train()
    assert_close(weights(trainer.model), before, rtol=0, atol=0)


@pytest.mark.parametrize("part", ["lm_head.weight", "model.norm.weight"])
def test_a_teacher_that_is_not_finite_is_not_cached(zoo, tmp_path, part):
    broken_teacher(part).save_pretrained(tmp_path / "teacher")
    chats(4).to_json(tmp_path / "rows.jsonl")
    recipe = {"model_name_or_path": zoo / "student", "teacher_model_name_or_path": tmp_path / "teacher", "lmbda": 0}
    recipe |= {"teacher_cache_dir": tmp_path / "cache", "dataset_name": tmp_path / "rows.jsonl", "output_dir": tmp_path}
    with pytest.raises(FloatingPointError, match="The teacher's outputs"):
        run(["cache", *(f"--{key}={value}" for key, value in recipe.items())])
    assert not list(tmp_path.glob("cache/rows-*"))
