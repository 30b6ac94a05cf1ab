"""`teachers`, in which each has settings of its own, and the parts that a recipe names."""

import json
import pickle

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from gkd_plus import EmbeddingConfig, EmbeddingTrainer, GKDConfig, SFTConfig, SFTTrainer, divergence_loss
from gkd_plus.cli.main import run
from tests import seeing, tiny
from tests.ranks.launch import ROOT
from tests.server import serving
from tests.test_docs import blocks

ROWS = [row | {"teacher_id": name} for row, name in zip(tiny.chats(4), "abba", strict=True)]
HOLDERS = """
class Twice(Mean):
    def __init__(self, teachers):
        self.teachers, self.last = teachers, teachers[-1]

class Hiding(Teacher):
    provides = frozenset({LOGITS})

    def __init__(self, teachers):
        self.pairs = list(enumerate(teachers))
"""


def loss(zoo, folder, rows, student="student", **options):
    """Summed over the targets."""
    trainer = tiny.gkd(zoo, folder, student, None, rows, **options)
    targets = sum(label != -100 for row in trainer.train_dataset for label in row["labels"])
    return trainer.evaluate(rows)["eval_loss"] * targets


def own_rows(rows, name):
    return [row for row in rows if row["teacher_id"] == name]


def test_each_teacher_has_its_own_prompt_and_tokenizer(zoo, tmp_path):
    entries = [
        {"id": "a", "model": str(zoo / "tied_teacher"), "system_prompt": "the river"},
        {"id": "b", "model": str(zoo / "other_family"), "align_tokenizers": True},
    ]
    flat = [{"teacher_system_prompt": "the river"}, {"align_tokenizers": True}]
    alone = [
        loss(zoo, tmp_path, own_rows(ROWS, each["id"]), teacher_model_name_or_path=each["model"], **options)
        for each, options in zip(entries, flat, strict=True)
    ]
    assert loss(zoo, tmp_path, ROWS, teachers=entries) == pytest.approx(sum(alone), rel=1e-5)


def test_a_flat_option_is_the_default_of_each_teacher_that_it_applies_to(zoo, tmp_path):
    entries = [{"id": name, "model": str(zoo / "tied")} for name in "ab"]
    spelled = [entries[0] | {"system_prompt": "cat"}, entries[1] | {"system_prompt": "dog"}]
    found = loss(zoo, tmp_path, ROWS, teachers=[entries[0], spelled[1]], teacher_system_prompt="cat")
    assert found == loss(zoo, tmp_path, ROWS, teachers=spelled) != loss(zoo, tmp_path, ROWS, teachers=entries)


@pytest.mark.parametrize("student", ["student", "t5"])
def test_routed_teachers_give_hidden_states(zoo, tmp_path, student):
    """Each teacher has the student's width, so that no random projection stands between them."""
    from gkd_plus import Seq2SeqGKDConfig, Seq2SeqGKDTrainer

    rows = [
        {"prompt": q, "completion": a, "teacher_id": name} for (q, a), name in zip(tiny.pairs(4), "abba", strict=True)
    ]
    teachers = {
        name: tiny.model("t5" if student == "t5" else "llama", seed, layers=2 + seed)
        for seed, name in enumerate("ab", 1)
    }

    def hidden(teacher, rows):
        if student == "t5":
            args = Seq2SeqGKDConfig(str(tmp_path), **tiny.SGD, lmbda=0.0, hidden_weight=1.0)
            trainer = Seq2SeqGKDTrainer(str(zoo / "t5"), args, None, rows, teacher_model=teacher)
        else:
            trainer = tiny.gkd(zoo, tmp_path, teacher=teacher, data=rows, hidden_weight=1.0)
        found, read = trainer.evaluate(rows), trainer.row_reader()(list(trainer.train_dataset))
        sums = [found["eval_hidden_loss"] * sum(len(row.supervised) for row in read)]
        return torch.tensor([*sums, found.get("eval_encoder_hidden_loss", 0) * sum(len(row.input_ids) for row in read)])

    alone = sum(hidden(model, own_rows(rows, name)) for name, model in teachers.items())
    assert_close(hidden(teachers, rows), alone)


