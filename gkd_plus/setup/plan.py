"""Everything about a run that is decided, and can be refused, before any weights load."""

import copy
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

from ..data.chat import PLAIN_TEMPLATE
from ..data.encoding import CausalEncoder, Encoder, Seq2SeqEncoder
from ..data.lengths import Budget, position_limit
from ..data.prepare import prepare_dataset
from ..distributed import main_first, note
from ..losses.features import layer_pairs
from ..models.shrink import depths
from ..teachers import cache_format
from ..teachers.cached import open_manifest
from ..teachers.compatibility import Compatibility, ModelInfo, check_pair, describe
from ..teachers.loading import inherited_attention, loading_kwargs, should_shard
from .launch import refuse_data_parallel, student_is_sharded, uses_fsdp


@dataclass
class Plan:
    args: Any
    student: ModelInfo
    student_kwargs: dict[str, Any]
    teacher_source: Any  # A name, a model or None.
    teacher: ModelInfo | None
    teacher_kwargs: dict[str, Any]
    shard_teacher: bool
    compatibility: Compatibility
    processing_class: Any
    formatting_func: Any = None

    @property
    def generates(self) -> bool:
        return self.teacher is not None and (getattr(self.args, "lmbda", 0) > 0 or getattr(self.args, "seq_kd", False))

    @property
    def positions(self) -> int | None:
        return position_limit(self.student.config, self.teacher and self.teacher.config)

    def encoder(self, training: bool) -> Encoder:
        args = self.args
        always_generates = self.generates and (args.lmbda == 1 or args.seq_kd)
        shared: dict[str, Any] = {
            "tokenizer": self.student.tokenizer,
            "columns": args.dataset_columns,
            "needs_answer": training and not always_generates,
            "vocab": self.compatibility.vocab,
            "student_only": self.compatibility.student_only,
        }
        if self.student.config.is_encoder_decoder:
            source, target = (_least(n, self.positions) for n in (args.max_prompt_length, args.max_target_length))
            return Seq2SeqEncoder(budget=Budget(prompt=source), max_target_length=target, **shared)
        new_tokens = args.max_new_tokens if self.generates or (args.eval_generate and not training) else 0
        budget = Budget(_least(args.max_length, self.positions), args.max_prompt_length, new_tokens)
        return CausalEncoder(budget=budget, text_field=args.dataset_text_field, loss_on=args.loss_on, **shared)

    def prepare(self, dataset: Any, split: str) -> Any:
        if dataset is None:
            return None
        if isinstance(dataset, dict):
            return {name: self.prepare(part, name) for name, part in dataset.items()}
        encoder = self.encoder(training=split == "train")
        return prepare_dataset(dataset, encoder, split, self.args.dataset_num_proc, self.formatting_func)


def _least(*limits: int | None) -> int | None:
    return min(filter(None, limits), default=None)


def make_plan(
    args: Any, model: Any, teacher: Any, processing_class: Any, seq2seq: bool = False, quiet: bool = False
) -> Plan:
    """Raises on every rank, or on none."""
    plan = main_first(lambda: _plan(args, model, teacher, processing_class, seq2seq))
    for message in () if quiet else plan.compatibility.notes:
        note(message)
    return plan


def _plan(args: Any, model: Any, teacher: Any, processing_class: Any, seq2seq: bool) -> Plan:
    if model is None:
        raise ValueError("There is no student. Pass `model`, or set `model_name_or_path` in the recipe.")
    teacher = args.teacher_model_name_or_path if teacher is None else teacher
    model, teacher = (str(x) if isinstance(x, Path) else x for x in (model, teacher))
    _refuse_unsupported(args, teacher, seq2seq)
    student_kwargs = loading_kwargs(args.model_init_kwargs, args.trust_remote_code)
    teacher_kwargs = loading_kwargs(args.teacher_model_init_kwargs, args.trust_remote_code)
    student = describe(model, student_kwargs, getattr(processing_class, "tokenizer", processing_class))
    if student.tokenizer is None:
        raise ValueError(f"Found no tokenizer for the student {student.name!r}. Pass one as `processing_class`.")
    if student.config.is_encoder_decoder != seq2seq:
        other = "GKDTrainer (`gkd-plus gkd`)" if seq2seq else "Seq2SeqGKDTrainer (`gkd-plus seq2seq`)"
        raise ValueError(f"The student is a {student.config.model_type} model. Train it with {other}.")
    processing_class = student.tokenizer if processing_class is None else processing_class
    if not seq2seq:
        _apply_tokenizer_options(student, args)

    info, shard = None, False
    if args.teacher_cache_dir:
        open_manifest(Path(args.teacher_cache_dir), teacher, teacher_kwargs)
        info = describe(
            str(Path(args.teacher_cache_dir, cache_format.DESCRIPTION)), {"trust_remote_code": args.trust_remote_code}
        )
    elif teacher is not None:
        info = describe(teacher, teacher_kwargs)
        if isinstance(teacher, str):
            teacher_kwargs |= inherited_attention(info, teacher_kwargs, student_kwargs)
        shard = should_shard(teacher, info, teacher_kwargs, args, student_is_sharded(args))
    compatibility = check_pair(student, info)
    if not seq2seq:
        _settle_chat_template(student, compatibility)
    if args.hidden_weight and info is not None:
        for stack, depth in depths(student.config).items():
            layer_pairs(depth, depths(info.config)[stack], layer_maps(args)[stack])
    return Plan(args, student, student_kwargs, teacher, info, teacher_kwargs, shard, compatibility, processing_class)


