"""The `gkd-plus` command."""

import argparse
import atexit
import logging
import os
import signal
import sys
from importlib.util import find_spec
from pathlib import Path

from .. import __version__
from ..core.terminal import printable
from ..report.page import write_report
from .generate_options import add_generate_options
from .help import job_help, refuse_mistyped_flags
from .shipped import copy

_TRAINING = {
    "gkd": "distil a causal language model, on-policy or off",
    "distillation": "distil on-policy, with the options of TRL's DistillationTrainer",
    "sft": "fine-tune a causal language model, with or without a teacher",
    "seq2seq": "distil or fine-tune an encoder-decoder",
    "embedding": "train or distil an embedding model",
    "classifier": "distil a fine-tuned encoder with a head, from a file of text",
}
_TOKEN_JOBS = ("gkd", "distillation", "sft", "seq2seq")
_ON_RECIPES = {
    "inspect": ("show what a recipe would train on, without loading weights", _TOKEN_JOBS),
    "cache": ("store the teacher's outputs for off-policy training", _TOKEN_JOBS),
    "sweep": ("try several values of any options, and keep the best student", _TOKEN_JOBS),
    "eval": ("compare a saved student with its base and any teacher", tuple(_TRAINING)),
}
# By logger: warnings that libraries give as they are imported, whether or not the run uses them.
_NOISY = {"DeepSpeed": "Setting accelerator to CPU", "bitsandbytes.backends.cpu.ops": "gemm_4bit_forward"}


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("gkd-plus", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"gkd-plus {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    text = "write a recipe that suits this machine, two models and a file of prompts"
    init = commands.add_parser("init", help=text, description=text, allow_abbrev=False)
    init.add_argument("--student", required=True, help="a hub id or a folder")
    init.add_argument("--teacher", required=True, help="a larger model. A language model needs the same tokenizer")
    init.add_argument("--data", required=True, help="a JSONL, JSON, CSV or Parquet file, a folder or a hub id")
    init.add_argument("--dataset_columns", help='your own column names, such as \'{"question": "query"}\'')
    init.add_argument("--instruction", help="what to do with a row. It stands before each prompt")
    init.add_argument("--system_prompt", help="for the student and the teacher")
    init.add_argument("--teacher_system_prompt", help="for the teacher alone")
    init.add_argument("--source_language", help="for a translation model: its code for the sources")
    init.add_argument("--target_language", help="and for the targets")
    init.add_argument("--teacher_rows", type=int, default=32, help="to score the teacher on. 0 loads no weights")
    init.add_argument("--output", type=Path, default=Path("recipe.yaml"), help="default: recipe.yaml")
    for name, text in _TRAINING.items():
        commands.add_parser(name, help=text, add_help=False)
    tools = {}
    for name, (text, jobs) in _ON_RECIPES.items():
        epilog = "It takes `--config RECIPE.yaml` and every option of the job."
        tools[name] = commands.add_parser(name, help=text, description=text, epilog=epilog, allow_abbrev=False)
        tools[name].add_argument("--job", choices=jobs, default="gkd", help="the job that the recipe is for")
    tools["eval"].set_defaults(job=None)  # It then follows from the models.
    tools["inspect"].add_argument("--rows", type=int, default=3, help="how many rows to show")
    tools["inspect"].add_argument("--ranks", type=int, default=8, help="the number of ranks to estimate memory for")
    tools["sweep"].epilog = "An option with several values is varied, as in `--learning_rate 1e-4 1e-3 1e-2`."
    tools["sweep"].add_argument("--finish_all", action="store_true", help="stop no trial early")
    tools["eval"].add_argument("--student", help="the saved student (default: the recipe's output_dir)")
    text = "write a teacher's answers to a file of prompts, as JSONL to train on"
    add_generate_options(commands.add_parser("generate", help=text, description=text, allow_abbrev=False))
    text = "make a student from some of a teacher's layers, or by pruning it to a size"
    shrink = commands.add_parser("shrink", help=text, description=text, allow_abbrev=False)
    shrink.add_argument("teacher")
    shrink.add_argument("output_dir")
    shrink.add_argument("--layers", help="a count such as 2, or a list from 0 such as 0,3,5")
    shrink.add_argument("--encoder_layers", help="the same for an encoder (default: as --layers)")
    shrink.add_argument("--parameters", help="prune layers and widths to about this size, such as 90M")
    shrink.add_argument("--data", help="with --parameters: rows of your task, on which importance is measured")
    shrink.add_argument("--dataset_columns", help="your own column names, as JSON")
    shrink.add_argument("--rows", type=int, help="how many of them are used (default: 128)")
    text = "write a run's student for llama.cpp, Ollama, vLLM or transformers, and score what was written"
    export = commands.add_parser("export", help=text, description=text, allow_abbrev=False)
    export.add_argument("run_dir", type=Path)
    export.add_argument("--format", required=True, type=str.lower, choices=("gguf", "hf"))
    text = "for gguf any of llama.cpp's types, such as q4_0 or q8_0, and for hf int4 or int8. Each gives an export"
    export.add_argument("--quantize", nargs="+", default=[None], help=text)
    export.add_argument("--output", type=Path, help="default: RUN_DIR/exports/NAME-TYPE")
    report = commands.add_parser("report", help="write an HTML page about a run, or one that compares several")
    report.add_argument("run_dir", type=Path, nargs="+")
    report.add_argument("--output", type=Path, help="default: RUN_DIR/report.html, or comparison.html for several")
    copy = commands.add_parser("copy", help="copy the recipes and accelerate configs that come with the package")
    copy.add_argument("folder", type=Path, nargs="?", default=Path(), help="default: the working directory")
    text = "compare each fast path with a plain reference on this machine, alone or under `accelerate launch`"
    check = commands.add_parser("check", help=text, description=text)
    check.add_argument("--use_cpu", action="store_true", help="check the CPU even if there is an accelerator")
    return parser


def run(argv: list[str]) -> None:
    parser = command_line()
    options, rest = parser.parse_known_args(argv)
    if rest and options.command not in (*_TRAINING, *_ON_RECIPES):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if getattr(options, "ranks", 1) < 1:
        parser.error("--ranks must be at least 1")
    if options.command in _TRAINING and {"-h", "--help"} & set(rest):
        print(job_help(options.command, _TRAINING[options.command]))
    elif options.command == "report":
        print(f"Wrote {write_report(options.run_dir, options.output)}")
    elif options.command == "copy":
        copy(options.folder)
    elif "--help-all" in rest:
        _run_with_torch(options, ["--help"])
    else:
        if rest:
            refuse_mistyped_flags(getattr(options, "job", options.command) or "gkd", rest)
        _run_with_torch(options, rest)


def _applies(record: logging.LogRecord) -> bool:
    return _NOISY[record.name] not in record.getMessage()


def _run_with_torch(options: argparse.Namespace, rest: list[str]) -> None:
    for name in _NOISY:
        logging.getLogger(name).addFilter(_applies)
    if options.command == "check":  # Some libraries look for kernels on the hub as they are imported.
        os.environ["HF_HUB_OFFLINE"] = "1"
    # Imported only now, so that help, usage errors and reports do not wait for torch.
    from ..core.distributed import leave_the_other_ranks
    from . import check, export, generate, init, shrink

    if options.command in (*_TRAINING, *_ON_RECIPES):
        _run_recipe(options, rest)
    elif options.command == "init":
        given = {name: value for name, value in vars(options).items() if name != "command"}
        init.init(init.Request(**given))
    elif options.command == "generate":
        generate.generate(options)
    elif options.command == "check":
        check.check(options.use_cpu)
    elif options.command == "export":
        export.export(options.run_dir, options.format, options.quantize, options.output)
    else:
        size = shrink.Size(options.layers, options.encoder_layers, options.parameters, options.rows)
        shrink.shrink_on_file(options.teacher, options.output_dir, size, options.data, options.dataset_columns)
    atexit.register(leave_the_other_ranks)  # Not after an error, when it could wait for ranks that are still at work.


def _run_recipe(options: argparse.Namespace, rest: list[str]) -> None:
    from . import cache, evaluate, inspection, staged, train
    from .recipes.parser import recipe_and_flags
    from .recipes.recipe import for_job, recipe_of
    from .recipes.stages import read_stages

    command, job = options.command, getattr(options, "job", options.command)
    if command == "sweep":
        if find_spec("optuna") is None:
            raise ValueError("`gkd-plus sweep` needs Optuna. Install the `sweep` extra, or `pip install optuna`.")
        from .sweep import sweep

        return sweep(job, rest, stops_early=not options.finish_all)
    written, flags = recipe_and_flags(rest)
    job = job or evaluate.job_of_recipe(written, flags, options.student)
    stages = read_stages(job, written, flags)
    if not stages:
        recipe = recipe_of(job, for_job(job, written), flags)
        if command == "eval":
            evaluate.evaluate(recipe, options.student)
        elif command == "inspect":
            inspection.inspect(recipe, options.rows, options.ranks)
        elif command == "cache":
            cache.cache(recipe)
        else:
            train.train(recipe)
    elif command == "eval":
        evaluate.evaluate([each for each in stages if each.trains][-1].recipe(), options.student)
    elif command == "inspect":
        inspection.inspect_stages(stages, options.rows, options.ranks)
    elif command == "cache":
        raise ValueError("A stage fills its own `teacher_cache_dir` before it trains. Run the recipe itself.")
    else:
        staged.run_stages(stages)


def main(*command: str) -> None:
    """Run `command` with the process's arguments. Bad input ends in one message and a non-zero exit."""
    # A bar that is over within this many seconds, as most of the libraries' are, is never drawn.
    os.environ.setdefault("TQDM_DELAY", "2")
    try:
        run([*command, *sys.argv[1:]])
    except (ValueError, OSError, FloatingPointError) as error:
        if os.environ.get("GKD_PLUS_TRACEBACK"):
            raise
        sys.exit(f"gkd-plus: error: {printable(str(error))}\n(Set GKD_PLUS_TRACEBACK=1 for the traceback.)")
    except KeyboardInterrupt:
        print("gkd-plus: stopped by Ctrl-C.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
