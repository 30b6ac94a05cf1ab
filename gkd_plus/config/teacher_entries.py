"""One entry for each teacher: from `teachers`, or from the flat options, which only this module knows."""

import difflib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from pathlib import Path
from string import Formatter
from typing import Any, TypeAlias

from transformers import PreTrainedModel

from ..core.own_code import OwnPart
from ..types import Teacher
from .declaring import check_range, refuse_first
from .options import TeacherKindOptions, TeacherNameOptions

ModelSource: TypeAlias = str | Path | PreTrainedModel  # A name, a folder or a loaded model.
TeacherSource: TypeAlias = ModelSource | Teacher | Mapping[str, ModelSource | Teacher]
Needs = tuple[str, Callable[["TeacherEntry"], object]]  # What a setting applies to: in words, and as a test.

_NAMING = {
    "model": "teacher_model_name_or_path",
    "server_url": "teacher_model_server_url",
    "kind": "teacher_model_kind",
}
_ANY: Needs = "a single teacher", lambda entry: not entry.teachers
_NAMED: Needs = (
    "a teacher that is given by name and not already loaded",
    lambda entry: isinstance(entry.model, str) or entry.cache,
)
_MODEL: Needs = "another model than the student", lambda entry: entry.is_model or entry.cache
_HERE: Needs = "a second model in the job", lambda entry: (entry.is_model and not entry.server_url) or entry.cache
_COPY: Needs = "a second model in the job", lambda entry: _HERE[1](entry) or entry.kind in ("base", "ema")
_CONTEXT: Needs = "`use_privileged_context`", lambda entry: entry.use_privileged_context
_OWN_ROWS: Needs = (
    "a prompt or a tokenizer of the teacher's own",
    lambda entry: entry.is_prompted or entry.align_tokenizers,
)


def _setting(default: object, text: str = "", flat: str = "", needs: Needs = ("", lambda entry: True)) -> Any:
    """The `flat` option gives it to each teacher that it applies to, unless that has its own."""
    return field(default=default, metadata={"help": text, "flat": flat, "needs": needs})


@dataclass(frozen=True, kw_only=True, eq=False)
class TeacherEntry:
    id: str | None = _setting(None, "Its name in a row's `teacher_id`, in the logs and in folders.")
    weight: float | None = _setting(None, "Its share in [a mean of the teachers](teachers.md#a-mean-of-teachers).")
    model: Any = _setting(None, "A hub id or a folder. In Python also a loaded model or a `Teacher`.")
    server_url: str | None = _setting(None, "The vLLM or SGLang server that runs that `model`.")
    api_key_env: str | None = _setting(
        None, "The environment variable that holds its key.", needs=("a `server_url`", lambda entry: entry.server_url)
    )
    kind: str | None = _setting(None, "The student as its own teacher: `base`, `live` or `ema`.")
    import_path: str | None = _setting(None, "[A teacher of your own](extending.md#a-teacher), as `file.py:Class`.")
    options: dict[str, Any] | None = _setting(
        None, "Keyword arguments for that class.", needs=("an `import_path`", lambda entry: entry.import_path)
    )
    teachers: tuple["TeacherEntry", ...] = _setting((), "A list like this one, of the teachers that it is made of.")
    init_kwargs: Any = _setting(None, flat="teacher_model_init_kwargs", needs=_NAMED)
    sharding: str = _setting("auto", flat="teacher_sharding", needs=_COPY)
    offload: bool = _setting(False, flat="teacher_offload", needs=_HERE)
    processor_kwargs: Any = _setting(None, flat="teacher_processor_kwargs", needs=_HERE)
    system_prompt: str | None = _setting(None, flat="teacher_system_prompt", needs=_ANY)
    use_privileged_context: bool = _setting(False, flat="use_privileged_context", needs=_ANY)
    privileged_context_column: str = _setting("privileged_context", flat="privileged_context_column", needs=_CONTEXT)
    prompt_template: str | None = _setting(None, flat="teacher_prompt_template", needs=_ANY)
    align_tokenizers: bool = _setting(False, flat="align_tokenizers", needs=_MODEL)
    max_length: int | None = _setting(None, flat="teacher_max_length", needs=_OWN_ROWS)
    cache: Path | None = None  # Its folder in `teacher_cache_dir`.

    @property
    def is_model(self) -> bool:
        return self.model is not None and not isinstance(self.model, Teacher)

    @property
    def is_prompted(self) -> bool:
        return bool(self.system_prompt or self.use_privileged_context or self.prompt_template)

    @property
    def own_part(self) -> OwnPart | None:
        return OwnPart("teacher", self.import_path, self.options or {}) if self.import_path else None

    @property
    def opening(self) -> str:
        """Of a message about it."""
        return "" if self.id is None else f"Teacher `{self.id}`: "


