"""A recipe's `stages`, each with all of its options, its folder and the student that it starts from."""

import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...data.held_out import key_of
from ..help import unknown_option
from .fine_tuning import as_fine_tuning
from .parser import is_true, words_of
from .recipe import JOBS, Recipe, parser_of, recipe_of

Options = dict[str, Any]
FILE = "gkd_plus_stage.json"
GENERATE, SHRINK, EXPORT = "generate", "shrink", "export"
_OWN_OPTIONS = {SHRINK: ("parameters", "rows", "layers", "encoder_layers"), EXPORT: ("format", "quantize", "output")}
# The recipe's options that `gkd-plus generate` has too, with its names for them.
_FOR_GENERATE = {
    "teacher_model_name_or_path": "teacher",
    "teacher_model_server_url": "server_url",
    "teacher_system_prompt": "system_prompt",
    **{name: name for name in ("teacher_model_init_kwargs", "max_new_tokens", "temperature", "seed")},
}
_CHANGE_NO_ANSWER = ("num_generations", "metric", "min_score", "keep_unfinished", "concurrency", "timeout")
_OF_THE_WHOLE = ("model_name_or_path", "output_dir", "resume_from_checkpoint", "stages")
_ONLY_FOR_THE_LAST = ("require", "forgetting_check", "push_to_hub")


