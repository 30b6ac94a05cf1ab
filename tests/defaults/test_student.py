"""The saved student is the one that was meant."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import gkd_plus
from gkd_plus.core._compat import TrlGKDConfig
from tests import tiny
from tests.defaults.trainers import NAMES, build
from tests.tiny import logged


@pytest.mark.parametrize("kind", sorted({name.split()[0] for name in NAMES}))
def test_a_metric_has_its_own_direction_in_every_config(kind):
    def direction(name, **given):
        config = getattr(gkd_plus, f"{kind}Config")
        return config("out", **tiny.QUIET, metric_for_best_model=name, **given).greater_is_better

    lower = "loss eval_divergence cross_entropy sample_repetition teachers/a/divergence hidden_loss sample_wer"
    assert not any(map(direction, lower.split())) and direction("divergence", greater_is_better=True)
    assert all(map(direction, ["top1_agreement", "sample_token_f1", "sample_answer", "cosine_recall@5"]))


@pytest.mark.parametrize("config", [gkd_plus.GKDConfig, TrlGKDConfig])
def test_the_lowest_divergence_is_kept(zoo, tmp_path, config):
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "max_steps": 3}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "divergence", "save_total_limit": 1}
    args = config(str(tmp_path), **tiny.SGD | options, lmbda=0.0)
    data = {"train_dataset": tiny.chats(8), "eval_dataset": tiny.chats(2, seed=1)}
    trainer = gkd_plus.GKDTrainer(str(zoo / "student"), str(zoo / "teacher"), args, **data)
    trainer.train()
    curve = logged(trainer, "eval_divergence")
    assert trainer.evaluate()["eval_divergence"] == pytest.approx(min(curve)) and min(curve) < max(curve)


@pytest.mark.parametrize("name", ["GKD", "Distillation", "SFT", "SFT alone"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_base_student_with_lora_learns_its_end_of_turn_and_stops_there_when_loaded(zoo, tmp_path, name, tied):
    base, tokenizer = tiny.model(eos_token_id=4, tie_word_embeddings=tied), tiny.tokenizer()
    base.save_pretrained(tmp_path / "base"), tokenizer.save_pretrained(tmp_path / "base")
    trainer = build(name, zoo, tmp_path / "out", trainer={"model": str(tmp_path / "base"), "peft_config": tiny.lora()})
    trainer.train(), trainer.save_model()
    saved, end = AutoModelForCausalLM.from_pretrained(tmp_path / "out/merged"), tokenizer.eos_token_id
    assert end in saved.generation_config.eos_token_id
    assert not torch.equal(saved.lm_head.weight[end], base.lm_head.weight[end])


def test_an_adapter_for_plain_text_or_a_chat_model_stays_an_adapter_alone(zoo, tmp_path):
    tiny.model(eos_token_id=4).save_pretrained(tmp_path / "base"), tiny.tokenizer().save_pretrained(tmp_path / "base")
    for model, rows in (
        (tmp_path / "base", [{"text": "a cat"}]),
        (zoo / "student", [{"question": "a", "answer": "b"}]),
    ):
        trainer = build("SFT", zoo, tmp_path / "out", rows, {"model": str(model), "peft_config": tiny.lora()})
        trainer.save_model()
        assert all("lora_" in name for name in tiny.weights(trainer.model)) and not (tmp_path / "out/merged").exists()


def test_dropout_is_not_taken_for_drift(zoo, tmp_path):
    parts = {
        "peft_config": tiny.lora(lora_dropout=0.5),
        "reward_funcs": lambda completion_ids: list(map(sum, completion_ids)),
    }
    trainer = build(
        "Distillation",
        zoo,
        tmp_path,
        trainer=parts,
        num_iterations=2,
        num_generations=2,
        max_steps=2,
        learning_rate=0.0,
    )
    trainer.train()
    assert max(logged(trainer, "policy_drift")) < 1e-5


def test_the_best_step_is_kept_though_no_checkpoint_was_due(zoo, tmp_path):
    scores, seen = iter([0.1, 0.2, 0.9, 0.8]), []

    def score(prompts):
        seen.append(tiny.weights(trainer.model))
        return [next(scores)]

    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 2, "max_steps": 4}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "sample_score", "eval_metrics": [score]}
    trainer = build("GKD", zoo, tmp_path, trainer={"eval_dataset": tiny.chats(1, seed=1)}, **options)
    torch.testing.assert_close(tiny.trained(trainer), seen[2], rtol=0, atol=0)
