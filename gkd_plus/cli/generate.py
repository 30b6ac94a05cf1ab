"""`gkd-plus generate`."""

import argparse
import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from ..answering.journal import Journal
from ..answering.output import KEPT, Filter, write_output
from ..answering.questions import Answer, Question, questions
from ..answering.writers import AnswerWriter, EndpointWriter, LocalWriter, Settings
from ..config.declaring import check_range, refuse_first
from ..config.options import checked_columns
from ..core.distributed import note
from ..core.terminal import printable
from ..data.sources import load_source
from ..metrics.functions import OwnMetric, resolve_metrics
from ..servers.client import Client, ServerError, checked_url

Questions = Callable[[], Iterator[Question]]


def generate(options: argparse.Namespace) -> None:
    check_options(options)
    if (dataset := load_source(options.data, options.split)) is None:
        raise ValueError(f"{options.data} has no split {options.split!r}. Set `--split`.")
    columns = checked_columns(_json(options, "dataset_columns") or None)
    write_answers(options, partial(questions, dataset, columns, options.num_generations))


def write_answers(options: argparse.Namespace, asked: Questions) -> None:
    keep = _filter(options, asked)
    values = options.temperature, options.max_new_tokens, options.system_prompt, options.seed
    settings = Settings(
        options.teacher, *values, _json(options, "request_options"), _json(options, "teacher_model_init_kwargs")
    )
    writer, output = _writer(options, settings), options.output
    journal = output.with_name(f"{output.name}.journal")
    output.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(output.with_name(f".{output.name}.lock"), timeout=0):
            _run(asked, writer, Journal(journal, asdict(settings)), keep, output)
    except Timeout:
        raise ValueError(f"Another `gkd-plus generate` is writing {output}. Wait for it, or end it.") from None


def _run(asked: Questions, writer: AnswerWriter, journal: Journal, keep: Filter, output: Path) -> None:
    if output.exists() and output.stat().st_size and not journal:
        raise ValueError(f"{output} exists, and this command did not write it. Choose another `--output`.")
    in_journal = Counter(each.key in journal for each in asked())
    total, known = in_journal.total(), in_journal[True]
    failures: list[str] = []

    def done(question: Question, answer: Answer | Exception) -> None:
        if isinstance(answer, Answer):
            journal.add(question.key, answer)
        else:
            failures.append(f"{question.place}: {answer}")
            if len(failures) == 1:  # At once, since it may be the settings that are refused.
                note(f"No answer for {failures[0]}")
        progress.update()

    with tqdm(desc="Answers", total=total, initial=known) as progress:
        try:
            if known < total:
                writer.write(asked(), journal, done)
        except ServerError as error:
            raise ServerError(f"{error} The answers so far are in {journal.path}. Run this again to go on.") from None
    counts = write_output(output, asked(), journal, keep)
    print(printable(f"{output}: {counts.pop(KEPT, 0):,} of {total:,} answers. This run asked for {total - known:,}."))
    for verdict, count in counts.items():
        print(f"{count:,} were {verdict}.")
    if failures:
        raise ValueError(f"{len(failures):,} got no answer, and the next run asks again. The first is {failures[0]}")


def check_options(options: argparse.Namespace) -> None:
    for name in ("num_generations", "max_new_tokens", "concurrency", "timeout"):
        check_range(options, name, 1)
    check_range(options, "temperature", 0)
    in_data = options.output.resolve().is_relative_to(Path(options.data).resolve())
    refusals = {
        "`--output` must end in .jsonl.": options.output.suffix != ".jsonl",
        "`--output` would overwrite `--data`, or be read with it. Choose another.": in_data,
        "At `--temperature 0` all samples of a prompt are the same. Raise it, or ask for one.": not options.temperature
        and options.num_generations > 1,
        "`--min_score` needs a `--metric`.": options.min_score is not None and not options.metric,
        "`--request_options` needs a `--server_url`.": options.request_options and not options.server_url,
        "`--teacher_model_init_kwargs` cannot apply to a server. Leave it out.": options.server_url
        and options.teacher_model_init_kwargs,
        "`--fixed_shape_decoding` cannot apply to a server. Leave it out.": options.server_url
        and options.fixed_shape_decoding is not None,
    }
    refuse_first(refusals)


def _json(options: argparse.Namespace, name: str) -> dict[str, Any]:
    try:
        value = json.loads(getattr(options, name) or "{}")
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ValueError(f"""`--{name}` must be a JSON object, such as '{{"name": "value"}}'.""")
    return value


def _filter(options: argparse.Namespace, asked: Questions) -> Filter:
    """This reads every row, so that a bad one is found before anything is paid for."""
    columns: set[str] = set()
    references = 0
    for question in asked():
        columns.update(question.cells)
        references += bool(question.reference)
    if not columns:
        raise ValueError(f"{options.data} has no prompt.")
    metric = resolve_metrics([options.metric])[0] if options.metric else None
    if isinstance(metric, OwnMetric):
        metric.refuse_unless_callable_with(columns)
    elif metric is not None and metric.name != "valid_json" and not references:
        raise ValueError(f"`{metric.name}` compares with a row's own answer, and no row has one.")
    return Filter(metric, 1.0 if options.min_score is None else options.min_score, options.keep_unfinished)


def _writer(options: argparse.Namespace, settings: Settings) -> AnswerWriter:
    if not options.server_url:
        return LocalWriter(settings, options.concurrency, options.fixed_shape_decoding)
    url = checked_url(options.server_url).removesuffix("/chat/completions")
    return EndpointWriter(
        Client(url if urlsplit(url).path else f"{url}/v1", options.timeout), settings, options.concurrency
    )
