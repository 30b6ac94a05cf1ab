"""An option does what it says on every path, and a logged number means what the manual says."""

import pytest
import torch
import trl

import gkd_plus
from gkd_plus import GKDTrainer
from tests import tiny
from tests.trainers.test_distillation import build


def test_generate_applies_no_filter_of_its_own(zoo, tmp_path):
    student, seen = tiny.model("lfm2", layer_types=["conv", "full_attention"], initializer_range=0.02), set()

    def note(completion_ids):
        seen.update(ids[0] for ids in completion_ids)
        return [0] * len(completion_ids)

    parts = {"processing_class": tiny.tokenizer(), "eval_dataset": [{"question": "cat", "answer": "a"}] * 200}
    options = {"temperature": 0.0, "eval_temperature": 1.0, "max_new_tokens": 1, "per_device_eval_batch_size": 200}
    tiny.gkd(zoo, tmp_path, student, trainer=parts, eval_metrics=[note], **options).evaluate()
    assert len(seen) > 50


def test_gkd_adds_the_router_loss(zoo, tmp_path):
    options = {"data": tiny.chats(1), "trainer": {"processing_class": tiny.tokenizer()}}
    losses = [
        tiny.gkd(zoo, tmp_path, tiny.model("mixtral"), router_aux_loss_coef=weight, **options).train().training_loss
        for weight in (0.5, 0.0)
    ]
    ids = tiny.tokenizer().apply_chat_template(tiny.chats(1)[0]["messages"], return_tensors="pt")["input_ids"]
    expected = 0.5 * tiny.model("mixtral")(ids, output_router_logits=True).aux_loss.item()
    assert losses[0] - losses[1] == pytest.approx(expected, rel=0.03)


def test_a_confident_local_teacher_has_its_true_tail(zoo, tmp_path):
    teacher = tiny.model(seed=1)
    teacher.lm_head.weight.data *= 30
    trainer = tiny.gkd(zoo, tmp_path, teacher=teacher, beta=1.0, distillation_mode="topk_logits", loss_top_k=20)
    row = trainer.train_dataset[0]
    ids, places = torch.tensor([row["input_ids"]]), torch.tensor(row["labels"][1:]) != -100
    q, p = (model(ids).logits[0, :-1][places].double().log_softmax(-1) for model in (trainer.model, teacher))
    top = p.topk(20).indices
    q, p = (torch.cat([x.gather(1, top), x.scatter(1, top, -torch.inf).logsumexp(-1, keepdim=True)], 1) for x in (q, p))
    expected = (q.exp() * (q - p)).sum(-1).mean().item()
    assert trainer.evaluate(tiny.chats(1))["eval_loss"] == pytest.approx(expected, rel=1e-4)


def test_rewards_do_not_change_the_evaluation_of_a_subclasss_loss(zoo, tmp_path):
    class Own(GKDTrainer):
        @staticmethod
        def generalized_jsd_loss(*args, **kwargs):
            return GKDTrainer.generalized_jsd_loss(*args, **kwargs)

    plain, rewarded = (
        tiny.gkd(zoo, tmp_path, teacher="tied_teacher", kind=Own, trainer=parts, lmbda=1.0, num_generations=2).evaluate(
            tiny.chats(2)
        )
        for parts in ({}, {"reward_funcs": "token_f1"})
    )
    assert rewarded["eval_loss"] == pytest.approx(plain["eval_loss"])


def test_a_subclass_gets_trls_tensors_and_the_last_steps_are_logged(zoo, tmp_path):
    def observed(library):
        trainer, rows = (
            build(library, zoo, tmp_path, {"max_steps": 1, "logging_steps": 2, "shuffle_dataset": False}),
            [],
        )
        compute_loss, keys = trainer.compute_loss, ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask")

        def own(model, inputs, *args, **kwargs):
            rows.extend(zip(*(inputs[key].tolist() for key in keys), strict=True))
            return compute_loss(model, inputs, *args, **kwargs)

        trainer.compute_loss = own
        trainer.train()
        return sorted(rows), [trainer.state.log_history[-1][name] for name in ("entropy", "completions/mean_length")]

    ours, theirs = observed(gkd_plus), observed(trl)
    assert ours[0] == theirs[0] and ours[1] == pytest.approx(theirs[1], rel=1e-4)


def test_the_entropy_is_of_one_temperature(zoo, tmp_path):
    def entropy(**parts):
        trainer = tiny.gkd(zoo, tmp_path, trainer=parts, lmbda=1.0, num_generations=2, temperature=0.3)
        trainer.train()
        return tiny.logged(trainer, "entropy")[0]

    assert entropy(reward_funcs="token_f1") == pytest.approx(entropy())
