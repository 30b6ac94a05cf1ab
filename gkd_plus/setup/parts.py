"""Builds the parts of a step from a plan and a loaded student."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from accelerate import Accelerator
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from ..distributed import note
from ..evaluation.loss import LossEvaluation
from ..evaluation.sampler import EvaluationSampler
from ..evaluation.samples import SampleEvaluation
from ..evaluation.text import behaviour
from ..generation.fixed_decoder import FixedShapeDecoder
from ..generation.sampling import Writer
from ..generation.settings import OwnSampler, Sampling
from ..generation.student import StudentWriter
from ..layouts.collated import AsCollatedLayout
from ..micro_batches.by_tokens import ByTokens
from ..models.scoring import Scorer
from ..models.tying import without_peft
from ..rollouts.dataset import DatasetRollout
from ..rollouts.sampled import SampledRollout
from ..rollouts.tools import ToolUse
from ..step import Step, Window
from ..stopwatch import Stopwatch
from ..tally import Tally
from ..teachers.local import LocalTeacher
from ..terms.divergence import DivergenceTerm
from ..terms.hidden import HiddenTerm, hidden_terms
from ..terms.router import RouterTerm
from ..terms.sampled_tokens import SampledTokensTerm
from ..terms.whole_logits import WholeLogitsTerm
from ..types import COMPLETIONS, Teacher, Term
from .encoders import encoder_of
from .layouts import choose_layout, padded_layout
from .micro_batches import by_tokens
from .models import ready_student
from .plan import Plan
from .rollouts import SampleLearning, add_sample_learning
from .sampling import sampling_of, with_room_for
from .speed import quicken_student
from .teachers import build_teacher, combined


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
    """A step, and the parts that were built for it. They are kept here too, since a user may wrap those in the step."""

    plan: Plan
    step: Step
    teachers: list[Teacher]  # One for each of the plan's, without any routing or prompt around it.
    divergence: DivergenceTerm
    hidden: list[HiddenTerm]
    student_writer: StudentWriter
    sampled: SampledRollout | None  # None in a trainer that never samples.
    learning: SampleLearning | None = None
    own_loss: WholeLogitsTerm | None = None
    by_tokens: ByTokens | None = None
    teacher_samples: dict[str, list[int]] = field(default_factory=dict)  # Kept between evaluations.

    @property
    def teacher_model(self) -> nn.Module | None:
        """None unless there is one teacher, and it is a model in the job that does not change."""
        teacher = self.teachers[0] if self.teachers and not self.plan.teacher_ids else None
        return teacher.model if isinstance(teacher, LocalTeacher) and not self.plan.teacher_changes else None

    @property
    def writing_teacher(self) -> Writer | None:
        teacher = self.step.teacher
        if self.plan.toolbox is not None:  # It would answer without the tools.
            return None
        return teacher if COMPLETIONS in teacher.provides and isinstance(teacher, Writer) else None

    def follow(self, schedule: Schedule) -> None:
        """Bring the built parts up to date with the trainer and its config."""
        args, term = self.plan.args, self.divergence
        term.divergence, term.scale = args.divergence_spec(schedule.beta), schedule.divergence_scale
        if self.plan.has_teacher:
            term.distill_weight, term.ce_weight = args.distill_weight, args.ce_weight
        else:
            term.distill_weight, term.ce_weight = 0.0, args.ce_weight or 1.0
        for hidden in self.hidden:
            hidden.weight = args.hidden_weight
        if schedule.own_loss is not None:
            self._use_own_loss(schedule.own_loss, schedule.beta)
        if self.sampled is not None:
            self.sampled.lmbda, self.sampled.seq_kd = schedule.lmbda, schedule.seq_kd
            self.sampled.teacher = self.writing_teacher
            config, custom = schedule.generation_config, schedule.own_sampler
            self.sampled.sampling = replace(self.sampled.sampling, config=config, custom=custom)
        if self.learning is not None:
            self._follow_for_samples(self.learning.term)

    def _follow_for_samples(self, term: SampledTokensTerm) -> None:
        args, config = self.plan.args, self.sampling.config
        term.temperature = (config.do_sample and config.temperature) or 1.0
        term.policy_weight = args.policy_weight if self.plan.rewards else 0.0
        if self.plan.samples_tokens:
            term.distill_weight, self.divergence.distill_weight = args.distill_weight, 0.0
        self.divergence.may_rest = bool(term.policy_weight or term.distill_weight)
        term.logs_entropy = self.divergence.may_rest and not (self.divergence.distill_weight or args.ce_weight)

    def _use_own_loss(self, function: Callable[..., Tensor], beta: float) -> None:
        """It takes the place of the divergence, which is then only logged."""
        args = self.plan.args
        if self.own_loss is None:
            if args.divergence != "jsd" or args.distill_temperature != 1:
                note("With your `generalized_jsd_loss`, `divergence` and `distill_temperature` change only the logs.")
            self.own_loss = WholeLogitsTerm(function)
            self.step.terms.append(self.own_loss)
            padded = padded_layout(self.plan, masked=True)
            self.step.layout = AsCollatedLayout(padded, without_peft(self.step.student.model), args.device)
            for teacher in self.teachers:
                if isinstance(teacher, LocalTeacher):
                    teacher.layout = self.step.layout
        self.own_loss.function, self.own_loss.beta, self.own_loss.weight = function, beta, args.distill_weight
        self.divergence.distill_weight = 0.0

    @property
    def sampling(self) -> Sampling:
        assert self.sampled is not None, "This trainer never samples."
        return self.sampled.sampling

    def evaluation_sampler(self, longest_answer: int = 0) -> EvaluationSampler | None:
        """The `longest_answer` of the evaluation set is in tokens."""
        if self.sampled is None or self.plan.generation is None:
            return None
        sampling = self.sampling.at_temperature(self.plan.generation.eval_temperature)
        sampling = with_room_for(self.plan, sampling, longest_answer)
        teacher = self.sampled.teacher if self.plan.scores_any_row else None
        tools = self.sampled.tools and replace(self.sampled.tools, log=lambda name, total, count: None)
        return EvaluationSampler(self.student_writer, teacher, sampling, self.plan.args.seed, tools, longest_answer > 0)

    def loss_evaluation(self, sampler: EvaluationSampler | None) -> LossEvaluation:
        step = self.step
        if self.learning is not None:  # Its term holds only for rollouts. The divergence takes its place.
            weight = self.plan.args.distill_weight if self.own_loss is None else 0.0
            plain = replace(self.divergence, distill_weight=weight, may_rest=False)
            step = step.apart([plain if t is self.divergence else t for t in step.terms if t is not self.learning.term])
        return LossEvaluation(step, sampler if self.plan.scores_any_row else None)

    def sample_evaluation(self, sampler: EvaluationSampler, source: str = "student") -> SampleEvaluation:
        judge = self.step if self.plan.scores_any_row and source == "student" else None
        tokenizer, divergence = self.plan.student.tokenizer, self.divergence.divergence
        task = self.plan.metrics, self.plan.question_of, self.plan.answer_of
        known = {} if self.plan.teacher_changes else self.teacher_samples
        return SampleEvaluation(sampler, source, tokenizer, judge, divergence, known, *task)

    def save(self, checkpoint: Path, steps_done: int, write: bool) -> None:
        self.step.teacher.save(checkpoint, write)
        if self.by_tokens is not None:
            self.by_tokens.save(checkpoint, write)
        if self.learning is not None and self.learning.reuse is not None:
            self.learning.reuse.save(checkpoint, steps_done, write)

    def load(self, checkpoint: Path) -> None:
        self.step.teacher.load(checkpoint)
        if self.by_tokens is not None:
            self.by_tokens.load(checkpoint)
        if self.learning is not None and self.learning.reuse is not None:
            self.learning.reuse.load(checkpoint)

    def log_samples(self, window: Window) -> None:
        """How the samples that the student trains on behave, which is where a collapse shows first."""
        if self.sampled is None or not self.sampled.lmbda:
            return
        rows = [row for batch in window.batches for row in batch if row.source == "student"]
        measures = [behaviour([row.labels[i] for i in row.supervised], self.sampling.stop_ids) for row in rows]
        for name in ("stop_rate", "length", "repetition"):
            self.step.tally.add(f"sample_{name}", sum(each[name] for each in measures), len(rows))


def build_parts(
    plan: Plan,
    student: PreTrainedModel,
    accelerator: Accelerator,
    router_weight: float = 0.0,
    logs_accuracy: bool = False,
) -> Parts:
    """All ranks must call this."""
    args, generation = plan.args, plan.generation
    ready_student(plan, student)
    quicken_student(args, student, accelerator)
    layout = choose_layout(plan, student, "student", bool(router_weight), plan.student.eyes)
    teachers = [build_teacher(plan, each, student, accelerator) for each in plan.teachers]

    divergence, hidden = DivergenceTerm(logs_accuracy=logs_accuracy), []
    if args.hidden_weight and plan.teachers and (info := plan.teachers[0].info):
        options = args.hidden_weight, args.hidden_loss, args.hidden_normalize
        hidden = hidden_terms(student, info.config, plan.layer_maps, *options)
    terms: list[Term] = [divergence, *hidden]
    if router_weight:
        terms.append(RouterTerm(router_weight))

    gathers = generation is None or generation.ds3_gather_for_generation
    decoder = FixedShapeDecoder("student", args.device, plan.options.fixed_shape_decoding)
    writer = StudentWriter(student, accelerator, gathers, plan.student.eyes, decoder)
    sampled = None
    if generation is not None:
        sampling = sampling_of(plan, student.generation_config)
        sampled = SampledRollout(writer, None, sampling, generation.lmbda, generation.seq_kd, args.seed)
        if getattr(args, "use_vllm", False):
            from ..rollouts.vllm import VllmSampler  # Importing it starts vLLM's own imports.

            sampled.student = VllmSampler(student, accelerator, plan.processing_class, args, plan.longest_sampled_row)

    def teachers_tokens() -> int:
        return grouping.limits.teacher if grouping and grouping.limits else args.teacher_tokens_at_once

    rollout, teacher = sampled or DatasetRollout(), combined(plan, teachers, teachers_tokens)
    step = Step(Scorer(student), rollout, layout, teacher, terms, Tally(args.device), Stopwatch(args.device))
    samples = plan.generates or plan.options.eval_generate
    grouping = by_tokens(plan, step, teachers, accelerator, keeps=decoder.is_on and samples)
    step.grouping = grouping or step.grouping
    if sampled is not None and plan.toolbox is not None:
        sampled.tools = ToolUse(plan.toolbox, encoder_of(plan, True), args.max_tool_calling_iterations, step.tally.add)
    learning = add_sample_learning(plan, step, sampled.tools if sampled else None)
    return Parts(plan, step, teachers, divergence, hidden, writer, sampled, learning, by_tokens=grouping)
