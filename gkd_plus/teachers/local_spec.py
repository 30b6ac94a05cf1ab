"""How a model in the job becomes a teacher."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Self

from peft import LoraConfig, PeftModel
from transformers import PreTrainedModel

from ..config.plan import Plan
from ..config.specs import Loaded
from ..config.teacher_entries import TeacherEntry
from ..core._compat import keep_quantized_layout
from ..core.distributed import gathered, is_sharded, note, world_size
from ..core.launch import student_is_sharded
from ..generation.fixed_decoder import FixedShapeDecoder
from ..layouts.choice import choose_layout
from ..layouts.padding_free import is_padding_free
from ..models.fast.choice import quicken_teacher
from ..models.loading.identity import is_checkpoint
from ..models.loading.weights import inherited_attention, load_teacher, should_shard
from ..types import Teacher
from .local import Borrowed, LocalTeacher
from .spec import Source, described
from .wrappers.prefetching import PrefetchingTeacher

_kept: ContextVar[dict[str, PreTrainedModel]] = ContextVar("kept teachers")


@contextmanager
def keeping_teachers() -> Iterator[None]:
    """Within it, runs that name the same teacher in the same way share one loaded model."""
    token = _kept.set({})
    try:
        yield
    finally:
        _kept.reset(token)


@dataclass(frozen=True, eq=False)
class Local(Source):
    PART = LocalTeacher
    TITLE = "A teacher in the job"
    REFUSALS = {
        "`processor_kwargs` has no effect without images, and a teacher that takes them. Leave it out.": (
            lambda spec, plan: (
                spec.entry.processor_kwargs not in (None, plan.args.teacher_processor_kwargs)
                and not spec.info.image_inputs
            )
        )
    }

    @classmethod
    def look_up(cls, entry: TeacherEntry, plan: Plan) -> Self:
        info, kwargs = described(entry, plan)
        if isinstance(entry.model, str):
            kwargs |= inherited_attention(info, kwargs, plan.student_kwargs)
        placement = entry.sharding, entry.offload, student_is_sharded(plan.args)
        return cls(entry, info, kwargs, shard=should_shard(entry.model, info, kwargs, *placement))

    def build(self, plan: Plan, loaded: Loaded) -> Teacher:
        assert self.info is not None
        if self._is_students_base(plan, loaded.student):
            if plan.terms:  # A check of forgetting has the base as its teacher too.
                note("The teacher is the student's base model, so it runs as the student with the adapter off.")
            return local_teacher(self, Borrowed(loaded.student, as_base=True), plan, loaded)
        entry, args = self.entry, plan.args
        kept = _kept.get({}) if isinstance(entry.model, str) else {}
        if (key := repr((self.name, self.kwargs, self.shard, entry.offload))) not in kept:
            kept[key] = load_teacher(entry.model, self.info, self.kwargs, self.shard, entry.offload, loaded.accelerator)
        model = kept[key]
        keep_quantized_layout(model)
        teacher = local_teacher(self, model, plan, loaded)
        # With padding, a larger batch would waste more work than it saves in launches and in fetching the weights.
        gains = entry.offload or is_sharded(model) or args.device.type == "cuda" or args.micro_batch_tokens is not None
        if gains and args.teacher_tokens_at_once and is_padding_free(teacher.layout):
            return PrefetchingTeacher(teacher, loaded.teachers_tokens)
        return teacher

    def _is_students_base(self, plan: Plan, student: PreTrainedModel | None) -> bool:
        source, kwargs, untouched = self.entry.model, self.kwargs, leaves_its_base_alone(student)
        if not isinstance(source, str):
            same = student is not None and any(source is module for module in student.modules())
            if same and not untouched:
                raise ValueError(
                    "The teacher is the very model that is being trained. Load a second copy as the teacher, or set "
                    "`teacher_model_kind`."
                )
            return same
        if not untouched or student is None or self.info is None:
            return False
        base = student.get_base_model()
        # Only if we have loaded both from one place, in one way, are their quantized weights known to be equal.
        loaded_alike = plan.student_is_named and all(
            kwargs.get(key) == plan.student_kwargs.get(key) for key in ("revision", "subfolder", "quantization_config")
        )
        trained = (name for name, weight in base.named_parameters() if weight.requires_grad)
        could_be = (
            source == base.config.name_or_path
            and all("lora_" in name or "modules_to_save" in name for name in trained)
            and getattr(base, "is_quantized", False) == ("quantization_config" in kwargs)
            and kwargs.get("dtype", "auto") in ("auto", base.dtype)
            and not self.entry.offload
            and self.shard == (world_size() > 1 and (student_is_sharded(plan.args) or is_sharded(student)))
        )
        # Under FSDP, only the first rank may hold the weights yet.
        return could_be and gathered([is_checkpoint(base, source, kwargs, self.info.config, loaded_alike)])[0]


def local_teacher(source: Source, model: PreTrainedModel, plan: Plan, loaded: Loaded) -> LocalTeacher:
    network, image_inputs = (
        model.student if isinstance(model, Borrowed) else model,
        source.info.image_inputs if source.info else None,
    )
    if network is model:
        quicken_teacher(plan.args, model)
    layout = choose_layout(plan, network, "teacher", image_inputs=image_inputs)
    decoder = FixedShapeDecoder("teacher", loaded.accelerator.device, plan.options.fixed_shape_decoding)
    return LocalTeacher(model, layout, loaded.accelerator.autocast, image_inputs, decoder)


def leaves_its_base_alone(student: PreTrainedModel) -> bool:
    """PiSSA and its kin rewrite the base weights, and trained biases stay on when the adapter is off."""
    configs = student.peft_config.values() if isinstance(student, PeftModel) else ()
    return bool(configs) and all(
        isinstance(c, LoraConfig)
        and c.bias == "none"
        and c.init_lora_weights in (True, False, "gaussian")
        and not c.layer_replication
        for c in configs
    )
