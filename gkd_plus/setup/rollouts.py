"""Plans rewards, reuse and the term for sampled tokens, and adds them to a step."""

from dataclasses import dataclass

from ..evaluation.metrics import resolve_rewards
from ..evaluation.rewards import RewardFunctions
from ..generation.settings import FILTERS
from ..rollouts.reused import ReusedRollout
from ..rollouts.rewarded import RewardedRollout
from ..rollouts.tools import ToolUse
from ..step import Step
from ..teachers.remembering import RememberingTeacher
from ..terms.sampled_tokens import SampledTokensTerm
from ..types import Row
from .plan import Plan
from .tools import learn_to_parse, template_for_tools, toolbox_of


@dataclass
class SampleLearning:
    """The parts for whatever learns from the student's tokens themselves."""

    term: SampledTokensTerm
    rewards: RewardFunctions | None = None
    reuse: ReusedRollout | None = None


def add_sample_learning(plan: Plan, step: Step, tools: ToolUse | None) -> SampleLearning | None:
    """Wraps the step's rollout and teacher, and adds a term, as far as the options ask for any of that."""
    options = plan.generation
    if options is None or not (plan.rewards or options.num_iterations > 1 or plan.samples_tokens):
        return None
    high = options.epsilon if options.epsilon_high is None else options.epsilon_high
    term = SampledTokensTerm(plan.compatibility.vocab, most_weight=options.distillation_is_clip)
    term.clip, term.remembers = (1 - options.epsilon, 1 + high), options.num_iterations > 1
    step.terms.append(term)
    parts = SampleLearning(term)
    if plan.rewards:
        task = plan.student.tokenizer, plan.question_of, lambda cells: plan.answer_of(Row([], [], columns=cells))
        parts.rewards = RewardFunctions(plan.rewards, *task, tools, step.tally.add)
        weights = zip(plan.rewards, options.reward_weights or [1.0] * len(plan.rewards), strict=True)
        group = options.num_generations, options.scale_rewards
        step.rollout = RewardedRollout(
            step.rollout, parts.rewards, {f.name: w for f, w in weights}, *group, step.tally.add
        )
    if options.num_iterations > 1:
        step.rollout = parts.reuse = ReusedRollout(step.rollout, options.num_iterations, term.take)
        copies = plan.args.teacher_offload or any(each.shard for each in plan.teachers)
        step.teacher = RememberingTeacher(step.teacher, parts.reuse.ends_rollout, copies)
    return parts


def plan_rollouts(plan: Plan) -> None:
    if (options := plan.generation) is None:
        return
    plan.rewards, plan.toolbox = resolve_rewards(options.reward_funcs), toolbox_of(options)
    if plan.toolbox is not None:
        for model in (plan.student, *(each.info for each in plan.teachers if each.aligner and each.info)):
            model.template_kwargs = template_for_tools(model.tokenizer, model.name)
        learn_to_parse(plan.student.tokenizer)
    if options.num_iterations > 1:  # Dropout would count as drift from the samples, and have tokens clipped.
        options.disable_dropout = True
    own = options.own_generation_settings()
    if (plan.rewards or plan.samples_tokens) and not (options.temperature and own.get("do_sample", True)):
        plan.compatibility.notes.append(
            "Warning: the samples are greedy, so those of one prompt earn the same reward, and `sampled_token` is not "
            "reverse KL. Set `temperature: 1`."
        )
    is_filtered = any(own.get(name, getattr(options, name)) not in (None, off) for name, off in FILTERS.items())
    if is_filtered and (plan.rewards or plan.samples_tokens):
        plan.compatibility.notes.append(
            "`top_p`, `top_k`, `min_p` and `repetition_penalty` change the samples, but not the probabilities in "
            "the loss. The gradient of `sampled_token` and of the policy term is then biased."
        )
