import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForSeq2SeqLM
from torch.testing import assert_close
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

from gkd_plus import Seq2SeqGKDConfig, Seq2SeqGKDTrainer, shrink_model
from gkd_plus.losses.divergences import DIVERGENCES
from gkd_plus.models.projections import PREFIX
from tests import reference, tiny
from tests.tiny import logged, weights

each_model = pytest.mark.parametrize("name", ["t5", "bart"])
TEXT = Dataset.from_list([{"prompt": q, "completion": a} for q, a in tiny.pairs(4)])


def build(zoo, folder, name, teacher=True, data=TEXT, trainer=None, **options):
    args = Seq2SeqGKDConfig(str(folder), **tiny.SGD | {"lmbda": 0.0, "max_new_tokens": 5} | options)
    models = {"model": str(zoo / name), "teacher_model": str(zoo / f"{name}_teacher") if teacher else None}
    return Seq2SeqGKDTrainer(args=args, train_dataset=data, **models | (trainer or {}))


def tokenized(zoo, name):
    tokenizer = AutoTokenizer.from_pretrained(zoo / name)
    return Dataset.from_list([dict(tokenizer(q, text_target=a)) for q, a in tiny.pairs(4)]), DataCollatorForSeq2Seq(
        tokenizer
    )


@each_model
@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_update_matches_the_reference(zoo, tmp_path, name, divergence):
    options = {"divergence": divergence, "ce_weight": 0.5}
    trainer = build(zoo, tmp_path, name, per_device_train_batch_size=2, gradient_accumulation_steps=2, **options)
    trainer.train()
    rows, collator = tokenized(zoo, name)
    batch, plain = collator(list(rows)), AutoModelForSeq2SeqLM.from_pretrained(zoo / name)
    loss = reference.loss(plain(**batch).logits, trainer.teacher_model(**batch).logits, batch["labels"], **options)
    loss.backward()
    assert logged(trainer, "loss") == [pytest.approx(loss.item(), rel=1e-5)]
    assert_close(weights(trainer.model), {key: p - 0.5 * p.grad for key, p in plain.named_parameters()})


@each_model
def test_no_teacher_is_plain_fine_tuning(zoo, tmp_path, name):
    rows, collator = tokenized(zoo, name)
    ours = build(
        zoo, tmp_path, name, False, rows.add_column("stray", list("abcd")), {"data_collator": collator}, lmbda=0.5
    )
    model = AutoModelForSeq2SeqLM.from_pretrained(zoo / name)
    theirs = Seq2SeqTrainer(model, Seq2SeqTrainingArguments(str(tmp_path), **tiny.SGD), collator, rows)
    ours.train(), theirs.train()
    assert_close(weights(ours.model), weights(theirs.model))


@pytest.mark.parametrize(("kind", "normalize"), [("mse", False), ("mse", True), ("cosine", False)])
def test_hidden_loss_uses_the_recorded_layers_and_masks_padding(zoo, tmp_path, kind, normalize):
    teacher = AutoModelForSeq2SeqLM.from_pretrained(zoo / "t5_teacher")
    student = shrink_model(teacher, [0, 3], [1])
    rows, collator = tokenized(zoo, "t5")
    batch = collator(list(rows))
    ours, theirs = (model(**batch, output_hidden_states=True) for model in (student, teacher))

    def distance(stack, pairs, mask):
        a, b = (
            torch.cat([out[f"{stack}_hidden_states"][pair[side] + 1][mask] for pair in pairs])
            for side, out in enumerate((ours, theirs))
        )
        if normalize:
            a, b = ((x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True, correction=0) for x in (a, b))
        return ((a - b) ** 2).mean() if kind == "mse" else 1 - torch.cosine_similarity(a, b).mean()

    expected = distance("decoder", [(0, 0), (1, 3)], batch["labels"] != -100) + distance(
        "encoder", [(0, 1)], batch["attention_mask"] == 1
    )
    options = {"distill_weight": 0.0, "hidden_weight": 2.0, "hidden_loss": kind, "hidden_normalize": normalize}
    trainer = build(zoo, tmp_path, "t5", trainer={"model": student, "processing_class": collator.tokenizer}, **options)
    assert trainer.train().training_loss == pytest.approx(2 * expected.item(), rel=1e-4)


@each_model
def test_on_policy_lora_trains_projections_and_exports_without_them(zoo, tmp_path, name):
    options = {"lmbda": 0.5, "seq_kd": True, "hidden_weight": 0.1, "max_steps": 4, "activation_checkpointing": True}
    options["max_grad_norm"] = 1.0  # T5's states are large, and unclipped SGD on their squared error diverges.
    trainer = build(
        zoo,
        tmp_path,
        name,
        data=TEXT.remove_columns("completion"),
        trainer={"peft_config": tiny.lora(task_type="SEQ_2_SEQ_LM")},
        **options,
    )
    before = weights(trainer.model)
    trainer.train()
    assert (
        sum(key.startswith(PREFIX) and not torch.equal(before[key], x) for key, x in weights(trainer.model).items())
        == 4
    )
    trainer.save_model()
    assert not any(PREFIX.encode() in path.read_bytes() for path in tmp_path.glob("*.safetensors"))
    inputs = dict.fromkeys(("input_ids", "decoder_input_ids"), torch.tensor([[5, 6]]))
    assert_close(
        AutoPeftModelForSeq2SeqLM.from_pretrained(tmp_path)(**inputs).logits, trainer.model.eval()(**inputs).logits
    )


@each_model
@pytest.mark.parametrize("beams", [1, 2])
def test_generated_predictions_decode_as_they_are(zoo, tmp_path, name, beams):
    tokenizer, seen = AutoTokenizer.from_pretrained(zoo / name), []

    def metrics(found):
        seen.extend(tokenizer.batch_decode(ids, skip_special_tokens=True) for ids in found)
        return {}

    options = {"predict_with_generate": True, "per_device_eval_batch_size": 3, "generation_num_beams": beams}
    trainer = build(zoo, tmp_path, name, trainer={"compute_metrics": metrics}, **options)
    found = trainer.predict(TEXT)
    alone = [
        trainer.model.generate(**tokenizer(q, return_tensors="pt"), max_new_tokens=5, num_beams=beams)[0]
        for q in TEXT["prompt"]
    ]
    assert seen == [[tokenizer.decode(ids, skip_special_tokens=True) for ids in alone], list(TEXT["completion"])]
    assert found.predictions.min() >= 0 and found.label_ids.min() >= 0
    assert (trainer.predict(TEXT.remove_columns("completion")).predictions == found.predictions).all()


def test_several_gpus_in_one_process_name_the_launch_command(zoo, tmp_path):
    args = Seq2SeqGKDConfig(str(tmp_path), **tiny.SGD)
    args._n_gpu = 2
    with pytest.raises(ValueError, match="accelerate launch --multi_gpu --num_processes 2"):
        Seq2SeqGKDTrainer(str(zoo / "t5"), args, train_dataset=TEXT)


@each_model
@pytest.mark.parametrize("head", [{}, {"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_the_merged_model_equals_the_adapted_one(zoo, tmp_path, name, head):
    lora = tiny.lora(task_type="SEQ_2_SEQ_LM", **head)
    trainer = build(zoo, tmp_path, name, trainer={"peft_config": lora}, save_merged_model=True)
    trainer.train()
    trainer.save_model()
    rows, collator = tokenized(zoo, name)
    batch = collator(list(rows))
    merged, loading = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not any(loading.values())
    assert_close(merged(**batch).logits, trainer.model.eval()(**batch).logits, rtol=1e-4, atol=1e-4)
