"""The options of `gkd-plus generate`, as flags and in a stage. They need no heavy import."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path

from .help import unknown_option

_FROM_THE_RECIPE = ("data", "output", "dataset_columns", "split")


def add_generate_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--teacher", required=True, help="a hub id or a folder, or with --server_url the server's name for the model")
    add("--data", required=True, help="a JSONL, JSON, CSV or Parquet file, a folder or a hub id")
    add("--output", required=True, type=Path, help="the JSONL file. The same command goes on where it stopped")
    add("--server_url", help="an OpenAI-compatible endpoint. Its key is read from GKD_PLUS_API_KEY")
    add("--num_generations", type=int, default=1, help="samples for each prompt (default: 1)")
    add("--temperature", type=float, default=0.9, help="0 is greedy (default: 0.9)")
    add("--max_new_tokens", type=int, default=1024, help="default: 1024")
    add("--system_prompt", help="for the teacher alone. It is not written to the output")
    add("--metric", help="keep only good answers: a name or a function, as in eval_metrics")
    add("--min_score", type=float, help="the lowest score that is kept (default: 1)")
    add("--keep_unfinished", action="store_true", help="also keep answers that ran out of tokens")
    add("--concurrency", type=int, default=16, help="requests, or a local model's rows, at once (default: 16)")
    add(
        "--fixed_shape_decoding",
        nargs="?",
        const=True,
        type=_true_or_false,
        help="true or false, for a local model (default: on CUDA)",
    )
    add("--timeout", type=float, default=600, help="seconds for which a request is tried (default: 600)")
    add("--request_options", help="more fields for each request, as JSON. A null removes one")
    add("--teacher_model_init_kwargs", help='how a local model is loaded, such as \'{"dtype": "bfloat16"}\'')
    add("--dataset_columns", help='your own column names, such as \'{"question": "query"}\'')
    add("--split", default="train", help="of data that has several (default: train)")
    add("--seed", type=int, default=0)


def _true_or_false(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"must be true or false, not {text!r}")
    return text.lower() == "true"


def generate_options(given: Mapping[str, object], output: Path | None) -> argparse.Namespace:
    """Of a stage, whose rows are those of its recipe."""
    parser = argparse.ArgumentParser(allow_abbrev=False, exit_on_error=False)
    add_generate_options(parser)
    flags = [f"--output={output}", "--data=the recipe's data"]
    known = vars(parser.parse_args([*flags, "--teacher="])).keys() - set(_FROM_THE_RECIPE)
    if unknown := [name for name in given if name not in known]:
        raise ValueError(" ".join(unknown_option(name, known) for name in unknown))
    if not isinstance(given.get("teacher"), str):
        raise ValueError("It needs one teacher. Set `teacher_model_name_or_path`, or give the stage a `teacher`.")
    for name, value in given.items():
        if name == "keep_unfinished":
            flags += ["--keep_unfinished"] * (str(value).lower() == "true")
        elif value is not None:
            flags.append(f"--{name}={value if isinstance(value, str) else json.dumps(value)}")
    try:
        return parser.parse_args(flags)
    except argparse.ArgumentError as error:
        raise ValueError(str(error)) from None
