"""The rows that `SFTTrainer` would make, for the commands that build no trainer."""

from functools import partial

from datasets import Dataset

from .._compat import tokenized_by_trl
from ..data.dialect import training_template
from ..data.prepare import check_vocabulary, named_splits
from ..data.trl_pipeline import prepared_for_sft
from ..data.trl_rows import to_trl_format
from ..setup.options import checked_columns
from ..setup.plan import Plan


def sft_rows(plan: Plan, training: Dataset, held_out: Dataset | None) -> dict[str, Dataset]:
    args, tokenizer, compatibility = plan.args, plan.student.tokenizer, plan.compatibility
    training = to_trl_format(training, "train", checked_columns(args.dataset_columns), args.dataset_text_field)
    only_completions = args.completion_only_loss
    if only_completions is None:
        only_completions = {"prompt", "completion"} <= set(training[0])
    template = training_template(tokenizer) if args.assistant_only_loss else None
    trls = partial(
        tokenized_by_trl, tokenizer=tokenizer, template=template, only_completions=only_completions, args=args
    )
    tokenized = {}
    for name, data in named_splits(training, held_out):
        if not (args.dataset_kwargs or {}).get("skip_prepare_dataset"):
            packing = args.packing if name == "train" or args.eval_packing is None else args.eval_packing
            data = prepared_for_sft(data, name, tokenizer, template, args, packing, trls)
        check_vocabulary(data, name, tokenizer, compatibility.vocab, compatibility.student_only)
        tokenized[name] = data
    return tokenized
