"""Whatever in a row does not reach the model as it was written is counted, and named before training.

A finding is a kind, or `kind:detail`.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

UNUSED = "unused"  # A column, or a field of a turn.
LOST = "lost"
CHANGED = "changed"
SPECIAL = "special"
UNKNOWN = "unknown"
NULLS = "nulls"
UNTEMPLATED = "untemplated"
EARLIER_TURNS = "earlier turns"
UNANSWERED = "unanswered"
PARTLY_MASKED = "partly masked"
TEACHER_CUT = "teacher cut"
CUT = "cut"
LEFT_OUT = "left out"  # The student would learn something that the row does not say. Its detail is why.

TOOLS, REASONING = "tools or tool calls", "reasoning"  # Details of `LOST`.

_MESSAGES = {
    LEFT_OUT: "Left out are {rows}, since {detail}",
    CUT: "{rows} or more are cut to the lengths that you have set.",
    LOST: "The chat template leaves out the {detail} of {rows}. To keep them, set `chat_template_path`.",
    CHANGED: "The chat template changes the {detail} of {rows}. `gkd-plus inspect` shows what the model sees.",
    SPECIAL: "The text of {rows} holds {detail}, which becomes that special token. Remove it unless you mean it.",
    UNKNOWN: "The tokenizer turns some characters of {rows} into its unknown token.",
    NULLS: "Null values in the tool calls or tools of {rows} are left out. To keep them, give those as JSON text.",
    UNTEMPLATED: "The `prompt` of {rows} is plain text, so it gets no chat template. To ask it as a user's turn, set "
    "`dataset_columns: {{question: prompt}}`, with `answer: completion` if there are answers.",
    EARLIER_TURNS: "Every step samples the last answer, so the earlier assistant turns and tool calls of {rows} never "
    "get a loss. To train on them, set `lmbda` below 1 without `seq_kd`, or split the conversations.",
    UNANSWERED: "No assistant turn follows the last turn of {rows}, so only the earlier assistant turns get a loss.",
    PARTLY_MASKED: "In {rows}, an assistant turn gets no loss because the one next to it has `weight: 0`.",
    TEACHER_CUT: "The teacher's own prompt is cut in {rows}: first its oldest turns, then the middle of its longest. "
    "To keep it whole, raise `teacher_max_length`.",
}


def finding(kind: str, detail: str) -> str:
    return f"{kind}:{detail}"


def reasons_to_leave_out(found: Iterable[str]) -> set[str]:
    return {each for each in found if each.startswith(LEFT_OUT)}


@dataclass
class Findings:
    counts: Counter[str] = field(default_factory=Counter)
    first_places: dict[str, str] = field(default_factory=dict)

    def add(self, found: Iterable[str], place: str) -> None:
        for each in found:
            self.counts[each] += 1
            self.first_places.setdefault(each, place)

    def messages(self, split: str) -> list[str]:
        """One for all unused columns and fields, and one for each other finding."""
        unused, messages = [], []
        for each, count in sorted(self.counts.items()):
            kind, _, detail = each.partition(":")
            if kind == UNUSED:
                unused.append(f"{detail} ({count:,} rows)")
            else:
                rows = f"{count:,} rows (first: {self.first_places[each]})"
                messages.append(_MESSAGES[kind].format(detail=detail, rows=rows))
        if unused:
            more = f" and {len(unused) - 20:,} more" if len(unused) > 20 else ""
            messages.append(f"Not shown to the model: {', '.join(unused[:20])}{more}.")
        return [f"{split} set: {message}" for message in messages]
