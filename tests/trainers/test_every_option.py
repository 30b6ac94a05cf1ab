"""No option is ignored. Each one changes what a run does, or the run names it: in a refusal, or in one line."""

from dataclasses import fields

import pytest
import torch
import transformers
from datasets import Dataset

import gkd_plus
from gkd_plus.config.declaring import declared
from tests import agent, tiny

OWN = "tests.trainers.test_every_option"
OTHER_VALUES = {
    "divergence": "tvd", "beta": 0.2, "skew_alpha": 0.3, "distill_temperature": 2.0, "distill_weight": 0.5,
    "ce_weight": 0.7, "terms": [f"{OWN}:Pull"], "rollout": f"{OWN}:Shorter", "hidden_weight": 0.5,
    "hidden_loss": "cosine", "hidden_normalize": True, "hidden_layer_map": {0: 0}, "encoder_hidden_layer_map": {0: 0},
    "teacher_model_init_kwargs": {"dtype": "bfloat16"}, "teachers": [{"kind": "ema"}],
    "teacher_cache_dir": "absent", "teacher_server_timeout": 5.0, "teacher_model_kind": "ema",
    "teacher_update_rate": 0.5, "teacher_sync_steps": 2, "distillation_mode": "topk_logits", "loss_top_k": 3,
    "loss_add_tail": False, "processor_kwargs": {"size": 1}, "teacher_processor_kwargs": {"size": 1},
    "max_image_pixels": 5, "fetch_image_urls": True, "lora_vision_tower": True, "teacher_system_prompt": "the river",
    "use_privileged_context": True, "privileged_context_column": "other", "teacher_prompt_template": "cat {prompt}",
    "teacher_max_length": 9, "num_generations": 2, "num_iterations": 2, "distillation_is_clip": 3.0,
    "reward_funcs": ["token_f1"], "reward_weights": [2.0], "policy_weight": 2.0, "scale_rewards": "none",
    "reward_threshold": 1.0, "cold_start": 0.5,
    "epsilon": 0.1, "epsilon_high": 0.3, "tools": [agent.add], "environment_factory": agent.Counter,
    "max_tool_calling_iterations": 1, "lmbda": 0.01, "seq_kd": True, "temperature": 0.3, "top_p": 0.2, "top_k": 2,
    "min_p": 0.9, "repetition_penalty": 50.0, "max_new_tokens": 2, "max_completion_length": 2, "max_prompt_length": 3,
    "max_length": 14, "max_target_length": 2, "generation_batch_size": 1, "eval_generate": True,
    "eval_metrics": ["token_f1"], "eval_group_by": "messages",
    "eval_temperature": 1.0, "loss_on": "last_turn", "vllm_mode": "server",
    "vllm_model_impl": "transformers", "vllm_enable_sleep_mode": True, "vllm_structured_outputs_regex": "a+",
    "vllm_server_base_url": "http://localhost:1", "vllm_server_host": "localhost", "vllm_server_port": 1,
    "vllm_server_timeout": 1.0, "vllm_group_port": 1, "vllm_gpu_memory_utilization": 0.5, "vllm_max_model_length": 9,
    "vllm_tensor_parallel_size": 2, "model_init_kwargs": {"dtype": "bfloat16"}, "save_merged_model": True,
    "generation_kwargs": {"top_k": 1}, "num_completions_to_print": 1, "log_unique_prompts": True,
    "truncation_mode": "keep_end", "packing": True, "packing_strategy": "wrapped", "eval_packing": True,
    "assistant_only_loss": True, "loss_type": "dft", "generation_max_length": 3,
    "generation_num_beams": 2, "sortish_sampler": True, "source_language": "en", "target_language": "de",
}  # fmt: skip
# They change how the same result is reached, or need models, data or a server that this run lacks.
TESTED_IN = {
    "tests/trainers/test_micro_batches.py": "micro_batch_tokens",
    "tests/ranks": "teacher_sharding teacher_offload teacher_tokens_at_once ds3_gather_for_generation",
    "tests/ranks/long_rows.py": "sequence_parallel_size",
    "tests/generation": "fixed_shape_decoding use_vllm",
    "tests/teachers": "teacher_model_name_or_path teacher_model_server_url",
    "tests/alignment": "align_tokenizers",
    "tests/data": "dataset_columns",
    "tests/shipping": "quantization_aware",
    "tests/defaults": "completion_only_loss",
    "tests": """padding_free pad_to_multiple_of disable_dropout chat_template_kwargs chat_template_path eos_token
        trust_remote_code router_aux_loss_coef shuffle_dataset log_completions cache_implementation
        predict_with_generate generation_config""",
}
# TRL's own code reads them, whatever the step.
LEFT_TO_TRL = {"activation_offloading", "pad_token"}
TESTED_HERE = {"dataset_text_field", "dataset_num_proc", "dataset_kwargs", "teacher_model_revision"}
CONFIGS = ("GKD", "Distillation", "SFT", "Seq2SeqGKD")


class Pull:
    reads, needs = frozenset({gkd_plus.LOGITS}), frozenset()

    def count(self, rows):
        return gkd_plus.count_targets(rows)

    def __call__(self, student, teacher, packed, count):
        return student.logits.hidden.square().sum() / count, {}