@dataclass(frozen=True)
class Stage:
    number: int
    job: str
    options: Options
    folder: Path
    first_student: str
    answers: Path | None = None  # The file that a `generate` stage writes, or that a later one trains on.

    @property
    def title(self) -> str:
        return f"Stage {self.number} ({self.job})"

    @property
    def trains(self) -> bool:
        return self.job in JOBS

    @contextmanager
    def naming(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{self.title}: {error}") from error

    def recipe(self, **changes: Any) -> Recipe:
        recipe = recipe_of(self.job, self.options | changes)
        recipe.first_student, recipe.answers = self.first_student, self.answers
        return recipe

    def outline(self) -> Recipe:
        """Before anything has run. The first student stands in for its own, and its cache is not looked at."""
        recipe = self.recipe(model_name_or_path=self.first_student)
        recipe.answers = None
        if hasattr(recipe.args, "teacher_cache_dir"):
            recipe.args.teacher_cache_dir = None
        return recipe


def read_stages(job: str, written: Options, flags: list[str]) -> list[Stage]:
    """Empty if the recipe has none. `job` is that of a stage which names none."""
    shared = dict(written)
    if "stages" not in shared:
        return []
    listed = _listed(shared.pop("stages"), job)
    parsers = {name: parser_of(name) for name, _ in listed if name in JOBS}
    known = {"env", *(name for parser in parsers.values() for name in parser.options)}
    known |= set(_FOR_GENERATE) if any(name == GENERATE for name, _ in listed) else set()
    overriding: Options = {}
    readers = *parsers.values(), parser_of("gkd")  # That one knows the flags for a `generate` stage.
    for name, words in words_of(flags).items():
        lines = (parser.as_in_a_recipe(name, words) for parser in readers)
        overriding |= next(filter(None, lines), {name: None})
    shared |= overriding
    if unknown := [name for name in shared if name not in known]:
        raise ValueError(" ".join(unknown_option(name, known) for name in unknown))
    if not (shared.get("model_name_or_path") and shared.get("output_dir")):
        raise ValueError("A recipe with `stages` needs a `model_name_or_path` and an `output_dir` beside them.")
    if str(shared.pop("resume_from_checkpoint", True)).lower() != "true":
        raise ValueError("Stages always go on where they stopped. Leave out `resume_from_checkpoint`.")

    stages, output, student = [], Path(str(shared["output_dir"])), str(shared["model_name_or_path"])
    last = max(number for number, (name, _) in enumerate(listed, 1) if name in JOBS)
    for number, (name, own) in enumerate(listed, 1):
        folder = output if number >= last else output / "stages" / f"{number}-{name}"
        if name in _OWN_OPTIONS:
            if unknown := [key for key in own if key not in _OWN_OPTIONS[name]]:
                raise ValueError(f"Stage {number} has `{unknown[0]}`. It takes {', '.join(_OWN_OPTIONS[name])}.")
            options = own
        elif name == GENERATE:
            flagged = {_FOR_GENERATE[key]: value for key, value in overriding.items() if key in _FOR_GENERATE}
            options = _for_generate(shared, own) | flagged
        else:
            own = {key: value for key, value in own.items() if key not in overriding}
            names_teacher = any(key.startswith("teacher") for key in own)
            given = as_fine_tuning(shared) if name == "sft" and not names_teacher else shared
            # A job that cannot follow `chat_template_kwargs` must refuse it, or its rows would differ.
            taken = {"env", "chat_template_kwargs", *parsers[name].options} - set(
                _ONLY_FOR_THE_LAST if folder != output else ()
            )
            options = {key: value for key, value in given.items() if key in taken} | own | {"output_dir": str(folder)}
        stages.append(Stage(number, name, options, folder, student))
    return _joined(stages, [own for _, own in listed])


def _listed(given: object, job: str) -> list[tuple[str, Options]]:
    """Each stage's job and its own options."""
    if not isinstance(given, list) or not given or not all(isinstance(each, dict | str) for each in given):
        raise ValueError("`stages` must be a list, with a line such as `- {job: sft, learning_rate: 1e-4}` for each.")
    listed, jobs = [], [GENERATE, SHRINK, EXPORT, *JOBS]
    for number, each in enumerate(given, 1):
        own = {"job": each} if isinstance(each, str) else {str(key): value for key, value in each.items()}
        if (name := own.pop("job", job)) not in jobs:
            close = difflib.get_close_matches(str(name), jobs, n=1, cutoff=0.5)
            hint = f"Did you mean `{close[0]}`? " if close else ""
            raise ValueError(f"Stage {number} has the job {name!r}. {hint}Choose out of {', '.join(jobs)}.")
        for key in own.keys() & set(_OF_THE_WHOLE):
            raise ValueError(f"Stage {number} has `{key}`, which is for the whole recipe. Move it out of `stages`.")
        listed.append((name, own))
    names = [name for name, _ in listed]
    for name, following in zip(names, [*names[1:], None], strict=True):
        if name == GENERATE and following not in JOBS:
            raise ValueError("A `generate` stage writes answers for the stage after it. Add one that trains.")
        if name == SHRINK and following in (EXPORT, None):
            raise ValueError("A `shrink` stage makes a student that has yet to be distilled. Add a stage that trains.")
        if name == EXPORT and (following not in (EXPORT, None) or not JOBS.keys() & names):
            raise ValueError("An `export` stage ships the last student. Put it after the stages that train.")
    return listed


def _for_generate(shared: Options, own: Options) -> Options:
    for name in ("teachers", "teacher_model_kind", "use_privileged_context", "teacher_prompt_template"):
        if shared.get(name) and "teacher" not in own:
            raise ValueError(f"A `generate` stage cannot follow `{name}`. Give the stage a `teacher` of its own.")
    taken = {name: shared[key] for key, name in _FOR_GENERATE.items() if key in shared}
    if "teacher" in own or "server_url" in own:  # The recipe's teacher is then loaded in another way, or not at all.
        taken = {
            name: value for name, value in taken.items() if name not in ("server_url", "teacher_model_init_kwargs")
        }
    return taken | own


def _joined(stages: list[Stage], owns: list[Options]) -> list[Stage]:
    """Hands on each stage's student and answers."""
    joined: list[Stage] = []
    answers, before = None, None
    chooses = any(is_true(stage.options.get("load_best_model_at_end")) for stage in stages)
    for stage, own in zip(stages, owns, strict=True):
        if stage.job == GENERATE:
            settings = {name: value for name, value in stage.options.items() if name not in _CHANGE_NO_ANSWER}
            answers = stage.folder / f"answers-{key_of(settings)[:8]}.jsonl"
        elif stage.job == SHRINK:
            stage.options["teacher"] = str(_student_from(before, stage)) if before else stage.first_student
            before = stage
        elif stage.trains:
            if own.keys() & {"dataset_name", "datasets"} and not (joined and joined[-1].job == GENERATE):
                answers = None
            if chooses:  # No stage may choose on the rows of the verdict.
                stage.options["validation_half"] = True
            if before is not None:
                stage.options["model_name_or_path"] = str(_student_from(before, stage))
            before = stage
        joined.append(replace(stage, answers=answers))
    return joined


def _student_from(before: Stage, stage: Stage) -> Path:
    """An adapter trains on if the next stage asks for the same one. Otherwise it is merged into its base first."""
    if before.job == SHRINK:
        return before.folder / "student"
    if not is_true(before.options.get("use_peft")) or _adapter(before.options) == _adapter(stage.options):
        return before.folder
    before.options["save_merged_model"] = True
    return before.folder / "merged"


def _adapter(options: Options) -> Options:
    settings = {
        name: x for name, x in options.items() if name.startswith("lora_") or name in ("use_dora", "use_rslora")
    }
    return settings | {"use_peft": is_true(options.get("use_peft"))}
