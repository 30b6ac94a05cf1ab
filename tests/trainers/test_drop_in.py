"""What a script written for TRL's trainers relies on."""

import copy
import math
from dataclasses import dataclass

import pytest
import torch
import trl
from peft import PrefixTuningConfig, PromptTuningConfig
from torch.testing import assert_close
from transformers import AutoModelForCausalLM
from trl.experimental import gkd as trl_gkd
from trl.experimental.gold import GOLDConfig

from gkd_plus import AlignmentCollator, GKDTrainer, SFTConfig, SFTTrainer
from tests import reference, tiny
from tests.tiny import chats, gkd, logged, weights

EVAL = {"eval_dataset": chats(5, seed=1)}


@pytest.mark.parametrize(("scale", "shift"), [(1, 100), (3, 0)])
def test_a_subclasss_compute_loss_is_the_evaluation_loss(zoo, tmp_path, scale, shift):
    class Changed(GKDTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return scale * super().compute_loss(model, inputs, return_outputs, num_items_in_batch) + shift

    plain, changed = (
        gkd(zoo, tmp_path, kind=kind, trainer=EVAL, per_device_eval_batch_size=2) for kind in (GKDTrainer, Changed)
    )
    assert changed.evaluate()["eval_loss"] == pytest.approx(scale * plain.evaluate()["eval_loss"] + shift, rel=1e-6)
    assert changed.train().training_loss == pytest.approx(scale * plain.train().training_loss + shift, rel=1e-6)


def test_a_subclass_may_call_our_loss_for_each_row_and_have_a_step_of_its_own(zoo, tmp_path):
    class EachRow(GKDTrainer):
        def compute_loss(self, model, inputs, **options):
            self.step, ours = 0, super().compute_loss
            rows = [{key: value[i : i + 1] for key, value in inputs.items()} for i in range(len(inputs["labels"]))]
            return torch.stack([ours(model, row) for row in rows]).mean()

    trainer = gkd(zoo, tmp_path, kind=EachRow, trainer=EVAL)
    alone = [
        reference.causal_loss(trainer.model, trainer.teacher_model, trainer.data_collator([row])) for row in chats(5, 1)
    ]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(torch.stack(alone).mean().item(), rel=1e-5)


def test_a_compute_loss_written_from_scratch_is_used_and_guarded(zoo, tmp_path):
    class Scratch(GKDTrainer):
        factor = 1.0

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return self.factor * model(inputs["input_ids"], inputs["attention_mask"], labels=inputs["labels"]).loss

    trainer = gkd(zoo, tmp_path, kind=Scratch, trainer=EVAL, per_device_eval_batch_size=2)
    expected = trainer.compute_loss(trainer.model, trainer.data_collator(list(EVAL["eval_dataset"])))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)
    trainer.factor = math.nan
    with pytest.raises(FloatingPointError, match="step 1"):
        trainer.train()


def own_loss(student_logits, teacher_logits, labels, beta, num_items_in_batch):
    assert student_logits.shape == teacher_logits.shape == (*labels.shape, tiny.VOCAB)
    return reference.divergences(student_logits, teacher_logits, "tvd")[labels != -100].sum() / num_items_in_batch


@pytest.mark.parametrize("assigned", [False, True])
def test_an_own_generalized_jsd_loss_combines_with_the_other_terms(zoo, tmp_path, assigned):
    class Own(GKDTrainer):
        generalized_jsd_loss = staticmethod(own_loss)

    options = {
        "trainer": EVAL,
        "ce_weight": 0.5,
        "distill_weight": 2.0,
        "hidden_weight": 0.1,
        "gradient_accumulation_steps": 2,
    }
    own, built_in = (
        gkd(zoo, tmp_path, kind=GKDTrainer if assigned else Own, **options),
        gkd(zoo, tmp_path, divergence="tvd", **options),
    )
    own.generalized_jsd_loss = own_loss if assigned else own.generalized_jsd_loss
    results = [(t.train().training_loss, t.evaluate()["eval_loss"], weights(t.model)) for t in (own, built_in)]
    assert_close(*results, rtol=1e-5, atol=1e-5)
    own.generalized_jsd_loss = lambda **arguments: own_loss(**arguments) * math.nan
    with pytest.raises(FloatingPointError):
        own.train()


