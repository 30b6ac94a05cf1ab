"""The `gkd-plus` command."""

import argparse
import os
import sys
from pathlib import Path

from ..terminal import printable

_TRAINING = {
    "gkd": "distil a causal language model, on-policy or off",
    "sft": "fine-tune a causal language model, with or without a teacher",
    "seq2seq": "distil or fine-tune an encoder-decoder",
    "embedding": "train or distil an embedding model",
}
_ON_RECIPES = {
    "inspect": ("show what a recipe would train on, without loading weights", ("gkd", "seq2seq")),
    "cache": ("store the teacher's outputs for off-policy training", ("gkd", "sft", "seq2seq")),
    "eval": ("compare a saved student with its base and its teacher", ("gkd", "seq2seq")),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("gkd-plus", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, text in _TRAINING.items():
        commands.add_parser(name, help=text, add_help=False)
    tools = {}
    for name, (text, jobs) in _ON_RECIPES.items():
        epilog = "It takes `--config RECIPE.yaml` and every option of the job."
        tools[name] = commands.add_parser(name, help=text, description=text, epilog=epilog, allow_abbrev=False)
        tools[name].add_argument("--job", choices=jobs, default="gkd", help="the job that the recipe is for")
    tools["inspect"].add_argument("--rows", type=int, default=3, help="how many rows to show")
    tools["inspect"].add_argument("--ranks", type=int, default=8, help="the number of ranks to estimate memory for")
    tools["eval"].add_argument("--student", help="the saved student (default: the recipe's output_dir)")
    shrink = commands.add_parser("shrink", help="make a student from some of a teacher's layers")
    shrink.add_argument("teacher")
    shrink.add_argument("output_dir")
    shrink.add_argument("--layers", required=True, help="a count such as 2, or a list from 0 such as 0,3,5")
    shrink.add_argument("--encoder_layers", help="the same for an encoder (default: as --layers)")
    report = commands.add_parser("report", help="write an HTML page about a run")
    report.add_argument("run_dir", type=Path)
    report.add_argument("--output", type=Path, help="default: RUN_DIR/report.html")
    text = "compare each fast path with a plain reference on this machine, alone or under `accelerate launch`"
    check = commands.add_parser("check", help=text, description=text)
    check.add_argument("--use_cpu", action="store_true", help="check the CPU even if there is an accelerator")
    return parser


def run(argv: list[str]) -> None:
    parser = _parser()
    options, rest = parser.parse_known_args(argv)
    if rest and options.command in ("shrink", "report", "check"):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if getattr(options, "ranks", 1) < 1:
        parser.error("--ranks must be at least 1")
    if options.command == "check":  # Some libraries look for kernels on the hub as they are imported.
        os.environ["HF_HUB_OFFLINE"] = "1"
    # Imported only now, so that help and usage errors do not wait for torch.
    from . import cache, check, evaluate, inspection, recipe, report, shrink, train

    if options.command in _TRAINING:
        train.train(options.command, rest)
    elif options.command == "inspect":
        inspection.inspect(recipe.parse_recipe(options.job, rest), options.rows, options.ranks)
    elif options.command == "cache":
        cache.cache(recipe.parse_recipe(options.job, rest))
    elif options.command == "eval":
        evaluate.evaluate(recipe.parse_recipe(options.job, rest), options.student)
    elif options.command == "check":
        check.check(options.use_cpu)
    elif options.command == "shrink":
        shrink.shrink(options.teacher, options.output_dir, options.layers, options.encoder_layers)
    else:
        print(f"Wrote {report.write_report(options.run_dir, options.output)}")


def main(*command: str) -> None:
    """Run `command` with the process's arguments. Bad input ends in one message and a non-zero exit."""
    try:
        run([*command, *sys.argv[1:]])
    except (ValueError, OSError, FloatingPointError) as error:
        if os.environ.get("GKD_PLUS_TRACEBACK"):
            raise
        sys.exit(f"gkd-plus: error: {printable(str(error))}\n(Set GKD_PLUS_TRACEBACK=1 for the traceback.)")
