import pytest
import torch
from datasets import Dataset
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from gkd_plus import SFTConfig, SFTTrainer
from gkd_plus.cli.main import run
from tests import reference, tiny
from tests.server import serving
from tests.tiny import VOCAB, logged, weights

NAMES = {"wide": "wide_teacher", "deep": "teacher", "tied": "tied"}


def routed_rows(ids):
    return Dataset.from_list([row | {"teacher_id": each} for row, each in zip(tiny.chats(len(ids)), ids, strict=True)])


def teachers(zoo):
    return {name: str(zoo / folder) for name, folder in NAMES.items()}


@pytest.mark.parametrize("kind", [None, "pooling", "vllm"])
def test_each_row_learns_from_its_own_teacher(zoo, tmp_path, kind, caplog):
    data = routed_rows(["wide", "deep", "deep", "wide", "deep"])
    with serving(zoo / "wide_teacher", kind or "pooling") as server:
        options = {"teacher_model_server_url": {"wide": server.url}} if kind else {}
        options |= {"loss_top_k": VOCAB + 64} if kind == "vllm" else {}
        trainer = tiny.gkd(zoo, tmp_path, teacher=teachers(zoo), data=data, per_device_train_batch_size=5, **options)
        trainer.train()
    student, found = AutoModelForCausalLM.from_pretrained(zoo / "student"), {"wide": [], "deep": []}
    for row in data:
        batch = trainer.data_collator([row])
        teacher = AutoModelForCausalLM.from_pretrained(zoo / NAMES[row["teacher_id"]])
        each = reference.divergences(student(batch["input_ids"]).logits, teacher(batch["input_ids"]).logits.detach())
        found[row["teacher_id"]].append(each[:, :-1][batch["labels"][:, 1:] != -100])
    everything = torch.cat(found["wide"] + found["deep"])
    everything.mean().backward()
    expected = {name: p - 0.5 * p.grad for name, p in student.named_parameters()}
    assert_close(weights(trainer.model), expected, rtol=1e-4, atol=1e-5)
    for name, values in found.items():
        assert logged(trainer, f"teachers/{name}/divergence") == [pytest.approx(torch.cat(values).mean().item(), 1e-4)]
        assert logged(trainer, f"teachers/{name}/share") == [pytest.approx(len(torch.cat(values)) / len(everything))]
    assert logged(trainer, "teachers/tied/share") == [0] and "teacher_id" not in caplog.text


def test_each_teacher_writes_its_own_rows(zoo, tmp_path):
    data = Dataset.from_list([{"question": "cat", "teacher_id": each} for each in ("deep", "tied", "deep")])

    def written(teacher):
        trainer = tiny.gkd(zoo, tmp_path, teacher=teacher, data=data, seq_kd=True, temperature=0.0)
        rows = trainer.row_reader()(list(trainer.train_dataset))
        return [row.input_ids for row in trainer.distillation_step.rollout.rows([rows], 0)[0]]

    deep, tied = written("teacher")[0], written("tied")[0]
    assert written(teachers(zoo)) == [deep, tied, deep] and deep != tied


def test_a_recipe_caches_and_trains_several_teachers(zoo, tmp_path):
    data = routed_rows(["deep", "tied"] * 3)
    data.to_json(tmp_path / "rows.jsonl")
    (tmp_path / "recipe.yaml").write_text(
        f"model_name_or_path: {zoo / 'student'}\ndataset_name: {tmp_path / 'rows.jsonl'}\nlmbda: 0\n"
        f"teacher_model_name_or_path: {teachers(zoo)}\nteacher_cache_dir: {tmp_path / 'cache'}\n"
    )
    run(["cache", "--config", str(tmp_path / "recipe.yaml")])
    run(["inspect", "--config", str(tmp_path / "recipe.yaml")])
    live, cached = (
        tiny.gkd(zoo, tmp_path, teacher=teachers(zoo), data=data, teacher_cache_dir=folder)
        for folder in (None, str(tmp_path / "cache"))
    )
    live.train(), cached.train()
    assert_close(weights(cached.model), weights(live.model))


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        (["deep", "Deep"], {}, "row 1 of the train set: its `teacher_id` is 'Deep', but the teachers are"),
        (["deep", None], {}, "row 1 .* no `teacher_id`"),
        (["deep"], {"teacher_model_server_url": "http://localhost:1"}, "must be a mapping"),
        (["deep"], {"teacher_model_kind": {"deep": "ema"}}, "Teacher `deep`: `teacher_model_kind` makes"),
        (["deep"], {"teacher_model_kind": {"../up": "ema"}}, "names folders"),
    ],
)
def test_what_cannot_be_routed_is_refused_before_training(zoo, tmp_path, ids, options, message):
    with pytest.raises(ValueError, match=message):
        tiny.gkd(zoo, tmp_path, teacher=teachers(zoo), data=routed_rows(ids), **options)


def test_sft_names_the_trainer_that_routes(zoo, tmp_path):
    args = SFTConfig(str(tmp_path), **tiny.SGD)
    with pytest.raises(ValueError, match="Use GKDTrainer"):
        SFTTrainer(str(zoo / "student"), args, train_dataset=routed_rows(["deep"]), teacher_model=teachers(zoo))