class Shorter:
    def __init__(self, inner):
        self.inner = inner

    def rows(self, batches, step):
        return [rows[:1] for rows in self.inner.rows(batches, step)]


def options_of(kind):
    """All but those of `TrainingArguments`, which `Trainer` itself obeys."""
    config, inherited = (
        getattr(gkd_plus, f"{kind}Config"),
        {each.name for each in fields(transformers.TrainingArguments)},
    )
    return [each.name for each in fields(config) if each.init and each.name not in inherited]


def outcome(zoo, folder, kind, options):
    """The trained weights, and all that an evaluation logs."""
    if kind == "Seq2SeqGKD":
        models, rows = ("t5", "t5_teacher"), [{"prompt": q, "completion": a} for q, a in tiny.pairs(8)]
    else:
        turns = [tiny.chat(*pair, *other) for pair, other in zip(tiny.pairs(8), tiny.pairs(8, 1), strict=True)]
        models, rows = ("student", "tied_teacher"), [{"messages": each} for each in turns]
    usual = tiny.SGD | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "max_steps": 2}
    usual |= (
        {}
        if kind == "SFT"
        else {"lmbda": 0.5, "max_completion_length" if kind == "Distillation" else "max_new_tokens": 5}
    )
    args, rows = getattr(gkd_plus, f"{kind}Config")(str(folder), **usual | options), Dataset.from_list(rows)
    parts = {"teacher_model": str(zoo / models[1]), "train_dataset": rows, "eval_dataset": rows}
    trainer = getattr(gkd_plus, f"{kind}Trainer")(str(zoo / models[0]), args=args, **parts)
    weights = torch.cat([each.flatten().float() for each in tiny.trained(trainer).values()])
    return weights.tolist(), {
        name: x for name, x in trainer.evaluate().items() if not name.endswith(("time", "second"))
    }


@pytest.mark.parametrize("kind", [CONFIGS[0], *(pytest.param(each, marks=pytest.mark.slow) for each in CONFIGS[1:])])
def test_every_option_has_its_effect_or_is_named(zoo, tmp_path, kind, caplog):
    elsewhere = {name for names in TESTED_IN.values() for name in names.split()} | LEFT_TO_TRL | TESTED_HERE
    plain, ignored = outcome(zoo, tmp_path, kind, {}), []
    for name in sorted(set(options_of(kind)) - elsewhere):
        caplog.clear()
        try:
            is_obeyed = outcome(zoo, tmp_path, kind, {name: OTHER_VALUES[name]}) != plain or f"`{name}`" in caplog.text
        except ValueError:  # It is refused.
            is_obeyed = True
        ignored += [] if is_obeyed else [name]
    assert not ignored


def test_a_column_of_text_is_read_by_several_processes(zoo, tmp_path, monkeypatch):
    asked, plain = [], Dataset.map
    monkeypatch.setattr(Dataset, "map", lambda *x, **options: asked.append(options["num_proc"]) or plain(*x, **options))
    texts = [question for question, _ in tiny.pairs(4)]
    rows = Dataset.from_dict({"words": texts})
    trainer = tiny.gkd(zoo, tmp_path, data=rows, dataset_text_field="words", dataset_num_proc=2)
    assert tiny.tokenizer().batch_decode(list(trainer.train_dataset["input_ids"]), skip_special_tokens=True) == texts
    assert asked == [2]


def test_rows_are_left_as_they_are_on_request(zoo, tmp_path):
    rows = Dataset.from_dict({"input_ids": [[5, 6, 7]]})
    assert tiny.gkd(zoo, tmp_path, data=rows).train_dataset.column_names != ["input_ids"]
    args = gkd_plus.SFTConfig(str(tmp_path), **tiny.SGD, dataset_kwargs={"skip_prepare_dataset": True})
    assert gkd_plus.SFTTrainer(str(zoo / "student"), args, train_dataset=rows).train_dataset is rows


def test_the_teacher_is_loaded_at_its_revision(zoo, tmp_path):
    args = gkd_plus.DistillationConfig(str(tmp_path), **tiny.SGD, teacher_model_revision="second")
    models = {"model": str(zoo / "student"), "teacher_model": str(zoo / "tied")}
    plan = gkd_plus.DistillationTrainer(**models, args=args, train_dataset=tiny.chats(2)).distillation_parts.plan
    assert plan.sources[0].kwargs["revision"] == "second" and "revision" not in plan.student_kwargs


def test_the_options_that_are_left_to_other_tests_are_in_them():
    from tests.ranks.launch import ROOT

    for place, names in TESTED_IN.items():
        files = [path for path in [ROOT / place, *(ROOT / place).rglob("*.py")] if path.is_file()]
        text = "".join(path.read_text() for path in files if path.name != "test_every_option.py")
        assert not [name for name in names.split() if name not in text]


@pytest.mark.parametrize("kind", [*CONFIGS, "Embedding", "Adaptor", "Classifier"])
def test_a_resume_knows_what_to_make_of_every_option_of_ours(kind):
    config = getattr(gkd_plus, f"{kind}Config")
    ours = {
        name
        for each in config.__mro__
        if each.__module__.startswith("gkd_plus")
        for name in vars(each).get("__annotations__", ())
    }
    assert {each.name for each in fields(config) if each.init} & ours == {name for name, _ in declared(config)} & {
        each.name for each in fields(config) if each.init
    }
