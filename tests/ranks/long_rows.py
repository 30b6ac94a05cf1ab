"""Rows that are split over the ranks. One process, which they are compared with, runs them whole."""

from contextlib import nullcontext

from datasets import Dataset

from gkd_plus.core.distributed import world_size
from tests import tiny
from tests.cuda_path import cuda_path
from tests.ranks.setting import outcome

SHAPE = {"width": 32, "num_attention_heads": 4, "head_dim": 8}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = {"num_key_value_heads": 4, "head_dim": 4, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
MODELS = {
    "four_heads": ("llama", {"num_key_value_heads": 2}),
    "eight_heads": ("llama", {"seed": 1, "width": 64, "num_attention_heads": 8, "num_key_value_heads": 4}),
    "sinks": ("gpt_oss", {"seed": 2, "sliding_window": 5, **EXPERTS}),
    "windows": ("gemma3_text", {"seed": 3, "sliding_window": 5}),
    "latent": ("deepseek_v3", {"seed": 4, "kv_lora_rank": 8, "q_lora_rank": 8, **LATENT}),
}


def save_models(folder):
    for name, (kind, options) in MODELS.items():
        tiny.model(kind, **SHAPE | options).save_pretrained(folder / name)
        tiny.tokenizer().save_pretrained(folder / name)


def split(at, student="four_heads", teacher="eight_heads", ranks=None, **options):
    return at.gkd(student, teacher, sequence_parallel_size=min(ranks or 4, world_size()), **options)


def split_rows_off_policy(at):
    """The last step has one row, and most micro-batches a number of tokens that the ranks do not divide."""
    trainer = split(at, ce_weight=0.3, hidden_weight=0.5, gradient_accumulation_steps=3, teacher_sharding="shard")
    lengths = []
    trainer.model.model.norm.register_forward_hook(lambda norm, args, out: lengths.append(out.shape[1] * norm.training))
    result = outcome(trainer)
    longest = sorted(len(row["input_ids"]) for row in trainer.train_dataset)[-4 // world_size() :]
    assert 0 < max(lengths) <= sum(longest) / world_size() + 1  # A rank runs its share of one micro-batch.
    return result | {"tokens": trainer.tokens_trained_on, "cross_entropy": tiny.logged(trainer, "cross_entropy")}


def split_rows_on_policy_in_pairs(at):
    """With LoRA and one head for keys, which Ulysses repeats. Four ranks form two groups."""
    options = {"lmbda": 1.0, "temperature": 0.0, "micro_batch_tokens": 40, "teacher_sharding": "shard"}
    with cuda_path() if world_size() > 1 else nullcontext():
        return outcome(split(at, "windows", "sinks", ranks=2, trainer=at.lora(), **options))


def split_rows_with_sinks_and_latent_attention(at):
    return outcome(split(at, "sinks", "latent", max_steps=2, micro_batch_tokens="auto"), evaluate=False)


def split_rows_of_routed_and_prompted_teachers(at):
    own = {"id": "own", "kind": "base", "system_prompt": "red cat"}
    teachers = [{"id": "big", "model": str(at.zoo / "eight_heads")}, own]
    data = Dataset.from_list([row | {"teacher_id": ("big", "own")[i % 3 == 0]} for i, row in enumerate(tiny.chats(7))])
    options = {"teachers": teachers, "distillation_mode": "topk_logits", "loss_top_k": 5}
    return outcome(
        split(at, teacher=None, data=data, trainer=at.lora() | {"eval_dataset": None}, **options), evaluate=False
    )


def split_rows_of_a_mean_of_teachers(at):
    teachers = [{"model": str(at.zoo / name), "weight": 0.5} for name in ("eight_heads", "windows")]
    return outcome(split(at, teacher=None, teachers=teachers, max_steps=2), evaluate=False)


SPLIT = [
    split_rows_off_policy,
    split_rows_on_policy_in_pairs,
    split_rows_with_sinks_and_latent_attention,
    split_rows_of_routed_and_prompted_teachers,
    split_rows_of_a_mean_of_teachers,
]
