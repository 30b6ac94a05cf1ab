"""The steps that fine-tune, before a run distils."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, TrainerCallback, TrainerState

import gkd_plus
from gkd_plus.config.sampling_options import GenerationOptions
from gkd_plus.wiring.cold_start import is_cold
from tests import tiny
from tests.tiny import logged, trained

OWN = "tests.trainers.test_every_option"
COLD = {"lmbda": 1.0, "cold_start": 0.5, "max_steps": 4, "learning_rate": 0.1}
QUESTIONS = [{"question": question} for question, _ in tiny.pairs(8)]


def length(completion_ids):
    return [len(ids) for ids in completion_ids]


class AfterStep(TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            self.action()


class OwnLoss(gkd_plus.GKDTrainer):
    @staticmethod
    def generalized_jsd_loss(student_logits, teacher_logits, **options):
        return (student_logits - teacher_logits).square().mean()


def fine_tuned(zoo, rows, steps):
    model = AutoModelForCausalLM.from_pretrained(zoo / "student")
    batch = gkd_plus.AlignmentCollator(tiny.tokenizer())(list(rows))
    optimizer = torch.optim.SGD(model.parameters(), COLD["learning_rate"])
    for _ in range(steps):
        model(**{name: batch[name] for name in ("input_ids", "attention_mask", "labels")}).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return tiny.weights(model)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lmbda": 0.0, "ce_weight": 0.3},
        {"reward_funcs": length, "reward_threshold": 2},
        {"distillation_mode": "sampled_token", "beta": 1.0, "temperature": 1.0},
        {"distillation_mode": "topk_logits"},
        {"num_iterations": 2},
        {"terms": [f"{OWN}:Pull"], "rollout": f"{OWN}:Shorter"},
        {"teacher_system_prompt": "a cat", "micro_batch_tokens": 32},
        {"teacher": "other_family", "align_tokenizers": True},
        {"kind": OwnLoss},
    ],
    ids=" ".join,
)
def test_whatever_comes_later_the_first_steps_are_plain_fine_tuning_without_the_teacher(zoo, tmp_path, options):
    rows, seen, calls = tiny.chats(4), [], []
    trainer = tiny.gkd(zoo, tmp_path, data=rows, **COLD | options)
    trainer.teacher_model.model.norm.register_forward_hook(lambda *_: calls.append(trainer.state.global_step))
    trainer.add_callback(AfterStep(2, lambda: seen.append(tiny.weights(trainer.model))))
    trainer.train()
    assert_close(seen[0], fine_tuned(zoo, rows, steps=2), atol=1e-5, rtol=1e-4)
    assert min(calls) == 2
    assert logged(trainer, "share/student") == [0, 0, *[options.get("lmbda", 1)] * 2]


def test_the_later_steps_are_those_of_a_run_without_it(zoo, tmp_path):
    by_hand = tiny.gkd(zoo, tmp_path, **COLD | {"lmbda": 0.0, "cold_start": 0.0, "ce_weight": 1.0})

    def distil():
        by_hand.lmbda, by_hand.args.distill_weight, by_hand.args.ce_weight = 1.0, 1.0, 0.0

    by_hand.args.distill_weight = 0.0
    by_hand.add_callback(AfterStep(2, distil))
    assert_close(trained(tiny.gkd(zoo, tmp_path, **COLD)), trained(by_hand))


@pytest.mark.parametrize(
    ("kind", "models", "length"),
    [
        ("GKD", ("student", "teacher"), "max_new_tokens"),
        ("Distillation", ("student", "teacher"), "max_completion_length"),
        ("Seq2SeqGKD", ("t5", "t5_teacher"), "max_new_tokens"),
    ],
)
def test_the_teacher_writes_for_rows_without_answers_only_if_it_is_asked_to(zoo, tmp_path, kind, models, length):
    def built(**options):
        args = getattr(gkd_plus, f"{kind}Config")(str(tmp_path), **tiny.SGD | COLD | {length: 4} | options)
        student, teacher = (str(zoo / name) for name in models)
        return getattr(gkd_plus, f"{kind}Trainer")(student, teacher_model=teacher, args=args, train_dataset=QUESTIONS)

    with pytest.raises(ValueError, match="no answer.*cold_start.*seq_kd=True"):
        built()
    trainer = built(seq_kd=True)
    trainer.train()
    assert logged(trainer, "share/teacher") == [1, 1, 0, 0] and len(logged(trainer, "divergence")) == 2


def test_an_evaluation_has_the_same_loss_in_every_step(zoo, tmp_path):
    """Otherwise the best checkpoint would be chosen between cross-entropies and divergences."""
    options = {"learning_rate": 0.0, "eval_strategy": "steps", "eval_steps": 1}
    trainer = tiny.gkd(zoo, tmp_path, trainer={"eval_dataset": tiny.chats(3, 1)}, **COLD | options)
    trainer.train()
    assert logged(trainer, "eval_loss") == pytest.approx([logged(trainer, "eval_divergence")[-1]] * 4)


@pytest.mark.parametrize("step", [1, 2, 3])
def test_a_run_resumes_exactly_within_it_at_its_end_and_after_it(zoo, tmp_path, step):
    options = COLD | {"seq_kd": True, "num_iterations": 2, "save_strategy": "steps", "save_steps": 1}
    whole = trained(tiny.gkd(zoo, tmp_path / "whole", data=QUESTIONS, **options))
    resumed = tiny.gkd(zoo, tmp_path / "resumed", data=QUESTIONS, **options)
    assert_close(trained(resumed, resume_from_checkpoint=str(tmp_path / f"whole/checkpoint-{step}")), whole)


def test_it_takes_its_share_in_whole_rollouts_and_never_the_whole_run():
    for percent in range(100):
        for steps, updates in ((1, 1), (7, 1), (50, 1), (50, 4)):
            options = GenerationOptions(cold_start=percent / 100, num_iterations=updates)
            cold = sum(is_cold(options, TrainerState(global_step=n, max_steps=steps)) for n in range(steps))
            assert cold == percent * steps // 100 // updates * updates < steps
