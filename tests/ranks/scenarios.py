"""What the ranks run. Each scenario keeps the global batch fixed, so one process must get the same result."""

import gc
import math
from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    DataCollatorForSeq2Seq,
    GenerationConfig,
    TrainerCallback,
)

import gkd_plus
from gkd_plus.cli import main as cli
from gkd_plus.core.distributed import full_tensor, gathered, is_sharded, rank, reshard, world_size
from gkd_plus.models.projections import PREFIX
from tests import tiny, watch
from tests.ranks.ahead import a_sharded_teacher_is_gathered_once_a_step
from tests.ranks.fast_paths import (
    a_fast_path_that_fails_on_one_rank_is_dropped_by_all,
    a_hybrid_and_a_model_that_fails_its_probe,
    auto_is_alike_on_all_ranks,
    the_cuda_path_by_tokens,
)
from tests.ranks.freed import the_weights_that_fsdp_replaces_are_freed
from tests.ranks.images import images_while_sampling_sharded, images_with_a_trained_tower, images_with_lora
from tests.ranks.long_rows import SPLIT, split_rows_off_policy, split_rows_on_policy_in_pairs
from tests.ranks.rollouts import (
    a_cold_start_and_then_a_reward_threshold,
    a_rollout_resumes_and_a_failing_reward_ends_every_rank,
    rewarded_and_reused,
    tools_with_different_numbers_of_turns,
)
from tests.ranks.setting import Setting, held_share, outcome, same_start
from tests.ranks.sharded import every_architecture, quantized_experts_are_sharded, teachers_whose_weights_are_converted
from tests.ranks.stops import stops_on_one_rank
from tests.server import serving
from tests.tiny import chats, logged, weights