@pytest.mark.parametrize("lmbda", [0.0, 0.5, 1.0])
def test_a_collators_own_keys_reach_compute_loss_with_their_rows(zoo, tmp_path, lmbda):
    tokenizer, seen = tiny.tokenizer(), []

    def collator(items):
        numbers = torch.tensor([item["number"] for item in items])
        own = {"weight": numbers / 2, "pixel_values": numbers[:, None, None].expand(-1, 3, 3).float(), "task": "sums"}
        return AlignmentCollator(tokenizer)(items) | own

    class Reads(GKDTrainer):
        def compute_loss(self, model, inputs, **options):
            assert inputs["task"] == "sums" and torch.equal(inputs["pixel_values"][:, 0, 0], 2 * inputs["weight"])
            seen.extend(
                zip((2 * inputs.pop("weight")).int().tolist(), tokenizer.batch_decode(inputs["input_ids"]), strict=True)
            )
            return super().compute_loss(model, {**inputs}, **options)

    data, options = chats(16).add_column("number", range(16)), {"lmbda": lmbda, "gradient_accumulation_steps": 4}
    options |= {"ce_weight": 0.5, "temperature": 0.0}
    trainer, plain = (
        gkd(zoo, tmp_path, data=data, kind=Reads, trainer={"data_collator": collator}, **options),
        gkd(zoo, tmp_path, data=data, **options),
    )
    trainer.train(), plain.train(), trainer.evaluate(data)
    assert sorted(number for number, _ in seen) == sorted([*range(16)] * 2)
    assert all(f"user\n{data[number]['messages'][0]['content']}<|im_end|>" in text for number, text in seen)
    assert_close(weights(trainer.model), weights(plain.model))


def test_images_from_a_collator_reach_a_model_that_takes_them(zoo, tmp_path):
    class Sees(type(tiny.model())):
        def forward(self, input_ids=None, pixel_values=None, **inputs):
            return super().forward(
                inputs_embeds=self.model.embed_tokens(input_ids) + (0 if pixel_values is None else pixel_values),
                **inputs,
            )

    def collator(items):
        return AlignmentCollator(tiny.tokenizer())(items) | {"pixel_values": torch.ones(len(items), 1, 16)}

    student, extra = Sees(tiny.config()), {"data_collator": collator, "processing_class": tiny.tokenizer()}
    trainer, batch = gkd(zoo, tmp_path, student, trainer=extra), collator(list(chats(4)))
    logits = student(batch["input_ids"], batch["pixel_values"]).logits, trainer.teacher_model(batch["input_ids"]).logits
    expected = reference.loss(*(each[:, :-1] for each in logits), batch["labels"][:, 1:])
    assert_close(trainer.compute_loss(student, batch), expected.float())
    with pytest.raises(ValueError, match="`pixel_values`, which sampling cannot see"):
        gkd(zoo, tmp_path, student, trainer=extra, lmbda=1.0).train()


def test_the_loaders_batches_read_as_padded_tensors(zoo, tmp_path):
    trainer = gkd(zoo, tmp_path, train_sampling_strategy="sequential", dataloader_num_workers=1)
    batch, expected = next(iter(trainer.get_train_dataloader())), trainer.data_collator(list(chats(4)))
    loss = trainer.compute_loss(trainer.model, batch)
    assert isinstance(batch, dict) and dict(**batch).keys() == dict(batch).keys() >= expected.keys()
    for each in (copy.copy(batch), batch.copy(), batch | {}, {key: value.to("cpu") for key, value in batch.items()}):
        assert_close({key: each[key] for key in expected}, expected)
        assert_close(trainer.compute_loss(trainer.model, each), loss)
    targets = (batch["labels"] != -100).sum()
    assert_close(trainer.compute_loss(trainer.model, batch, num_items_in_batch=2 * targets), loss / 2)


def test_another_trainers_options_are_refused_by_name(zoo, tmp_path, caplog):
    @dataclass
    class Mine(trl_gkd.GKDConfig):
        flavour: str = "plain"

    def build(config, **options):
        args = config(str(tmp_path), **tiny.SGD, **options)
        return GKDTrainer(str(zoo / "student"), str(zoo / "teacher"), args, train_dataset=chats(8))

    with pytest.raises(ValueError, match=r"\['use_uld_loss', 'log_completions_steps'\] of GOLDConfig"):
        build(GOLDConfig, use_uld_loss=True, log_completions_steps=5)
    assert build(Mine, flavour="mint").args.flavour == "mint" and "no effect" not in caplog.text
    build(GOLDConfig)
    assert "'max_completion_length'" in caplog.text


