from dataclasses import fields

import pytest
import trl
from datasets import Dataset
from torch.testing import assert_close

import gkd_plus
from tests import tiny
from tests.tiny import logged, trained

ROWS = [{"prompt": tiny.chat(question), "teacher_id": "ab"[i % 2]} for i, (question, _) in enumerate(tiny.pairs(16))]
GREEDY = tiny.SGD | {"max_completion_length": 6, "generation_kwargs": {"do_sample": False}, "max_steps": 2}


def build(library, zoo, folder, options, rows=ROWS, teacher=None, config=None, **parts):
    args = (config or library.DistillationConfig)(str(folder), **GREEDY | options)
    data = Dataset.from_list(rows)
    return library.DistillationTrainer(str(zoo / "student"), teacher or str(zoo / "tied_teacher"), args, data, **parts)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"beta": 0.3, "temperature": 1.7, "gradient_accumulation_steps": 2, "shuffle_dataset": False},
        {"beta": 0.0, "repetition_penalty": 1.5, "top_k": 1, "generation_kwargs": None, "lora": True},
        {"generation_kwargs": {"do_sample": False, "suppress_tokens": list(range(99, 300))}, "plain": True},
        {"teacher_model_init_kwargs": {"a": {"rms_norm_eps": 0.5}}},
    ],
)
def test_greedy_steps_give_trls_weights(zoo, tmp_path, options):
    options, parts = dict(options), {}
    if options.pop("lora", False):
        parts["peft_config"] = tiny.lora()
    if options.pop("plain", False):
        parts["rows"] = [{"prompt": row["prompt"][0]["content"]} for row in ROWS]
    if "teacher_model_init_kwargs" in options:
        parts["teacher"] = {"a": str(zoo / "tied"), "b": str(zoo / "tied_teacher")}
    ours, theirs = (build(library, zoo, tmp_path / library.__name__, options, **parts) for library in (gkd_plus, trl))
    assert isinstance(ours, trl.DistillationTrainer)
    assert_close(trained(ours), trained(theirs), atol=2e-5, rtol=1e-4)
    for name in ("loss", "num_tokens", "completions/mean_length", "completions/clipped_ratio"):
        assert logged(ours, name)[:2] == pytest.approx(logged(theirs, name)[:2], rel=1e-4)


def test_the_defaults_are_trls_and_its_own_config_is_taken(zoo, tmp_path):
    ours = {each.name: each.default for each in fields(gkd_plus.DistillationConfig)}
    assert all(ours[each.name] == each.default for each in fields(trl.DistillationConfig))
    options = {"temperature": 2.0, "log_completions": True, "cache_implementation": "dynamic"}
    expected = trained(build(gkd_plus, zoo, tmp_path / "ours", options))
    trainer = build(gkd_plus, zoo, tmp_path, options, config=trl.DistillationConfig, eval_dataset=ROWS[:3])
    assert_close(trained(trainer), expected)
    assert len(Dataset.from_parquet(str(tmp_path / "completions/completions_00001.parquet"))) == 4
    assert trainer.evaluate()["eval_loss"] > 0


def test_template_arguments_reach_every_row(zoo, tmp_path):
    (tmp_path / "own.jinja").write_text("{{ mood }}" + tiny.CHATML)
    options = {"chat_template_kwargs": {"mood": "sings"}, "chat_template_path": str(tmp_path / "own.jinja")}
    rows = [ROWS[0] | {"chat_template_kwargs": each} for each in (None, {"mood": "runs"})]
    trainer = build(gkd_plus, zoo, tmp_path, options, rows)
    assert [text[:4] for text in tiny.tokenizer().batch_decode(list(trainer.train_dataset["prompt_ids"]))] == [
        "sing",
        "runs",
    ]


def test_an_unbounded_sample_takes_what_its_prompt_leaves(zoo, tmp_path):
    rows, options = [{"prompt": tiny.chat("cat " * 180)}], {"max_completion_length": None, "align_tokenizers": True}
    trainer = build(gkd_plus, zoo, tmp_path, options, rows)
    (row,) = trainer.train_dataset
    assert (
        not row["cut_prompt"]
        and trainer.distillation_parts.sampling.room(row["prompt_ids"]) + len(row["prompt_ids"]) == 256
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"remove_unused_columns": True}, "`remove_unused_columns`"),
        ({"generation_kwargs": {"top_kk": 3}}, "top_kk"),
        ({"generation_kwargs": {"num_return_sequences": 3}}, "`num_generations`"),
        ({"max_completion_length": 0}, "`max_completion_length` is 0"),
    ],
)
def test_refusals(zoo, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        build(gkd_plus, zoo, tmp_path, options)