def full_untied(at):
    def fingerprint(found):
        assert len(found.label_ids) == 5
        weighted = (found.predictions * (found.label_ids != -100)).sum(1) * range(1, 6)
        return {"fingerprint": weighted.sum()}

    metrics = {"compute_metrics": fingerprint, "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}
    # One process takes each step's 8 rows at once. The last step has 5, so one rank gets none in its second batch.
    split = {"rows": 8} if world_size() == 1 else {"rows": 4, "gradient_accumulation_steps": 2}
    trainer = at.gkd(trainer=metrics, ce_weight=0.5, **split)
    result = outcome(trainer)
    sharded = at.layout in ("zero3", "fsdp2")
    for model in (trainer.model, trainer.teacher_model):
        assert is_sharded(model) == sharded
        assert held_share(model) == pytest.approx(1 / world_size() if sharded else 1, abs=0.02)
    return result


def full_tied_with_hidden_states(at):
    return outcome(at.gkd("tied", "tied_teacher", hidden_weight=0.1, hidden_normalize=True, max_grad_norm=0.1))


def lora_tied_with_offloaded_teacher(at):
    options = {"teacher_sharding": "shard", "teacher_offload": True, "activation_checkpointing": False}
    from_local, moved = DTensor.from_local, []

    def watched(local, *args, **kwargs):
        moved.extend([] if local.is_meta else [local])
        return from_local(local, *args, **kwargs)

    with patch.object(DTensor, "from_local", watched):
        trainer = at.gkd("tied", trainer=at.lora(), gradient_accumulation_steps=3, **options)
    assert not moved  # `from_local` moves a tensor to its mesh's device. On a GPU, FSDP's mesh would be the GPU's.
    return outcome(trainer)


def lora_untied_on_policy(at):
    options = {"lmbda": 0.5, "temperature": 0.0, "eval_generate": True, "gradient_accumulation_steps": 2}
    return outcome(at.gkd(trainer=at.lora(modules_to_save=["lm_head"]), teacher_sharding="replicate", **options))


def lora_with_a_trained_copy_of_a_tied_head(at):
    options = {"lmbda": 0.5, "beta": 0.0, "temperature": 0.0, "gradient_accumulation_steps": 2}
    return outcome(at.gkd("tied", trainer=at.lora(modules_to_save=["lm_head"]), **options))


def qlora_with_a_device_map(at):
    """As `gkd_qlora.yaml` loads the student on a GPU."""
    kwargs = {"quantization_config": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, "device_map": {"": "cpu"}}
    options = {"lmbda": 0.5, "temperature": 0.0, "gradient_accumulation_steps": 2, "model_init_kwargs": kwargs}
    return outcome(at.gkd(trainer=at.lora(), **options))


def sampling_while_sharded(at):
    options = {"lmbda": 0.5, "seq_kd": True, "temperature": 0.0, "ds3_gather_for_generation": False}
    trainer = at.gkd(teacher_sharding="shard", generation_batch_size=3, gradient_accumulation_steps=2, **options)
    shares = [held_share(trainer.teacher_model)]
    for layer in trainer.teacher_model.model.layers:
        layer.mlp.register_forward_hook(lambda *_: shares.append(held_share(trainer.teacher_model)))
    result = outcome(trainer)
    assert shares[0] == pytest.approx(1 / world_size(), abs=0.02)
    assert len(shares) > 20 and (world_size() == 1 or max(shares) < 1 / world_size() + 0.35)  # Its head and one layer.
    assert 0 < sum(logged(trainer, "share/teacher")) < 2
    return result


def compiled_layers(at):
    options = {"torch_compile_backend": "eager"} if world_size() > 1 else {}
    options |= {"lmbda": 0.5, "temperature": 0.0, "teacher_sharding": "shard", "gradient_accumulation_steps": 2}
    return outcome(at.gkd(trainer=at.lora(), **options))


def live_bytes():
    """Of the storages that Python can reach, or has not collected yet."""
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
    return sum(
        {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors if not t.is_mkldnn}.values()
    )


def memory_is_flat_without_garbage_collection(at):
    sizes = []

    class Watch(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            sizes.append(live_bytes())

    trainer = at.gkd("teacher", "student", trainer={"callbacks": [Watch()]}, lmbda=1.0, max_steps=6)
    gc.collect()
    gc.disable()
    try:
        trainer.train()
    finally:
        gc.enable()
    assert sizes[-1] - sizes[1] < 4 * 32 * tiny.VOCAB, sizes  # Less than one head, which a single stale copy holds.
    return {}


def own_base_as_teacher(at):
    trainer = at.gkd(teacher="student", trainer=at.lora(), lmbda=0.5, seq_kd=True, temperature=0.0)
    assert not list(trainer.teacher_model.parameters())
    return outcome(trainer)


def loaded_teacher_and_lora_on_the_head(at):
    gkd_plus.GKDConfig(str(at.folder), **at.args())  # As in a script: from here on, ZeRO-3 shards whatever is loaded.
    teacher = AutoModelForCausalLM.from_pretrained(at.zoo / "teacher")
    return outcome(at.gkd(teacher=teacher, trainer=at.lora(target_modules=["v_proj", "lm_head"]), max_steps=2))


def stream(at):
    data = {"data": chats(9).to_iterable_dataset(4), "trainer": {"eval_dataset": chats(5).to_iterable_dataset(2)}}
    return outcome(at.gkd(**data, max_steps=3, gradient_accumulation_steps=2, lmbda=0.5, temperature=0.0))


def rank_without_supervision(at):
    rows = [{"input_ids": [5, 6, 7 + i], "labels": [-100, -100, 7 + i if i < 2 else -100]} for i in range(8)]
    extra = {"data_collator": gkd_plus.AlignmentCollator(tiny.tokenizer())}
    return outcome(at.gkd(data=Dataset.from_list(rows), trainer=extra, train_sampling_strategy="sequential"))


def packed_sft(at):
    args = gkd_plus.SFTConfig(str(at.folder), **at.args(packing=True, max_length=48))
    names = {"model": str(at.zoo / "student"), "teacher_model": str(at.zoo / "teacher")}
    return outcome(gkd_plus.SFTTrainer(args=args, train_dataset=chats(17), eval_dataset=chats(9), **names))


def cached_teacher(at):
    recipe = {"model_name_or_path": at.zoo / "student", "teacher_model_name_or_path": at.zoo / "teacher"}
    recipe |= {"teacher_cache_dir": at.folder / "cache", "output_dir": at.folder, "dataset_name": at.folder / "data"}
    recipe |= {"lmbda": 0, "teacher_sharding": "shard", "report_to": "none", "use_cpu": True, "bf16": False}
    if rank() == 0:
        chats(600).save_to_disk(at.folder / "data")
    gathered([])
    cli.run(["cache", *(f"--{key}={value}" for key, value in recipe.items())])
    extra = {"eval_dataset": chats(5)}
    options = {"teacher_cache_dir": str(at.folder / "cache"), "max_steps": 2}
    assert_quiet(at.gkd(data=chats(600), trainer=extra, gradient_accumulation_steps=3, **options))
    return outcome(at.gkd(data=chats(600), trainer=extra, **options))


def seq2seq(at, name="t5", extra=None, **options):
    tokenizer = tiny.tokenizer(template=None, wrap="$A <|im_end|>")
    data = [Dataset.from_list([dict(tokenizer(q, text_target=a)) for q, a in tiny.pairs(n)]) for n in (13, 5)]
    options |= {"lmbda": 0.5, "temperature": 0.0, "max_new_tokens": 6, "predict_with_generate": True, "seed": 1}
    args = gkd_plus.Seq2SeqGKDConfig(str(at.folder), **at.args(ce_weight=0.5, **options))
    models = {"model": str(at.zoo / name), "teacher_model": str(at.zoo / f"{name}_teacher")}
    collator = DataCollatorForSeq2Seq(tokenizer)
    trainer = gkd_plus.Seq2SeqGKDTrainer(
        args=args, data_collator=collator, train_dataset=data[0], eval_dataset=data[1], **models, **extra or {}
    )
    trainer.generation_config.eos_token_id = list(range(2, tiny.VOCAB, 4))
    result = outcome(trainer)
    found = trainer.predict(data[1])
    assert tokenizer.batch_decode(found.label_ids, skip_special_tokens=True) == [a for _, a in tiny.pairs(5)]
    return result | {"predictions": torch.tensor(found.predictions), "labels": torch.tensor(found.label_ids)}


def t5_with_hidden_states(at):
    return seq2seq(at, hidden_weight=0.1, hidden_loss="cosine", gradient_accumulation_steps=2)


def bart_lora_sampling_while_sharded(at):
    lora = at.lora(task_type="SEQ_2_SEQ_LM")
    return seq2seq(
        at, "bart", lora, seq_kd=True, ds3_gather_for_generation=False, teacher_sharding="shard", learning_rate=0.05
    )


def fp16_t5_teacher_keeps_its_fp32_layers(at):
    plain = AutoModelForSeq2SeqLM.from_pretrained(at.zoo / "t5_teacher", dtype=torch.half)
    assert {p.dtype for p in plain.parameters()} == {torch.half, torch.float}
    data = Dataset.from_list([{"prompt": q, "completion": a} for q, a in tiny.pairs(4)])
    for offload in (False, True):
        options = {"teacher_sharding": "shard", "teacher_model_init_kwargs": {"dtype": "float16"}, "lmbda": 0.0}
        args = gkd_plus.Seq2SeqGKDConfig(
            str(at.folder), **at.args(teacher_offload=offload and world_size() > 1, **options)
        )
        trainer = gkd_plus.Seq2SeqGKDTrainer(
            str(at.zoo / "t5"), args, train_dataset=data, teacher_model=str(at.zoo / "t5_teacher")
        )
        assert math.isfinite(trainer.train().training_loss)
        loaded = {name: full_tensor(p) for name, p in trainer.teacher_model.named_parameters()}
        assert_close(loaded, dict(plain.named_parameters()), rtol=0, atol=0)
    return {}


def bad_row_ends_every_rank(at):
    collator = gkd_plus.AlignmentCollator(tiny.tokenizer())
    rows = [{"text": "a cat"}] * 7 + [{"text": None, "other": "dog"}]
    trainer = at.gkd(
        data=Dataset.from_list([{"other": None} | r for r in rows]), trainer={"data_collator": collator}, lmbda=1.0
    )
    with pytest.raises((ValueError, RuntimeError), match="match no known format"):
        trainer.train()
    return {}


def non_finite_loss_ends_every_rank(at):
    trainer = at.gkd()
    same_start(trainer.model)
    before = weights(trainer.model)
    if rank() == world_size() - 1:
        trainer.teacher_model.model.norm.register_forward_hook(lambda module, args, out: out * math.nan)
    with pytest.raises(FloatingPointError, match=f"step 1 on rank {world_size() - 1}\\."):
        trainer.train()
    reshard(trainer.model)
    assert_close(weights(trainer.model), before, rtol=0, atol=0)
    return {}


def resume(at, build):
    """Stop as a kill would, with the third checkpoint half written, and resume from the second."""
    options = {"lmbda": 0.5, "max_steps": 6, "save_strategy": "steps", "save_steps": 1, "optim": "adamw_torch"}
    options |= {"learning_rate": 0.01, "disable_dropout": False, "hidden_weight": 0.1, "save_merged_model": True}
    whole = build(**options, output="whole")
    whole.train()
    broken = build(**options, output="broken")
    save = broken._save_optimizer_and_scheduler

    def die_at_third(folder):
        if folder.endswith("-3"):
            raise KeyboardInterrupt
        save(folder)

    broken._save_optimizer_and_scheduler = die_at_third
    with pytest.raises(KeyboardInterrupt):
        broken.train()
    resumed = build(**options, output="broken")
    resumed.train(resume_from_checkpoint=True)
    assert (at.folder / "broken" / "unfinished-checkpoint-3").is_dir()
    assert set(logged(resumed, "share/student")[2:]) == {0, 1}
    assert any(name.startswith(PREFIX) for name in weights(resumed.model))
    assert_close(weights(resumed.model), weights(whole.model), rtol=0, atol=0)
    resumed.save_model(str(at.folder / "final"))
    with torch.no_grad():
        return {"logits": resumed.model.eval()(**probe(resumed.model)).logits}


def probe(model):
    ids = torch.tensor([[5, 6, 7]])
    return {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})


def resume_full(at):
    return resume(at, lambda output, **options: Setting(at.zoo, at.folder / output, at.layout).gkd("tied", **options))


def resume_lora(at):
    def build(output, **options):
        return Setting(at.zoo, at.folder / output, at.layout).gkd(trainer=at.lora(lora_dropout=0.1), **options)

    return resume(at, build)


def resume_t5(at):
    def build(output, **options):
        args = gkd_plus.Seq2SeqGKDConfig(str(at.folder / output), **at.args(max_new_tokens=4, **options))
        data = Dataset.from_list([{"prompt": q, "completion": a} for q, a in tiny.pairs(13)])
        return gkd_plus.Seq2SeqGKDTrainer(
            str(at.zoo / "t5"), args, train_dataset=data, teacher_model=str(at.zoo / "t5_teacher")
        )

    return resume(at, build)


def micro_batches_neither_read_nor_talk(at):
    options = {"lmbda": 0.5, "temperature": 0.0, "ce_weight": 0.5, "hidden_weight": 0.1, "teacher_sharding": "shard"}
    for layout in ({}, {"padding_free": False}):
        assert_quiet(at.gkd(data=chats(24), gradient_accumulation_steps=3, **options, **layout))
    return {}


def assert_quiet(trainer):
    watcher, step, found = watch.ReadsAndCollectives(), trainer.training_step, []

    def watched(*args):
        with watcher:
            loss = step(*args)
        found.append(watcher.take())
        return loss

    trainer.training_step = watched
    trainer.train()
    # The first micro-batch of all checks the two heads.
    closing = ["all_reduce", "tolist"] if world_size() > 1 else ["tolist"]
    assert found[1:] == [[], closing, [], [], closing], found


def logits_never_exceed_one_block(at):
    block, vocab = 40, tiny.VOCAB  # Both models are narrower than that, so no weight is as large.
    rows = [{"input_ids": [5 + (i * j) % 200 for j in range(100 + 20 * i)]} for i in range(4)]
    for student, extra in (("student", {}), ("tied", at.lora())):
        trainer = at.gkd(student, "tied_teacher", Dataset.from_list(rows), extra, ce_weight=0.5, max_steps=1)
        with patch("gkd_plus.losses.single_pass._CPU_BLOCK_BYTES", block * vocab * 8), watch.Logits(vocab) as logits:
            trainer.train()
            trainer.evaluate(Dataset.from_list(rows))
        assert block / 2 < logits.most_tokens <= block, logits.most_tokens
    return {}


def a_subclass_with_its_own_loss_and_keys(at):
    class Own(gkd_plus.GKDTrainer):
        @staticmethod
        def generalized_jsd_loss(**arguments):
            return 2 * gkd_plus.GKDTrainer.generalized_jsd_loss(**arguments)

        def compute_loss(self, model, inputs, **options):
            inputs = {key: value.to("cpu") for key, value in inputs.items()}
            inputs["labels"] = inputs["labels"].masked_fill(
                inputs["muted"][:, None] & (inputs["labels"] % 2 == 0), -100
            )
            return super().compute_loss(model, inputs, **options)

    def collator(rows):
        muted = torch.tensor([len(row["messages"][0]["content"]) % 2 == 0 for row in rows])
        return gkd_plus.AlignmentCollator(tiny.tokenizer())(rows) | {"muted": muted}

    options = {"lmbda": 0.5, "temperature": 0.0, "ce_weight": 0.5, "gradient_accumulation_steps": 2}
    return outcome(at.gkd(trainer={"data_collator": collator}, kind=Own, **options))


def a_term_whose_logs_differ_between_ranks(at):
    class CountsRows:
        needs = reads = frozenset()

        def count(self, rows):
            return 1

        def __call__(self, student, teacher, packed, count):
            real = [row for row in packed.rows if row.source != "filler"]
            return torch.zeros(()), {f"length of {row.columns['messages']}": (len(row.input_ids), 1) for row in real}

    trainer = at.gkd(data=chats(5), gradient_accumulation_steps=2)
    trainer.distillation_step.terms.append(CountsRows())
    trainer.train()
    result = {key: value for key, value in trainer.state.log_history[0].items() if key.startswith(("length", "div"))}
    assert len(result) == 6
    return result


def with_teachers(data, ids):
    """In pairs, so that a rank's micro-batch often has no row for a teacher that another rank uses."""
    extra = [{"teacher_id": ids[i // 2 % len(ids)], "privileged_context": "red " * i + "cat"} for i in range(len(data))]
    return Dataset.from_list([row | more for row, more in zip(data, extra, strict=True)])


def every_kind_of_teacher_at_once(at):
    """A sharded one, both kinds of server, and the student's average and live weights, all with their own prompt."""
    with serving(at.zoo / "wide_teacher", "pooling") as exact, serving(at.zoo / "tied", "vllm") as top:
        named = {"sharded": "teacher", "exact": "wide_teacher", "top": "tied"}
        options = {"teacher_model_server_url": {"exact": exact.url, "top": top.url}, "loss_top_k": 8}
        options |= {"teacher_model_kind": {"average": "ema", "live": "live"}, "teacher_update_rate": 0.5}
        options |= {"teacher_system_prompt": "the river", "use_privileged_context": True, "teacher_sharding": "shard"}
        options |= {"lmbda": 0.5, "temperature": 0.0, "train_sampling_strategy": "sequential", "learning_rate": 0.05}
        ids = [*named, "average", "live"]
        extra = at.lora() | {"eval_dataset": with_teachers(chats(5, 1), ids[::-1])}
        teachers = {name: str(at.zoo / folder) for name, folder in named.items()}
        trainer = at.gkd(teacher=teachers, data=with_teachers(chats(21), ids), trainer=extra, **options)
        return {key: value for key, value in outcome(trainer).items() if "bytes" not in key}


def routed_teachers_write_while_sharded(at):
    teachers, ids = {"deep": str(at.zoo / "teacher")}, ["deep", "average"]
    options = {"teacher_model_kind": {"average": "ema"}, "teacher_update_rate": 0.5, "teacher_system_prompt": "a cat"}
    options |= {"seq_kd": True, "temperature": 0.0, "teacher_sharding": "shard", "learning_rate": 0.05}
    extra = {"eval_dataset": with_teachers(chats(5, 1), ids)}
    data = with_teachers(chats(9), ids)
    return outcome(at.gkd("tied", teachers, data, extra, train_sampling_strategy="sequential", **options))


def a_mean_and_hidden_states_of_routed_teachers(at):
    """With a source for each prompt's rows, which lie on several ranks."""
    mean = [{"model": str(at.zoo / "teacher"), "weight": 2}, {"kind": "ema", "weight": 1}]
    teachers = [{"id": "mean", "teachers": mean}, {"id": "wide", "model": str(at.zoo / "wide_teacher")}]
    options = {"teachers": teachers, "teacher_sharding": "shard", "hidden_weight": 0.3, "learning_rate": 0.05}
    options |= {"lmbda": 0.5, "num_generations": 2, "temperature": 0.0, "train_sampling_strategy": "sequential"}
    extra = {"eval_dataset": with_teachers(chats(5, 1), ["mean", "wide"])}
    return outcome(at.gkd("tied", None, with_teachers(chats(9), ["mean", "mean", "wide"]), extra, **options))


def a_sharded_teacher_with_another_tokenizer(at):
    """Beside one with the student's. Both write too, and one rank's micro-batch often has no row for one of them."""
    teachers = {"other": str(at.zoo / "other_family"), "same": str(at.zoo / "teacher")}
    options = {"align_tokenizers": True, "teacher_sharding": "shard", "lmbda": 0.5, "seq_kd": True, "temperature": 0.0}
    options |= {"gradient_accumulation_steps": 2, "train_sampling_strategy": "sequential", "learning_rate": 0.2}
    extra = {"eval_dataset": with_teachers(chats(5, 1), list(teachers))}
    return outcome(at.gkd("tied", teachers, with_teachers(chats(9), list(teachers)), extra, **options))


def a_server_that_stays_away_ends_every_rank_with_a_checkpoint(at):
    """Only the last rank loses its server. The other teacher is the average, which the checkpoint must hold."""
    with serving(at.zoo / "teacher", "pooling") as server:

        class Breaks(TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                if state.global_step == 2 and rank() == world_size() - 1:
                    server.fault = lambda body: 400

        def build(output, *callbacks):
            options = {"teacher_model_server_url": {"far": server.url}, "teacher_model_kind": {"own": "ema"}}
            options |= {"teacher_system_prompt": "a cat", "teacher_update_rate": 0.5, "gradient_accumulation_steps": 2}
            options |= {"lmbda": 0.5, "max_steps": 4, "optim": "adamw_torch", "learning_rate": 0.01}
            data, teachers = with_teachers(chats(16), ["far", "far", "far", "own"]), {"far": str(at.zoo / "teacher")}
            place = Setting(at.zoo, at.folder / output, at.layout)
            return place.gkd("tied", teachers, data, {"callbacks": list(callbacks), "eval_dataset": None}, **options)

        whole = build("whole")
        whole.train()
        with pytest.raises(ConnectionError, match="with 400.*saved in .*checkpoint-2"):
            build("stopped", Breaks()).train()
        server.fault = lambda body: None
        resumed = build("stopped")
        resumed.train(resume_from_checkpoint=True)
    assert_close(weights(resumed.model), weights(whole.model), rtol=0, atol=0)
    return {}


def completions_callback(at):
    trainer = at.gkd(max_steps=1, learning_rate=0.0)
    callback = gkd_plus.LogCompletionsCallback(trainer, GenerationConfig(max_new_tokens=3), num_prompts=1, freq=1)
    trainer.add_callback(callback)
    trainer.train()
    return {"text": [ord(character) for row in callback.table for character in row[2]]}


def quantization_aware_lora_from_its_own_base(at):
    options = {"quantization_aware": "int8", "teacher_model_kind": "base", "lmbda": 0.5, "temperature": 0.0}
    return outcome(
        at.gkd(teacher=None, trainer=at.lora(), max_steps=1, gradient_accumulation_steps=2, **options), False
    )


def embedding_pairs(at):
    """Two forward passes before one backward, with uneven numbers of hard negatives and a repeated answer."""
    rows = [{"question": q, "answer": a, "negatives": [q + a] * (i % 3)} for i, (q, a) in enumerate(tiny.pairs(8))]
    data = Dataset.from_list([row | {"answer": "a cat"} if i % 3 == 0 else row for i, row in enumerate(rows)])
    args = gkd_plus.EmbeddingConfig(str(at.folder), **at.args(learning_rate=0.02))
    trainer = gkd_plus.EmbeddingTrainer(
        str(at.zoo / "bert"), args, data, data, teacher_model=str(at.zoo / "bert_teacher")
    )
    result = outcome(trainer)
    return {key: result[key] for key in ("update", "loss", "eval_loss", "eval_cosine_recall@5", "eval_cosine_mrr@10")}


def embedding_from_a_reranker_and_from_sentences(at):
    reranker = tiny.save_head(at.folder / f"reranker-{rank()}", num_labels=1)
    pairs, results = [{"question": q, "answer": a} for q, a in tiny.pairs(8)], {}
    sentences = [{"text": " ".join(pair)} for pair in tiny.pairs(64)]
    for name, rows, teacher in (("reranker", pairs, reranker), ("sentences", sentences, str(at.zoo / "bert_teacher"))):
        args = gkd_plus.EmbeddingConfig(str(at.folder / name), **at.args(learning_rate=0.02, max_steps=2))
        trainer = gkd_plus.EmbeddingTrainer(str(at.zoo / "bert"), args, rows, teacher_model=teacher)
        results[name] = outcome(trainer, False)["update"]
    return {"update": torch.cat(list(results.values()))}


def classifier_with_some_labels(at):
    student, teacher = (tiny.save_head(at.folder / f"{seed}-{rank()}", seed=seed, labels="ab") for seed in (0, 1))
    rows = [{"text": q, "label": "a" if i % 3 else None} for i, (q, _) in enumerate(tiny.pairs(8))]
    options = at.args(learning_rate=0.02, hidden_weight=0.0, train_sampling_strategy="random")
    args = gkd_plus.ClassifierConfig(str(at.folder / "out"), **options)
    return outcome(gkd_plus.ClassifierTrainer(student, args, rows, teacher_model=teacher), False)


def adaptor_with_unused_parameters(at):
    torch.manual_seed(0)
    args = gkd_plus.AdaptorConfig(str(at.folder), **at.args(hidden_weight=1.0, gradient_accumulation_steps=2))
    data = torch.utils.data.TensorDataset(torch.randn(16, 4), torch.randint(3, (16,)))
    models = {"model": tiny.Classifier(5), "teacher_model": tiny.Classifier(9)}
    return outcome(
        gkd_plus.AdaptorTrainer(args=args, train_dataset=data, adaptor=tiny.Classifier.adaptor, **models), False
    )


SWEEPS = [every_architecture]
EQUAL = [
    full_untied,
    full_tied_with_hidden_states,
    lora_tied_with_offloaded_teacher,
    lora_untied_on_policy,
    lora_with_a_trained_copy_of_a_tied_head,
    sampling_while_sharded,
    the_cuda_path_by_tokens,
    auto_is_alike_on_all_ranks,
    a_hybrid_and_a_model_that_fails_its_probe,
    quantized_experts_are_sharded,
    a_fast_path_that_fails_on_one_rank_is_dropped_by_all,
    memory_is_flat_without_garbage_collection,
    own_base_as_teacher,
    loaded_teacher_and_lora_on_the_head,
    stream,
    rank_without_supervision,
    packed_sft,
    quantization_aware_lora_from_its_own_base,
    micro_batches_neither_read_nor_talk,
    logits_never_exceed_one_block,
    a_subclass_with_its_own_loss_and_keys,
    a_term_whose_logs_differ_between_ranks,
    completions_callback,
    bad_row_ends_every_rank,
    non_finite_loss_ends_every_rank,
]
SEQ2SEQ = [t5_with_hidden_states, bart_lora_sampling_while_sharded, resume_t5]
TEACHERS = [
    every_kind_of_teacher_at_once,
    routed_teachers_write_while_sharded,
    a_mean_and_hidden_states_of_routed_teachers,
    a_sharded_teacher_with_another_tokenizer,
    a_server_that_stays_away_ends_every_rank_with_a_checkpoint,
]
ROLLOUTS = [
    a_cold_start_and_then_a_reward_threshold,
    rewarded_and_reused,
    tools_with_different_numbers_of_turns,
    a_rollout_resumes_and_a_failing_reward_ends_every_rank,
]
IMAGES = [images_while_sampling_sharded, images_with_lora, images_with_a_trained_tower]
RESUMED = [resume_full, resume_lora]
LAUNCHES = {
    ("ddp", 2): [
        *EQUAL,
        cached_teacher,
        a_sharded_teacher_is_gathered_once_a_step,
        teachers_whose_weights_are_converted,
        compiled_layers,
        *TEACHERS,
        *ROLLOUTS,
        *IMAGES,
        *RESUMED,
        *SPLIT,
        *SEQ2SEQ,
        fp16_t5_teacher_keeps_its_fp32_layers,
        embedding_pairs,
        embedding_from_a_reranker_and_from_sentences,
        classifier_with_some_labels,
        adaptor_with_unused_parameters,
        stops_on_one_rank,
    ],
    ("ddp", 4): SPLIT,
    ("fsdp2", 4): SPLIT,
    ("zero2", 2): [*EQUAL, *RESUMED, *SPLIT],
    ("zero3", 2): [
        *EQUAL,
        qlora_with_a_device_map,
        *TEACHERS,
        *ROLLOUTS,
        *IMAGES,
        *RESUMED,
        *SPLIT,
        *SEQ2SEQ,
        stops_on_one_rank,
    ],
    ("fsdp2", 2): [
        *EQUAL,
        compiled_layers,
        the_weights_that_fsdp_replaces_are_freed,
        *TEACHERS,
        *ROLLOUTS,
        *IMAGES,
        *RESUMED,
        *SPLIT,
        stops_on_one_rank,
    ],
    ("zero3", 4): [full_untied, lora_untied_on_policy, sampling_while_sharded, non_finite_loss_ends_every_rank, *SPLIT],
}
# `make test` runs these under a layout that shards the student, and each other scenario under DDP alone.
QUICK = {
    ("zero3", 2): [
        full_untied,
        lora_untied_on_policy,
        sampling_while_sharded,
        the_cuda_path_by_tokens,
        auto_is_alike_on_all_ranks,
        loaded_teacher_and_lora_on_the_head,
        non_finite_loss_ends_every_rank,
        qlora_with_a_device_map,
        images_while_sampling_sharded,
        resume_full,
        split_rows_on_policy_in_pairs,
        a_hybrid_and_a_model_that_fails_its_probe,
        stops_on_one_rank,
    ],
    ("fsdp2", 2): [
        full_tied_with_hidden_states,
        lora_with_a_trained_copy_of_a_tied_head,
        own_base_as_teacher,
        memory_is_flat_without_garbage_collection,
        the_weights_that_fsdp_replaces_are_freed,
        routed_teachers_write_while_sharded,
        a_mean_and_hidden_states_of_routed_teachers,
        images_with_a_trained_tower,
        split_rows_off_policy,
    ],
}
_ELSEWHERE = [compiled_layers, *QUICK["zero3", 2], *QUICK["fsdp2", 2]]  # One process tests compiling.
QUICK["ddp", 2] = [each for each in LAUNCHES["ddp", 2] if each not in _ELSEWHERE]


def named(name):
    return globals().get(name) or next(each for group in LAUNCHES.values() for each in group if each.__name__ == name)