def layer_maps(args: Any) -> dict[str, Any]:
    return {"layers": args.hidden_layer_map, "encoder_layers": getattr(args, "encoder_hidden_layer_map", None)}


def _refuse_unsupported(args: Any, teacher: Any, seq2seq: bool) -> None:
    refuse_data_parallel(args)
    on_policy, cached = getattr(args, "lmbda", 0) > 0, bool(args.teacher_cache_dir)
    absent, loaded = teacher is None and not cached, teacher is not None and not isinstance(teacher, str)
    parallel = args.parallelism_config
    fsdp_version = (args.fsdp_plugin_args or {}).get("fsdp_version") or os.environ.get("FSDP_VERSION", 2)
    refusals = {
        "There is no teacher. Pass `teacher_model`, or set `teacher_model_name_or_path`.": absent
        and (not seq2seq or args.seq_kd or args.hidden_weight),
        "`teacher_model_init_kwargs` cannot apply to a teacher that is already loaded. Pass its name instead.": loaded
        and args.teacher_model_init_kwargs,
        "`teacher_cache_dir` replaces the teacher. Pass the teacher's name or nothing, not a loaded model.": loaded
        and cached,
        "The teacher cache holds only final hidden states of fixed completions. Set `lmbda=0` and `hidden_weight=0` "
        "and turn `eval_generate` off, or drop `teacher_cache_dir`.": cached
        and (on_policy or args.hidden_weight or getattr(args, "eval_generate", False)),
        "With only `ce_weight`, the student's samples have no loss. Set `lmbda=0` or a `distill_weight`.": on_policy
        and not (absent or args.distill_weight or args.hidden_weight),
        "`label_smoothing_factor` is not supported. Set it to 0.": args.label_smoothing_factor,
        "`train_sampling_strategy='batch_rebalance'` is not supported. Leave it out: each step's rows are already "
        "grouped by length.": args.train_sampling_strategy == "batch_rebalance",
        "Tensor, context and sequence parallelism are not supported. Use DDP, ZeRO or FSDP2.": parallel is not None
        and parallel.non_data_parallel_size > 1,
        "FSDP cannot wrap an encoder-decoder's shared embeddings. Use ZeRO-3 or DDP.": seq2seq and uses_fsdp(args),
        "FSDP1 is not supported. Set `fsdp_version: 2`.": int(fsdp_version) == 1 and uses_fsdp(args),
    }
    for message, applies in refusals.items():
        if applies:
            raise ValueError(message)


def _apply_tokenizer_options(student: ModelInfo, args: Any) -> None:
    """What TRL's SFTTrainer does to the tokenizer once it has loaded the model. The data need it sooner."""
    if args.eos_token and args.eos_token in student.tokenizer.get_vocab():
        student.tokenizer.eos_token = args.eos_token
    if (path := args.chat_template_path) is None:
        return
    if path.endswith((".jinja", ".j2")):
        student.tokenizer.chat_template = Path(path).read_text(encoding="utf-8")
        return
    # TRL resizes the model for the tokens that it adds itself, so these go into a copy.
    source, student.tokenizer = AutoTokenizer.from_pretrained(path), copy.deepcopy(student.tokenizer)
    student.tokenizer.add_tokens(list(source.added_tokens_decoder.values()))
    student.tokenizer.chat_template, student.tokenizer.eos_token = source.chat_template, source.eos_token
    student.config = copy.deepcopy(student.config)
    student.config.get_text_config().vocab_size = math.ceil(len(student.tokenizer) / 64) * 64


def _settle_chat_template(student: ModelInfo, compatibility: Compatibility) -> None:
    tokenizer = student.tokenizer
    if not tokenizer.chat_template:
        tokenizer.chat_template = PLAIN_TEMPLATE
        compatibility.notes.append("Neither model has a chat template. Conversations get a plain User/Assistant one.")
    elif (end := get_chat_template_end_of_turn_token_id(tokenizer)) not in (None, *student.own_stop_ids):
        if end not in compatibility.stop_ids:
            compatibility.stop_ids.append(end)
        compatibility.notes.append(
            f"Turns end with {tokenizer.decode([end])!r}, which is not one of the student's own stop tokens. A base "
            "model may never learn to write it, unless you use forward KL (`beta: 0`) and train its head (with LoRA, "
            "`lora_modules_to_save: [lm_head]`)."
        )
