"""Builds the parts of a step from a plan and a loaded student, and keeps them up to date."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from accelerate import Accelerator
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from ..config.plan import Plan
from ..config.specs import Loaded
from ..core.distributed import neighbours, note
from ..core.stopwatch import Stopwatch
from ..core.tally import Tally
from ..generation.fixed_decoder import FixedShapeDecoder
from ..generation.settings import OwnSampler, Sampling
from ..generation.student import StudentWriter
from ..layouts.choice import choose_layout, padded_layout
from ..layouts.collated import AsCollatedLayout
from ..micro_batches.by_tokens import ByTokens
from ..micro_batches.shared_rows import SharedRows
from ..models.fast.choice import quicken_student
from ..models.scoring import Scorer
from ..models.tying import without_peft
from ..quantization.training import train_through
from ..rollouts.dataset import DatasetRollout
from ..rollouts.reused import ReusedRollout
from ..rollouts.sampled import SampledRollout
from ..step import Step
from ..teachers.local import LocalTeacher
from ..teachers.wrappers.reused_scores import ScoreReusingTeacher
from ..terms.divergence import DivergenceTerm
from ..terms.hidden import HiddenTerm
from ..terms.router import RouterTerm
from ..terms.sampled_tokens import SampledTokensTerm
from ..terms.whole_logits import WholeLogitsTerm
from ..types import COMPLETIONS, Teacher, Term
from .micro_batches import by_tokens


@dataclass(frozen=True)
class Schedule:
    """What a callback may change on a trainer between steps, beside the weights in its config."""

    beta: float
    lmbda: float = 0.0
    seq_kd: bool = False
    generation_config: GenerationConfig | None = None
    own_sampler: OwnSampler | None = None  # A subclass's `generate_on_policy_outputs`.
    own_loss: Callable[..., Tensor] | None = None  # A subclass's `generalized_jsd_loss`.
    divergence_scale: float = 1.0


@dataclass
class Parts:
    """A step, and what was built for it. `loaded` has those parts too, since a user may wrap them in the step."""

    plan: Plan
    step: Step
    loaded: Loaded
    by_tokens: ByTokens | None = None

    @property
    def sampled(self) -> SampledRollout | None:
        """None in a trainer that never samples."""
        return next(iter(self.loaded.all_of(SampledRollout)), None)

    @property
    def sampling(self) -> Sampling:
        return self.loaded.all_of(SampledRollout)[0].sampling

    @property
    def teacher_model(self) -> nn.Module | None:
        """None unless there is one teacher, and it is a model in the job that does not change."""
        entries, local = self.plan.entries, self.loaded.all_of(LocalTeacher)
        is_plain = len(entries) == 1 and entries[0].id is None and not self.plan.teacher_changes
        return local[0].model if local and is_plain else None

    @property
    def writing_teacher(self) -> Teacher | None:
        """None with tools too, since it would answer without them."""
        return self.step.teacher if COMPLETIONS in self.step.teacher.provides and not self.plan.toolbox else None

    def follow(self, schedule: Schedule) -> None:
        """Bring the built parts up to date with the trainer and its config."""
        plan, args, (term,) = self.plan, self.plan.args, self.loaded.all_of(DivergenceTerm)[:1]
        if (divergence := replace(args.divergence_spec(), beta=schedule.beta)) != term.divergence:
            term.divergence = divergence
        term.scale, term.ce_weight = schedule.divergence_scale, args.ce_weight or float(not plan.has_teacher)
        is_replaced = schedule.own_loss or plan.samples_tokens or not plan.has_teacher  # It is then only logged.
        term.distill_weight = 0.0 if is_replaced else args.distill_weight
        for hidden in self.loaded.all_of(HiddenTerm):
            hidden.weight = args.hidden_weight
        if schedule.own_loss is not None:
            own = next(iter(self.loaded.all_of(WholeLogitsTerm)), None) or self._add_own_loss(schedule.own_loss)
            own.function, own.beta, own.weight = schedule.own_loss, schedule.beta, args.distill_weight
        for sampled in self.loaded.all_of(SampledRollout):
            sampled.lmbda, sampled.seq_kd, sampled.teacher = schedule.lmbda, schedule.seq_kd, self.writing_teacher
            sampled.sampling = replace(sampled.sampling, config=schedule.generation_config, custom=schedule.own_sampler)
        for tokens in self.loaded.all_of(SampledTokensTerm):
            tokens.temperature = (self.sampling.config.do_sample and self.sampling.config.temperature) or 1.0
            tokens.policy_weight = args.policy_weight if plan.rewards else 0.0
            tokens.distill_weight = args.distill_weight if plan.samples_tokens else 0.0
            term.may_rest = bool(tokens.policy_weight or tokens.distill_weight)
            tokens.logs_entropy = term.may_rest and not (term.distill_weight or args.ce_weight)

    def _add_own_loss(self, function: Callable[..., Tensor]) -> WholeLogitsTerm:
        args, term = self.plan.args, WholeLogitsTerm(function)
        if args.sequence_parallel_size > 1:
            raise ValueError("Your `generalized_jsd_loss` needs whole rows. Leave out `sequence_parallel_size`.")
        if args.divergence != "jsd" or args.distill_temperature != 1:
            note("With your `generalized_jsd_loss`, `divergence` and `distill_temperature` change only the logs.")
        self.step.terms.append(term)
        self.loaded.parts.append(term)
        padded = padded_layout(self.plan, masked=True)
        self.step.layout = AsCollatedLayout(padded, without_peft(self.step.student.model), args.device)
        for teacher in self.loaded.all_of(LocalTeacher):
            teacher.layout = self.step.layout
        return term

    def terms_for_evaluation(self) -> list[Term]:
        """The term for sampled tokens holds only for rollouts, so the divergence takes its place."""
        (built,), of_rollouts = self.loaded.all_of(DivergenceTerm)[:1], self.loaded.all_of(SampledTokensTerm)
        weight = self.plan.args.distill_weight if self.plan.samples_tokens else built.distill_weight
        plain = replace(built, distill_weight=weight, may_rest=False)
        return [plain if term is built else term for term in self.step.terms if all(term is not x for x in of_rollouts)]

    def save(self, checkpoint: Path, steps_done: int, write: bool) -> None:
        self.step.teacher.save(checkpoint, write)
        if self.by_tokens is not None:
            self.by_tokens.save(checkpoint, write)
        for reuse in self.loaded.all_of(ReusedRollout):
            reuse.save(checkpoint, steps_done, write)

    def load(self, checkpoint: Path) -> None:
        for part in filter(None, [self.step.teacher, self.by_tokens, *self.loaded.all_of(ReusedRollout)]):
            part.load(checkpoint)


def loaded_with(plan: Plan, student: PreTrainedModel, accelerator: Accelerator) -> Loaded:
    """A command that needs no student gives None for it."""
    decoder = FixedShapeDecoder("student", plan.args.device, plan.options.fixed_shape_decoding)
    writer = StudentWriter(
        student, accelerator, plan.options.ds3_gather_for_generation, plan.student.image_inputs, decoder
    )
    return Loaded(student, accelerator, writer, teachers_tokens=lambda: plan.args.teacher_tokens_at_once)


def build_parts(plan: Plan, loaded: Loaded, router_weight: float = 0.0, teacher: Teacher | None = None) -> Parts:
    """All ranks must call this. A `teacher` that is built already takes the place of the plan's."""
    args, student, tally = plan.args, loaded.student, Tally(plan.args.device)
    if args.quantization_aware:
        train_through(student, args.quantization_aware)
    quicken_student(args, student, loaded.accelerator)
    layout = choose_layout(plan, student, "student", bool(router_weight), plan.student.image_inputs)
    loaded.log = tally.add
    loaded.teachers_tokens = lambda: (
        grouping.limits.teacher if grouping and grouping.limits else args.teacher_tokens_at_once
    )
    teacher = teacher or plan.teacher.build(plan, loaded)
    terms = [spec.build(plan, loaded) for spec in plan.terms] + [RouterTerm(router_weight)] * bool(router_weight)
    loaded.parts += [*teacher.walk(), *terms]
    step = Step(Scorer(student), DatasetRollout(), layout, teacher, terms, tally, Stopwatch(args.device))
    for spec in plan.rollouts:
        step.rollout = spec.build(step.rollout, plan, loaded)
        loaded.parts.append(step.rollout)
    for reuse in loaded.all_of(ReusedRollout):
        copies_heads = any(source.shard or source.entry.offload for source in plan.sources)
        step.teacher = ScoreReusingTeacher(teacher, reuse.ends_rollout, copies_heads)
    grouping = by_tokens(plan, step, loaded)
    step.grouping = grouping or step.grouping
    if args.sequence_parallel_size > 1:
        step.grouping = SharedRows(step.grouping, neighbours(args.sequence_parallel_size))
    return Parts(plan, step, loaded, grouping)