SETTINGS: dict[str, Field] = {each.name: each for each in fields(TeacherEntry) if each.metadata}


def sources_of(entries: Sequence[TeacherEntry]) -> Iterator[TeacherEntry]:
    """Those that are not made of others, at any depth."""
    for entry in entries:
        yield from sources_of(entry.teachers) if entry.teachers else [entry]


def read_entries(args: TeacherNameOptions, given: TeacherSource | None = None) -> list[TeacherEntry]:
    """`given` is the trainer's own `teacher_model`."""
    naming = {key: getattr(args, name, None) or None for key, name in _NAMING.items()}  # An empty flag unsets one.
    naming |= {} if given is None else {"model": given}
    if args.teachers and any(value is not None for value in naming.values()):
        raise ValueError(f"`teachers` names every teacher. Leave out the trainer's own, and {list(_NAMING.values())}.")
    flat = {name: getattr(args, each.metadata["flat"], each.default) for name, each in SETTINGS.items()}
    flat = {name: value for name, value in flat.items() if value != SETTINGS[name].default}
    cache = Path(folder) if (folder := getattr(args, "teacher_cache_dir", None)) else None
    used: set[str] = set()
    entries = _read_list(args.teachers or _from_flat(naming, flat, bool(cache)), flat, cache, used)
    if len(entries) > 1 and not all({"id", "weight"} & set(each) for each in args.teachers or ()):
        raise ValueError("Give each of several `teachers` an `id` for the rows' `teacher_id` to name, or a `weight`.")
    for name in flat.keys() - used if entries else ():
        about = SETTINGS[name].metadata
        raise ValueError(f"`{about['flat']}` has no effect without {about['needs'][0]}. Leave it out.")
    return entries


def _from_flat(naming: dict[str, Any], flat: dict[str, Any], is_cached: bool) -> list[dict[str, Any]]:
    """Each option that names a teacher is either for the only one, or a mapping by teacher id."""
    given = {key: value for key, value in naming.items() if value is not None}
    if not any(isinstance(value, Mapping) for value in given.values()):
        return [given] if given or is_cached else []
    if single := [_NAMING[key] for key, value in given.items() if not (isinstance(value, Mapping) and value)]:
        raise ValueError(f"`{single[0]}` must be a mapping from teacher ids to values, since there are several.")
    ids, kwargs = dict.fromkeys(name for value in given.values() for name in value), flat.get("init_kwargs")
    if isinstance(kwargs, Mapping) and any(isinstance(kwargs.get(each), Mapping) for each in ids):
        if unknown := sorted(set(kwargs) - set(ids)):
            raise ValueError(f"`teacher_model_init_kwargs` is by teacher id, but {unknown} is not out of {list(ids)}.")
        given["init_kwargs"] = flat.pop("init_kwargs")
    return [{"id": name} | {key: value.get(name) for key, value in given.items()} for name in ids]


def _read_list(listed: Any, flat: dict[str, Any], cache: Path | None, used: set[str]) -> list[TeacherEntry]:
    if not isinstance(listed, list | tuple) or not all(isinstance(each, Mapping) for each in listed):
        raise ValueError("`teachers` must be a list of mappings, such as `- {id: maths, model: NAME}`.")
    names = [str(each.get("id", number)) for number, each in enumerate(listed)]
    if bad := [name for name in names if names.count(name) > 1 or not re.fullmatch(r"\w[\w. +-]*", name)]:
        raise ValueError(f"The teacher id {bad[0]!r} names folders and logs. Use it once, with letters, digits, `_-.`.")
    entries = []
    for name, each in zip(names, listed, strict=True):
        own = {key: str(x) if isinstance(x, Path) else x for key, x in each.items() if x is not None and x != ""}
        has_id = "id" in own or len(listed) > 1
        try:
            entries.append(_read(own | {"id": name} if has_id else own, flat, cache and cache / (name * has_id), used))
        except ValueError as error:
            raise ValueError(f"Teacher `{name}`: {error}" if has_id else str(error)) from None
    if len({entry.weight is None for entry in entries}) > 1:
        raise ValueError("Give all the `teachers` of a list a `weight`, or none of them.")
    return entries