@pytest.mark.parametrize("packing", [False, True])
def test_sft_with_a_teacher_logs_trls_metrics(zoo, tmp_path, packing):
    options = tiny.SGD | {"router_aux_loss_coef": 0.5, "max_steps": 8, "packing": packing, "max_length": 96}
    options |= {"per_device_eval_batch_size": 8, "learning_rate": 0.02, "optim": "adamw_torch", "adam_epsilon": 1e-3}
    data = {"train_dataset": chats(4), "eval_dataset": chats(5), "processing_class": tiny.tokenizer()}
    theirs = trl.SFTTrainer(tiny.model("mixtral"), trl.SFTConfig(str(tmp_path), **options), **data)
    args = SFTConfig(str(tmp_path), distill_weight=0.0, **options)
    ours = SFTTrainer(tiny.model("mixtral"), args, teacher_model=str(zoo / "tied_teacher"), **data)
    for trainer in (theirs, ours):
        trainer.train(), trainer.evaluate()
    assert logged(theirs, "mean_token_accuracy")[-1] > 0.2
    for name in ("loss", "mean_token_accuracy", "num_tokens", "aux_loss", "entropy"):
        for key in (name, f"eval_{name}"):
            assert logged(ours, key) == pytest.approx(logged(theirs, key), rel=1e-4) != [], key


@pytest.mark.parametrize("kind", [PromptTuningConfig, PrefixTuningConfig])
def test_a_tuned_prompt_trains(zoo, tmp_path, kind):
    extra = EVAL | {"peft_config": kind(task_type="CAUSAL_LM", num_virtual_tokens=3)}
    extra["compute_metrics"] = lambda found: {"aligned": found.predictions.shape[:2] == found.label_ids.shape}
    trainer = gkd(zoo, tmp_path, trainer=extra, lmbda=1.0, temperature=0.0, activation_checkpointing=False)
    student, rows, collator = copy.deepcopy(trainer.model).eval(), trainer.train_dataset, trainer.data_collator
    prompts = [torch.tensor([ids]) for ids in rows["prompt_ids"]]
    new = [
        student.generate(input_ids=p, attention_mask=torch.ones_like(p), max_new_tokens=6)[0, p.shape[1] :]
        for p in prompts
    ]
    batch = AlignmentCollator(collator.tokenizer).from_completions(rows["prompt_ids"], [ids.tolist() for ids in new])
    ours = student(batch["input_ids"], batch["attention_mask"]).logits[:, -batch["labels"].shape[1] : -1]
    reference.loss(ours, trainer.teacher_model(batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:]).backward()
    trainer.args.per_device_train_batch_size = trainer._train_batch_size = 8
    trainer.train()
    assert_close(
        weights(trainer.model), {name: p - 0.5 * p.grad for name, p in student.named_parameters() if p.requires_grad}
    )
    assert trainer.evaluate()["eval_aligned"]


def test_one_eos_id_stays_a_number(zoo, tmp_path):
    trainer = gkd(zoo, tmp_path, lmbda=1.0)
    trainer.train(), trainer.save_model()
    for model in (trainer.model, AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert model.generation_config.eos_token_id == model.config.eos_token_id == 2
    assert model.config._attn_implementation == "sdpa"


def test_dropping_the_only_batch_is_named(zoo, tmp_path):
    with pytest.raises(ValueError, match="`dataloader_drop_last` drops all 3 rows.*batch of 4"):
        gkd(zoo, tmp_path, data=chats(3), dataloader_drop_last=True).train()


def test_a_sources_own_length_column_does_not_steer_the_sampler(zoo, tmp_path):
    data = chats(8).add_column("length", ["short", "long"] * 4)
    runs = [gkd(zoo, tmp_path, data=rows, train_sampling_strategy="group_by_length") for rows in (data, chats(8))]
    assert runs[0].train().training_loss == runs[1].train().training_loss
