"""How a run's rows become the student's tokens."""

from typing import Any

from ..data.encode.causal import CausalEncoder
from ..data.encode.encoder import Encoder
from ..data.encode.episodes import TemplateDefaults
from ..data.encode.lengths import Budget, least
from ..data.encode.seq2seq import Seq2SeqEncoder
from ..data.encode.sft import SftEncoder
from ..data.prepare import Rows, prepare_dataset
from ..models.loading.compatibility import ModelInfo
from ..vision.encoding import NoImages, VisionEncoder
from .options import checked_columns
from .plan import Plan


def encoder_of(plan: Plan, training: bool) -> Encoder:
    encoder = students_encoder(plan, training)
    encoder.checks = plan.teacher.row_checks(plan)
    if plan.student.takes_images and plan.student.image_inputs is None:
        encoder.checks = [NoImages(checked_columns(plan.args.dataset_columns)), *encoder.checks]
    return encoder


def template_defaults(plan: Plan, model: ModelInfo) -> TemplateDefaults:
    given: Any = plan.options.chat_template_kwargs
    return TemplateDefaults(model.template_kwargs | (given or {}), plan.toolbox.schemas if plan.toolbox else {})


def students_encoder(plan: Plan, training: bool) -> Encoder:
    """Without the teachers' checks."""
    args = plan.args
    always_generates = plan.generates and (args.seq_kd or (args.lmbda == 1 and not args.cold_start))
    shared: dict[str, Any] = {
        "tokenizer": plan.student.tokenizer,
        "columns": args.dataset_columns,
        "needs_answer": training and not always_generates,
        "always_samples": training and always_generates,
        "vocab": plan.compatibility.vocab,
        "student_only": plan.compatibility.student_only,
        "is_strict": not args.has_first_rules,
    }
    if plan.is_seq2seq:
        lengths = args.max_prompt_length, args.max_target_length
        source, target = (least(n, plan.positions) if n or args.has_first_rules else None for n in lengths)
        shared |= {"positions": plan.positions, "source_prefix": plan.student.source_prefix}
        return Seq2SeqEncoder(budget=Budget(prompt=source), max_target_length=target, **shared)
    options = plan.options
    new_tokens = options.max_new_tokens if plan.generates or (options.eval_generate and not training) else 0
    cuts = args.max_length is not None or args.has_first_rules
    shared["budget"] = Budget(least(args.max_length, plan.positions), options.max_prompt_length, new_tokens, cuts)
    shared |= {"defaults": template_defaults(plan, plan.student), "text_field": args.dataset_text_field}
    shared |= {"loss_on": getattr(args, "loss_on", "all_turns")}
    if plan.student.image_inputs is not None:
        return VisionEncoder(image_inputs=plan.student.image_inputs, reader=args.image_reader(), **shared)
    return CausalEncoder(**shared) if plan.generation is not None else _sft_encoder(plan, shared)


def _sft_encoder(plan: Plan, shared: dict[str, Any]) -> SftEncoder:
    args = plan.args
    splits_rows = args.packing and args.packing_strategy != "bfd"
    limit = None if splits_rows or args.has_first_rules else plan.positions
    cut_at = least(args.max_length, limit) if args.max_length and not splits_rows else None
    shared["budget"] = Budget(limit, cuts=False)
    return SftEncoder(
        **shared, completion_only=args.completion_only_loss, assistant_only=args.assistant_only_loss, cut_at=cut_at
    )


def prepared_rows(plan: Plan, dataset: Rows, split: str) -> Rows:
    if dataset is None:
        return None
    if isinstance(dataset, dict):
        return {name: prepared_rows(plan, part, name) for name, part in dataset.items()}
    if (plan.rewrites_rows or plan.student.image_inputs) and plan.formatting_func is not None:
        raise ValueError(
            "Images, and a teacher's own prompt or template, need a row's turns, which `formatting_func` hides. "
            "Drop it."
        )
    encoder = encoder_of(plan, training=split == "train")
    return prepare_dataset(dataset, encoder, split, plan.args.dataset_num_proc, plan.formatting_func)