def _read(own: dict[str, Any], flat: dict[str, Any], cache: Path | None, used: set[str]) -> TeacherEntry:
    for name in own.keys() - SETTINGS.keys():
        close = difflib.get_close_matches(str(name).removeprefix("teacher_"), SETTINGS, 1, 0.4)
        hint = f"Did you mean `{close[0]}`?" if close else f"The settings are {list(SETTINGS)}."
        shared = f"teacher_{name}" in {each.name for each in fields(TeacherKindOptions)}
        hint = f"Set `teacher_{name}` for all of them." if shared else hint
        raise ValueError(f"`{name}` is not a setting of a teacher. {hint}")
    inner = tuple(_read_list(own["teachers"], flat, cache, used)) if "teachers" in own else ()
    is_cached = not (inner or (own.get("import_path") and "model" not in own))
    given: dict[str, Any] = own | {"teachers": inner}
    entry = TeacherEntry(**given, cache=cache if is_cached else None)
    for name, setting in SETTINGS.items():  # In order, since a setting may need an earlier one.
        what, applies = setting.metadata["needs"]
        if own.get(name, setting.default) != setting.default and not applies(entry):
            fix = "Move it to the teachers in its list" if inner else "Leave it out"
            raise ValueError(f"`{name}` has no effect without {what}. {fix}.")
        if name in flat and applies(entry):
            entry = replace(entry, **{name: own.get(name, flat[name])})
            used.add(name)
    _check(entry)
    return entry


def _check(entry: TeacherEntry) -> None:
    check_range(entry, "max_length", 2)
    check_range(entry, "weight", 1e-9)
    named, wanted = entry.model is not None, {"prompt", *["privileged_context"] * bool(entry.use_privileged_context)}
    typed = {name: type(each.default) for name, each in SETTINGS.items() if isinstance(each.default, bool | str)}
    typed |= dict.fromkeys(("server_url", "api_key_env", "import_path", "system_prompt", "prompt_template"), str)
    for name, kind in (typed | {"options": dict, "processor_kwargs": dict}).items():
        if not isinstance(getattr(entry, name), kind | None):
            raise ValueError(f"`{name}` must be { {str: 'text', bool: 'true or false', dict: 'a mapping'}[kind] }.")
    refusals = {
        "It names no teacher. Give it a `model`, a `kind` or an `import_path`.": not (
            named or entry.kind or entry.import_path or entry.teachers or entry.cache or entry.server_url
        ),
        "The teacher must be a name, a transformers model, or a subclass of `gkd_plus.Teacher`.": entry.is_model
        and not (isinstance(entry.model, str) or hasattr(entry.model, "config")),
        "A list of `teachers` has no `model` or `kind` beside it. Move that into the list.": entry.teachers
        and (named or entry.kind or entry.server_url),
        f"`teacher_model_kind` is {entry.kind!r}. Choose one of: base, live, ema.": entry.kind
        not in (None, "base", "live", "ema"),
        f"`teacher_sharding` is {entry.sharding!r}. Choose one of: auto, shard, replicate.": entry.sharding
        not in ("auto", "shard", "replicate"),
        "`teacher_model_kind` makes the student its own teacher. Name no other teacher or server.": entry.kind
        and (named or entry.server_url),
        "A teacher on a server needs its checkpoint's name too, for its tokenizer and its head. Set "
        "`teacher_model_name_or_path`, and pass no loaded model.": entry.server_url
        and not isinstance(entry.model, str),
        "`teacher_cache_dir` replaces the teacher. Pass the teacher's name or nothing, not a loaded model.": entry.cache
        and not isinstance(entry.model, str | None),
        "`teacher_prompt_template` must hold `{prompt}`, and `{privileged_context}` exactly if "
        "`use_privileged_context` is on. Double any other brace.": entry.prompt_template
        and _fields_of(entry.prompt_template) != wanted,
    }
    refuse_first(refusals)


def _fields_of(template: str) -> set[str] | None:
    try:
        return {name for _, name, _, _ in Formatter().parse(template) if name is not None}
    except ValueError:
        return None
