"""What is known of each teacher before any weights load."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from transformers import PreTrainedModel

from ..alignment.aligner import Aligner
from ..data.eyes import Eyes
from ..data.lengths import least, position_limit
from ..output.data_rules import rules_in
from ..servers.client import Client
from ..servers.handshake import Server, connect
from ..teachers import cache_format
from ..teachers.aligned import THROUGH_ALIGNMENT
from ..teachers.averaged import AveragedTeacher
from ..teachers.cached import CachedTeacher, open_manifest
from ..teachers.compatibility import ModelInfo, describe
from ..teachers.loading import inherited_attention, loading_kwargs, should_shard, teachers_dtype
from ..teachers.local import LocalTeacher
from ..teachers.served import ExactTeacher, TopKTeacher
from ..types import Teacher
from .launch import student_is_sharded
from .option_checks import each_of
from .options import TokenArguments
from .refusals import refuse_to_overwrite_teacher

ModelSource: TypeAlias = str | Path | PreTrainedModel  # A name, a folder or a loaded model.
TeacherSource: TypeAlias = ModelSource | Teacher | Mapping[str, ModelSource | Teacher]


@dataclass
class TeacherPlan:
    id: str | None  # None unless the rows choose their teachers.
    source: str | PreTrainedModel | Teacher | None
    url: str | None = None
    kind: str | None = None  # For the student as its own teacher.
    cache: Path | None = None
    given_kwargs: dict[str, Any] | str | None = None  # Its part of `teacher_model_init_kwargs`.
    info: ModelInfo | None = None  # None for a `Teacher` of the user's own, which has no config.
    kwargs: dict[str, Any] = field(default_factory=dict)
    shard: bool = False
    server: Server | None = None
    served_context: int | None = None  # The longest row that its server takes, or took when it filled the cache.
    aligner: Aligner | None = None  # If it keeps its own tokenizer and template.

    @property
    def name(self) -> str:
        if self.kind:
            return {"base": "its own base", "live": "itself", "ema": "its own moving average"}[self.kind]
        if isinstance(self.source, str):
            return self.source
        if self.info is not None:
            return self.info.name or f"a {self.info.config.model_type} model"
        return type(self.source).__name__

    @property
    def provides(self) -> frozenset[str]:
        return self._own_provides & THROUGH_ALIGNMENT if self.aligner else self._own_provides

    @property
    def _own_provides(self) -> frozenset[str]:
        if isinstance(self.source, Teacher):
            return self.source.provides
        if self.server is not None:
            return ExactTeacher.provides if self.server.is_exact else TopKTeacher.provides
        if self.kind in ("base", "ema"):
            return AveragedTeacher.provides
        return CachedTeacher.provides if self.cache else LocalTeacher.provides

    @property
    def eyes(self) -> Eyes | None:
        return None if self.info is None else self.info.eyes

    @property
    def is_loaded_here(self) -> bool:
        """Whether it is a second model in the job."""
        return self.info is not None and not (self.cache or self.server or self.kind)

    @property
    def context(self) -> int | None:
        """The longest row that it can score."""
        return least(position_limit(self.info and self.info.config), self.served_context)


def listed_teachers(args: TokenArguments, given: TeacherSource | None) -> list[TeacherPlan]:
    """From the options alone. Each of three options is either for the one teacher, or a mapping by teacher id."""
    named = args.teacher_model_name_or_path if given is None else given
    options: dict[str, Any] = {
        "The teacher": named,
        "`teacher_model_server_url`": args.teacher_model_server_url,
        "`teacher_model_kind`": args.teacher_model_kind,
    }
    cache = Path(args.teacher_cache_dir) if args.teacher_cache_dir else None
    if not any(isinstance(value, Mapping) for value in options.values()):
        source, url, kind = (_as_text(value) for value in options.values())
        only = TeacherPlan(None, source, url, kind, cache, args.teacher_model_init_kwargs)
        return [] if source is url is kind is cache is None else [only]
    for name, value in options.items():
        if value is not None and not (isinstance(value, Mapping) and value):
            raise ValueError(f"{name} must be a mapping from teacher ids to values, since there are several teachers.")
    sources, urls, kinds = ({str(key): _as_text(x) for key, x in (value or {}).items()} for value in options.values())
    ids = list(dict.fromkeys([*sources, *urls, *kinds]))
    if bad := [each for each in ids if not re.fullmatch(r"\w[\w. +-]*", each)]:
        raise ValueError(f"The teacher id {bad[0]!r} names folders and logs. Use letters, digits, `_`, `-` and `.`.")
    kwargs = _kwargs_of_each(args.teacher_model_init_kwargs, ids)
    return [TeacherPlan(i, sources.get(i), urls.get(i), kinds.get(i), cache and cache / i, kwargs.get(i)) for i in ids]


def _kwargs_of_each(given: Any, ids: list[str]) -> dict[str, Any]:
    """They are given for all teachers at once, or by teacher id."""
    if not (isinstance(given, Mapping) and any(isinstance(given.get(each), Mapping) for each in ids)):
        return dict.fromkeys(ids, given)
    if unknown := sorted(set(given) - set(ids)):
        raise ValueError(f"`teacher_model_init_kwargs` is given by teacher id, but {unknown} is not out of {ids}.")
    return dict(given)


def _as_text(value: Any) -> Any:
    """An empty flag unsets what a recipe has."""
    return (str(value) or None) if isinstance(value, str | Path) else value


def look_up(teacher: TeacherPlan, args: TokenArguments, student: ModelInfo, student_kwargs: dict[str, Any]) -> None:
    """Fill in the rest, from the teacher's config, its cache or its server."""
    source, kwargs = teacher.source, loading_kwargs(teacher.given_kwargs, args.trust_remote_code)
    if revision := getattr(args, "teacher_model_revision", None):
        kwargs.setdefault("revision", revision)
    teacher.kwargs = kwargs
    if isinstance(source, str):
        refuse_to_overwrite_teacher(args.output_dir, source)
    if teacher.cache:
        manifest = open_manifest(teacher.cache, source if isinstance(source, str) else None, kwargs)
        args.follow_data_rules(rules_in(manifest))
        teacher.served_context = manifest.get("served_context")
        described = str(teacher.cache / cache_format.DESCRIPTION)
        teacher.info = describe(described, {"trust_remote_code": args.trust_remote_code})
    elif teacher.kind:
        teacher.info = student
        teacher.shard = should_shard(None, student, student_kwargs, args, student_is_sharded(args))
    elif source is not None and not isinstance(source, Teacher):
        info = teacher.info = describe(source, kwargs)
        refuse_to_overwrite_teacher(args.output_dir, info.name, info.config.name_or_path)
        if teacher.url:
            servers = {urlsplit(str(url))[:2] for url in each_of(args.teacher_model_server_url)}
            url = teacher.url.rstrip("/").removesuffix("/v1")
            client = Client(url, args.teacher_server_timeout, teacher.id, is_only_server=len(servers) == 1)
            dtype = teachers_dtype(info.config, kwargs)
            teacher.server = connect(client, info.name, info.config, info.tokenizer, dtype, args.teachers_k)
            teacher.served_context = teacher.server.context
            return
        if isinstance(source, str):
            kwargs |= inherited_attention(info, kwargs, student_kwargs)
        teacher.shard = should_shard(source, info, kwargs, args, student_is_sharded(args))
