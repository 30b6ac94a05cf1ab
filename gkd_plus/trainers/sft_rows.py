"""The rows of `SFTTrainer`. Our encoder makes their ids and labels, and TRL cuts, packs and shuffles those."""

from dataclasses import replace

from datasets import Dataset, IterableDataset

from ..config.encoders import encoder_of
from ..config.options import TokenArguments
from ..config.plan import Plan
from ..core._compat import packed_by_trl, shadowed
from ..data.encode.lengths import least
from ..data.prepare import Rows, ids_and_labels, longest, prepare_dataset

_BLOCK, _IMAGES = 1024, {"image", "images"}


def _skips(args: TokenArguments) -> bool:
    return bool((args.dataset_kwargs or {}).get("skip_prepare_dataset"))


def is_left_to_trl(args: TokenArguments, train: Rows) -> bool:
    """Whether TRL would tokenize nothing ahead, since the rows are ready or have its own image columns."""
    return (
        _skips(args) or not isinstance(train, Dataset | IterableDataset) or bool(_IMAGES & set(next(iter(train), ())))
    )


def sft_rows(plan: Plan, dataset: Rows, split: str, packing: bool) -> Rows:
    args = plan.args
    if isinstance(dataset, Dataset) and dataset.format["type"] == "custom":
        raise ValueError("Encoding would freeze what `with_transform` gives. Use `map`, or `skip_prepare_dataset`.")
    names = list(next(iter(dataset), ()))
    if "completion_mask" in names and not args.completion_only_loss:  # As in TRL.
        dataset = dataset.remove_columns("completion_mask")
    with shadowed(args, "packing", packing):
        encoder = encoder_of(plan, training=True)
    function = None if "input_ids" in names else plan.formatting_func
    rows, length = prepare_dataset(dataset, encoder, split, args.dataset_num_proc, function), args.max_length
    if length is not None and not args.has_first_rules:
        length = least(length, plan.positions)
    elif packing and length is None:
        length = least(max(_BLOCK, longest(rows, "input_ids")), plan.positions)
        if isinstance(rows, IterableDataset) and args.packing_strategy == "bfd":  # It would cut a longer row to come.
            rows = prepare_dataset(
                dataset, replace(encoder, budget=replace(encoder.budget, total=length)), split, None, function
            )
    with shadowed(args, "max_length", length):
        return packed_by_trl(ids_and_labels(rows), args, packing, split)


def sft_splits(plan: Plan, train: Rows, held_out: Rows) -> tuple[Rows, Rows]:
    """As the trainer has them."""
    args = plan.args
    if _skips(args):
        return train, held_out
    train, packs = (
        sft_rows(plan, train, "train", args.packing),
        args.packing if args.eval_packing is None else args.eval_packing,
    )
    if isinstance(held_out, dict):
        return train, {name: sft_rows(plan, rows, name, packs) for name, rows in held_out.items()}
    return train, None if held_out is None else sft_rows(plan, held_out, "eval", packs)
