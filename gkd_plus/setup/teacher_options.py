"""The options for a teacher on a server, for the student as its own teacher, and for what a teacher alone sees."""

from dataclasses import dataclass
from string import Formatter

from ..servers.client import checked_url
from .option_checks import check_choice, check_range, each_of, option, refuse_unless_default

_USUAL_K = 20  # The most that vLLM gives unless it is started with `--max-logprobs`.


@dataclass(kw_only=True)
class TeacherKindOptions:
    """For a teacher that is not another model in the job."""

    teacher_model_server_url: dict[str, str] | str | None = option(
        None, "The vLLM or SGLang server that runs the teacher, or {teacher id: address}."
    )
    teacher_server_timeout: float = option(300.0, "For how many seconds a request to it is waited for and tried again.")
    distillation_mode: str | None = option(
        None, "`full_logits`, `topk_logits` or `sampled_token`. Left out, the loss uses all that the teacher gives."
    )
    loss_top_k: int | None = option(
        None, "For `topk_logits`, or a server that gives log-probabilities: how many tokens. Left out, it is 20."
    )
    loss_add_tail: bool = option(True, "The tokens outside the top k share one bucket. False renormalises over the k.")
    teacher_model_kind: dict[str, str] | str | None = option(
        None, "The student as its own teacher: its `base`, its `live` weights or their `ema`. Or {teacher id: kind}."
    )
    teacher_update_rate: float = option(0.05, "For `ema`: the student's share in each update of the average.")
    teacher_sync_steps: int = option(1, "For `ema`: the number of steps between those updates.")

    @property
    def teachers_k(self) -> int:
        """How many of a teacher's likeliest tokens count, where not all do. 0 stands for the sampled token alone."""
        return 0 if self.distillation_mode == "sampled_token" else self.loss_top_k or _USUAL_K

    def _check_teacher_kinds(self) -> None:
        check_choice(self, "distillation_mode", (None, "full_logits", "topk_logits", "sampled_token"))
        for url in each_of(self.teacher_model_server_url):
            checked_url(str(url))
        kinds = each_of(self.teacher_model_kind)
        if unknown := [kind for kind in kinds if kind not in ("base", "live", "ema")]:
            raise ValueError(f"`teacher_model_kind` is {unknown[0]!r}. Choose one of: base, live, ema.")
        check_range(self, "teacher_server_timeout", 0.1)
        check_range(self, "loss_top_k", 0)
        check_range(self, "teacher_update_rate", 0, 1)
        check_range(self, "teacher_sync_steps", 1)
        if self.loss_top_k == 1 and not self.loss_add_tail:
            raise ValueError("Over one token with no tail, both models always agree. Raise `loss_top_k`.")
        if "ema" not in kinds:
            refuse_unless_default(self, "`teacher_model_kind: ema`", "teacher_update_rate", "teacher_sync_steps")


@dataclass(kw_only=True)
class TeacherPromptOptions:
    """What the teacher alone sees."""

    teacher_system_prompt: str | None = option(None, "A system prompt for the teacher. It goes before a row's own.")
    use_privileged_context: bool = option(False, "Show the teacher a column that the student does not see.")
    privileged_context_column: str = option("privileged_context", "That column.")
    teacher_prompt_template: str | None = option(
        None,
        "The teacher's version of the last user turn, made from `{prompt}` and `{privileged_context}`. Left out, the "
        "context follows the prompt after a blank line.",
    )
    align_tokenizers: bool = option(False, "Allow a teacher with another tokenizer. It keeps its own chat template.")
    teacher_max_length: int | None = option(
        None, "The most tokens in a row with the teacher's own prompt or tokenizer. Default: all that it has room for."
    )

    @property
    def prompts_teacher(self) -> bool:
        return bool(self.teacher_system_prompt or self.use_privileged_context or self.teacher_prompt_template)

    def _check_teacher_prompt(self) -> None:
        check_range(self, "teacher_max_length", 2)
        if not self.use_privileged_context:
            refuse_unless_default(self, "`use_privileged_context`", "privileged_context_column")
        if not (self.prompts_teacher or self.align_tokenizers):
            refuse_unless_default(self, "a prompt or a tokenizer of the teacher's own", "teacher_max_length")
        wanted = {"prompt", "privileged_context"} if self.use_privileged_context else {"prompt"}
        if self.teacher_prompt_template is not None and _fields_of(self.teacher_prompt_template) != wanted:
            raise ValueError(
                "`teacher_prompt_template` must hold `{prompt}`, and `{privileged_context}` exactly if "
                "`use_privileged_context` is on. Double any other brace."
            )


def _fields_of(template: str) -> set[str] | None:
    try:
        return {name for _, name, _, _ in Formatter().parse(template) if name is not None}
    except ValueError:
        return None