def test_routed_teachers_of_two_widths_train_a_projection_each(zoo, tmp_path):
    teachers = {"a": str(zoo / "teacher"), "b": str(zoo / "wide_teacher")}
    trainer = tiny.gkd(zoo, tmp_path, teacher=teachers, data=ROWS, hidden_weight=1.0)
    before, after = tiny.weights(trainer.model), tiny.trained(trainer)
    projections = [name for name in before if "projection" in name]
    assert {len(before[name]) for name in projections} == {32, 64}
    assert all(not torch.equal(before[name], after[name]) for name in projections)


def test_a_text_teacher_stands_beside_a_vision_teacher(zoo, tmp_path):
    tiny.model(vocab_size=tiny.VOCAB + 8).save_pretrained(tmp_path / "text")
    seeing.tokenizer("idefics3").save_pretrained(tmp_path / "text")
    entries = [{"id": "a", "model": str(zoo / "idefics3_teacher")}, {"id": "b", "model": str(tmp_path / "text")}]
    rows = [row | {"teacher_id": name} for row, name in zip(seeing.rows((1, 0)), "ab", strict=True)]
    alone = [
        loss(zoo, tmp_path / "out", [row], "idefics3", teachers=[each]) for row, each in zip(rows, entries, strict=True)
    ]
    assert loss(zoo, tmp_path / "out", rows, "idefics3", teachers=entries) == pytest.approx(sum(alone), rel=1e-5)
    with pytest.raises(ValueError, match="row 0 .* takes no images"):
        loss(zoo, tmp_path / "out", [rows[0] | {"teacher_id": "b"}], "idefics3", teachers=entries)


def test_rewards_with_a_mixed_lmbda_keep_each_prompts_rows_together(zoo, tmp_path):
    options = {"lmbda": 0.5, "num_generations": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 6}
    trainer = tiny.gkd(zoo, tmp_path, trainer={"reward_funcs": "token_f1"}, temperature=1.0, **options)
    rows = [row for row in trainer.row_reader()(list(trainer.train_dataset))[:4] for _ in range(3)]
    sources = set()
    for step in range(3):
        found = sum(trainer.distillation_step.rollout.rows([rows[i : i + 2] for i in range(0, 12, 2)], step), [])
        assert all(len({row.source for row in found[i : i + 3]}) == 1 for i in range(0, 12, 3))
        assert all(("advantages" in row.per_token) == (row.source == "student") for row in found)
        sources |= {row.source for row in found}
    assert sources == {"student", "dataset"}
    assert trainer.train().global_step == 1


def test_a_prompt_and_a_key_stay_private(zoo, tmp_path, monkeypatch):
    monkeypatch.setenv("MINE", "sk-marker")
    with serving(zoo / "tied", "pooling") as server:
        entry = {
            "model": str(zoo / "tied"),
            "server_url": server.url,
            "api_key_env": "MINE",
            "system_prompt": "cat marker",
        }
        trainer = tiny.gkd(zoo, tmp_path, teacher=None, teachers=[entry], save_strategy="steps")
        trainer.train()
        with pytest.raises(ValueError, match="`teacher_system_prompt` was a text with the checksum"):
            changed = [entry | {"system_prompt": "dog"}]
            tiny.gkd(zoo, tmp_path, teacher=None, teachers=changed, max_steps=2).train(resume_from_checkpoint=True)
    assert (
        trainer.distillation_parts.plan.sources[0].server.scorer.client._http.headers["Authorization"]
        == "Bearer sk-marker"
    )
    assert "marker" not in str(trainer.args) + trainer.args.to_json_string()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"marker" in path.read_bytes()]


