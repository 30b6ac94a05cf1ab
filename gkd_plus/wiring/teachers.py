"""From the teachers' entries to their tree of specs."""

from collections.abc import Sequence

from ..config.plan import Plan
from ..config.teacher_entries import TeacherEntry
from ..models.loading.compatibility import check_all
from ..models.loading.templates import settle_chat_template
from ..teachers.cache.reader import Cached
from ..teachers.custom import Custom, OwnSource
from ..teachers.itself import Itself
from ..teachers.local_spec import Local
from ..teachers.served import Served
from ..teachers.spec import Source, TeacherSpec
from ..teachers.wrappers.aligned import Aligned
from ..teachers.wrappers.blended import Blended
from ..teachers.wrappers.narrowed import Narrowed
from ..teachers.wrappers.prompted import Prompted
from ..teachers.wrappers.routed import Routed
from ..vision.processors import ready_teacher_for_images

Sources = dict[TeacherEntry, Source]


def plan_teachers(plan: Plan) -> None:
    """Gives the plan its `teacher`, and what the student has in common with it."""
    student, sources = plan.student, {entry: _source(entry, plan) for entry in plan.entries}
    models = [(source, info) for source in sources.values() if (info := source.other_model)]
    for source, info in models if student.image_inputs else ():
        ready_teacher_for_images(info, source.entry, source.kwargs, student)
    plan.compatibility = check_all(student, [info for source, info in models if not source.entry.align_tokenizers])
    if not plan.is_seq2seq and (plan.has_turns or sources):
        settle_chat_template(student, plan.compatibility)
    if student.image_inputs is not None:  # It is the processor that is saved.
        student.image_inputs.processor.chat_template = student.tokenizer.chat_template
    if sources:
        plan.teacher = _whole_list(plan.listed, sources, plan)


def _source(entry: TeacherEntry, plan: Plan) -> Source:
    if entry.kind:
        return Itself.look_up(entry, plan)
    if entry.cache:
        return Cached.look_up(entry, plan)
    if entry.server_url:
        return Served.look_up(entry, plan)
    return Local.look_up(entry, plan) if entry.is_model else OwnSource(entry)


def _whole_list(entries: Sequence[TeacherEntry], sources: Sources, plan: Plan) -> TeacherSpec:
    is_routed = entries[0].id is not None and entries[0].weight is None
    specs = [_of_entry(entry, sources, plan) for entry in entries] if is_routed else [_as_one(entries, sources, plan)]
    if plan.args.distillation_mode in ("topk_logits", "sampled_token"):
        specs = [Narrowed(inner=(spec,)) for spec in specs]
    return Routed(tuple(str(entry.id) for entry in entries), inner=tuple(specs)) if is_routed else specs[0]


def _as_one(entries: Sequence[TeacherEntry], sources: Sources, plan: Plan) -> TeacherSpec:
    specs, total = tuple(_of_entry(entry, sources, plan) for entry in entries), sum(x.weight or 0 for x in entries)
    return Blended({str(x.id): (x.weight or 0) / total for x in entries}, inner=specs) if len(specs) > 1 else specs[0]


def _of_entry(entry: TeacherEntry, sources: Sources, plan: Plan) -> TeacherSpec:
    part = entry.own_part
    if entry.teachers:
        if (part is None) == (entry.teachers[0].weight is None):
            raise ValueError(f"{entry.opening}An inner list of `teachers` needs either `weight`s or an `import_path`.")
        if part is None:
            return _as_one(entry.teachers, sources, plan)
        return Custom(part, takes_list=True, inner=tuple(_of_entry(each, sources, plan) for each in entry.teachers))
    spec: TeacherSpec = (source := sources[entry])
    if entry.align_tokenizers:
        spec = Aligned.around(source, plan)
    elif entry.is_prompted or (plan.student.image_inputs and source.other_model):
        spec = Prompted(source, inner=(source,))
    return Custom(part, inner=(spec,)) if part and (entry.model is not None or entry.kind) else spec