def test_every_config_takes_the_list(zoo, tmp_path):
    def sft(**options):
        args = SFTConfig(str(tmp_path), **tiny.SGD, **options)
        return tiny.trained(SFTTrainer(str(zoo / "student"), args, train_dataset=tiny.chats(4)))

    assert_close(sft(teachers=[{"model": str(zoo / "tied")}]), sft(teacher_model_name_or_path=str(zoo / "tied")))
    args = EmbeddingConfig(str(tmp_path), **tiny.SGD, teachers=[{"model": str(zoo / "bert_teacher")}])
    pairs = [{"question": q, "answer": a} for q, a in tiny.pairs(4)]
    assert EmbeddingTrainer(str(zoo / "bert"), args, tiny.Dataset.from_list(pairs)).teacher_model is not None


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    broken = "class Wrong:\n    def __call__(self, log_q, log_p):\n        return log_q\n"
    (tmp_path / "own.py").write_text(
        "\n".join([*blocks(ROOT / "docs/guides/extending.md", "python")[:-1], broken, HOLDERS])
    )


def test_the_manuals_recipe_gives_the_plain_update(zoo, tmp_path, own):
    tiny.chats(3).to_json("rows.jsonl")
    recipe = blocks(ROOT / "docs/guides/extending.md", "yaml")[0].replace(
        "Qwen/Qwen2.5-1.5B-Instruct", str(zoo / "tied")
    )
    (tmp_path / "recipe.yaml").write_text(recipe + "".join(f"{k}: {json.dumps(v)}\n" for k, v in tiny.SGD.items()))
    run(
        [
            "gkd",
            "--config=recipe.yaml",
            f"--model_name_or_path={zoo / 'student'}",
            "--dataset_name=rows.jsonl",
            "--output_dir=out",
        ]
    )

    student, teacher = (AutoModelForCausalLM.from_pretrained(zoo / name) for name in ("student", "tied"))
    values = []
    for row in tiny.gkd(zoo, tmp_path / "other").data_collator.rows(list(tiny.chats(3))):
        half = row.last_answer[: 1 + len(row.last_answer) // 2]
        ours, theirs = (
            model(torch.tensor([row.prompt + half])).logits[0, len(row.prompt) - 1 : -1] for model in (student, teacher)
        )
        q, p = ours.softmax(-1), (1.5 * theirs.detach()).softmax(-1)
        values.append(((q - p) ** 2 / (q + p + 1e-12)).sum(-1) - 0.1 * q[range(len(half)), half].log())
    torch.cat(values).mean().backward()
    expected = {name: weight - 0.5 * weight.grad for name, weight in student.named_parameters()}
    assert_close(tiny.weights(AutoModelForCausalLM.from_pretrained("out")), expected, rtol=1e-4, atol=1e-5)


def test_a_divergence_of_ones_own_is_softened_and_takes_ruled_out_tokens(tmp_path):
    (tmp_path / "own.py").write_text("def kl(log_q, log_p):\n    return (log_p.exp() * (log_p - log_q)).sum(-1)\n")
    student, teacher = torch.randn(2, 5, 9, dtype=torch.float64)
    student[:, 0] = teacher[:, :2] = -torch.inf
    student.requires_grad_()
    found = divergence_loss(student, teacher, divergence=f"{tmp_path / 'own.py'}:kl", distill_temperature=2.0)
    expected = divergence_loss(student, teacher, divergence="forward_kl", distill_temperature=2.0)
    assert_close((found, torch.autograd.grad(found, student)), (expected, torch.autograd.grad(expected, student)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teachers": {"model": "M"}}, "a list of mappings"),
        ({"teachers": [{"model": "M", "sytem_prompt": "a"}]}, "Did you mean `system_prompt`"),
        ({"teachers": [{"model": "M"}, {"model": "M"}]}, "an `id`"),
        ({"teachers": [{"id": "a", "model": "M"}] * 2}, "Use it once"),
        ({"teachers": [{"id": "a"}]}, "Teacher `a`: It names no teacher"),
        ({"teachers": [{"kind": "live", "offload": True}]}, "`offload` has no effect"),
        ({"teachers": [{"model": "M", "align_tokenizers": "no"}]}, "true or false"),
        ({"teachers": [{"model": "M"}], "teacher_model_kind": "ema"}, "`teachers` names every teacher"),
        ({"teachers": [{"import_path": "own.py:Absent"}]}, "Cannot load the teacher"),
        ({"teachers": [{"import_path": "own.py:Confidence"}]}, "must be a subclass"),
        ({"teachers": [{"model": "M", "import_path": "own.py:Sharpened"}]}, "missing a required argument: 'factor'"),
        ({"teachers": [{"model": "M", "processor_kwargs": {"size": 8}}]}, "no effect without images"),
        ({"teachers": [{"kind": "ema", "update_rate": 0.5}]}, "Set `teacher_update_rate`"),
        ({"teachers": [{"teachers": [{"model": "M"}], "system_prompt": "a"}]}, "Move it to the teachers in its list"),
        ({"teachers": "[{model: M}]"}, "`teachers` is not valid JSON"),
        ({"teachers": [{"import_path": "own.py:Mean", "teachers": [{"model": "M"}]}], "hidden_weight": 1}, "states"),
        ({"divergence": "own.py:Confidence"}, "cannot be made from"),
        ({"terms": ["own.py:HalfAnswers"]}, "must be a class that has"),
        ({"terms": [{"import_path": "own.py:Confidence", "weight": 1}]}, "options"),
        ({"rollout": "own.py:Confidence"}, "must be a class that has"),
        ({"divergence": "own.py:Wrong"}, "must return"),
    ],
)
def test_a_mistake_is_named_before_any_weights_load(zoo, tmp_path, own, monkeypatch, options, message):
    monkeypatch.setattr("gkd_plus.trainers.gkd.load_student", None)
    options = json.loads(json.dumps(options).replace('"M"', json.dumps(str(zoo / "tied"))))
    with pytest.raises(ValueError, match=message):
        tiny.gkd(zoo, tmp_path / "out", teacher=None if "teachers" in options else "tied", **options)


def test_an_inner_teacher_is_updated_once_however_it_is_held_or_else_refused(zoo, tmp_path, own):
    def losses(name):
        entry = {"import_path": f"own.py:{name}", "teachers": [{"model": str(zoo / "tied")}, {"kind": "ema"}]}
        options = {"teachers": [entry], "max_steps": 3, "teacher_update_rate": 0.5}
        trainer = tiny.gkd(zoo, tmp_path / name, teacher=None, **options)
        trainer.train()
        return tiny.logged(trainer, "loss")

    assert losses("Twice") == losses("Mean")
    with pytest.raises(ValueError, match="hides a teacher"):
        losses("Hiding")


def test_a_resume_knows_its_teachers_however_they_are_named(zoo, tmp_path, own):
    first, second = ({"model": str(zoo / name)} for name in ("tied", "tied_teacher"))

    def means(*inner):
        lists = {"a": inner, "b": [first, second]}
        return [{"id": name, "import_path": "own.py:Mean", "teachers": list(each)} for name, each in lists.items()]

    flat = {"teacher_model_name_or_path": first["model"]}
    alike = [  # Each group has spellings of one set of teachers.
        [flat, {"teachers": [first]}],
        [flat | {"teacher_system_prompt": "cat"}, {"teachers": [first | {"system_prompt": "cat"}]}],
        [{"teacher_model_kind": "ema"}, {"teachers": [{"kind": "ema"}]}],
        [{"teachers": means(first, second)}],
        [{"teachers": means(second, second)}],
    ]

    def trainer(folder, options):
        return tiny.gkd(
            zoo, folder, teacher=None, data=ROWS, max_steps=2, save_strategy="steps", save_steps=1, **options
        )

    for number, group in enumerate(alike):
        trainer(tmp_path / str(number), group[0]).train()
        checkpoint = str(tmp_path / f"{number}/checkpoint-1")
        trainer(tmp_path / str(number), group[-1]).train(checkpoint)
        for other in (each[-1] for each in alike if each is not group):
            with pytest.raises(ValueError, match="Put that back"):
                trainer(tmp_path / str(number), other).train(checkpoint)


def test_a_stored_config_holds_neither_a_loaded_teacher_nor_a_prompt_in_json(tmp_path):
    args = GKDConfig(str(tmp_path), **tiny.QUIET, teachers=[{"model": tiny.model()}])
    assert pickle.loads(pickle.dumps(args)).teachers == json.loads(args.to_json_string())["teachers"]
    args.teachers = '[{"kind": "live", "system_prompt": "marker"}]'
    assert "marker" not in str(args)
