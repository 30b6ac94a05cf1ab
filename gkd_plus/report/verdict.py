"""What the first task metric says of a run's student, in a few sentences."""

from .results import Column, Run
from .scores import difference

_LEAST_ROWS, _GROUPS_NAMED = 10, 3
_LEVEL = 0.05  # Two models are level if they differ by no more than this.


def verdict(run: Run) -> list[str]:
    student = run.column("student")
    if student is None or not student.values(run.metric):
        return []
    others = {"its base": run.column("base"), "the teacher": run.column("teacher")}
    compared = [
        _compared(student, other, name, run.metric)
        for name, other in others.items()
        if other and other.values(run.metric)
    ]
    groups = [_worst_groups(run), _small_groups(run)]
    sets = [f'On "{name}": {gain}' for name, each in run.sets.items() if (gain := _gain(each))]
    return list(filter(None, [_gain(run), *compared, *groups, *sets, _forgetting(run), _costs(run)]))


def _gain(run: Run) -> str:
    base, student, teacher = (run.score(role, run.metric) for role in ("base", "student", "teacher"))
    if base is None or student is None:
        return ""
    said = f"Training took {run.metric} from {base.value} to {student.value}"
    said += f" on {student.coverage}" if student.coverage else ""
    if teacher is None or run.sign * (teacher.mean - base.mean) <= 0:
        return f"{said}."
    closed = (student.mean - base.mean) / (teacher.mean - base.mean)
    if closed > 1:
        return f"{said}, past the teacher's {teacher.value}."
    if closed <= 0:
        return f"{said}. The teacher has {teacher.value}."
    return f"{said}, which closes {closed:.0%} of the gap to the teacher's {teacher.value}."


def _compared(student: Column, other: Column, name: str, metric: str) -> str:
    pairs = [
        (ours["scores"][metric], theirs["scores"][metric])
        for ours, theirs in zip(student.rows, other.rows, strict=False)
        if ours["prompt"] == theirs["prompt"] and metric in ours["scores"] and metric in theirs["scores"]
    ]
    if len(pairs) < _LEAST_ROWS:
        return f"There are too few rows ({len(pairs)}) to tell the student from {name}."
    found = difference(pairs)
    if found.low > 0 or found.high < 0:
        return f"The student is {'above' if found.low > 0 else 'below'} {name}: the difference is {found}."
    if found.low >= -_LEVEL and found.high <= _LEVEL:
        return f"The student is level with {name}: the difference is {found}."
    return f"There are too few rows ({len(pairs):,}) to tell the student from {name}: the difference is {found}."


def _worst_groups(run: Run) -> str:
    overall, named = run.score("student", run.metric), []
    for name, group in list(run.groups.items())[:_GROUPS_NAMED]:
        if (score := group.score(run.metric)) and overall and run.sign * (score.mean - overall.mean) < 0:
            named.append(f'"{name}" with {score} on {_rows(len(group.rows))}')
    return f"Its worst {'groups are' if named[1:] else 'group is'} {'; '.join(named)}." if named else ""


def _small_groups(run: Run) -> str:
    small = [f'"{name}"' for name, group in run.groups.items() if len(group.rows) < _LEAST_ROWS]
    more = f" and {len(small) - _GROUPS_NAMED} more" if small[_GROUPS_NAMED:] else ""
    names = ", ".join(small[:_GROUPS_NAMED]) + more
    return f"With fewer than {_LEAST_ROWS} rows, little can be said of {names}." if small else ""


def _forgetting(run: Run) -> str:
    if run.forgetting is None:
        return ""
    overlap, divergence = (run.forgetting.score(name) for name in ("token_f1", "divergence"))
    return (
        f"On {len(run.forgetting.rows):,} prompts outside the task, its answers have a token_f1 of {overlap} against "
        f"its base's, and its KL divergence from the base is {divergence} a token."
    )


def _costs(run: Run) -> str:
    said = []
    for role in ("student", "teacher"):
        costs = run.costs.get(role, {})
        size, speed = costs.get("parameters"), costs.get("tokens_a_second")
        facts = [size and f"has {_count(size)} parameters", speed and f"wrote {speed:,.0f} tokens a second here"]
        facts += [f"read {costs['rows_a_second']:,.0f} rows a second here"] if "rows_a_second" in costs else []
        said += [f"The {role} {' and '.join(filter(None, facts))}."] if any(facts) else []
    return " ".join(said)


def _count(number: int) -> str:
    unit, name = next((each for each in ((1e9, " billion"), (1e6, " million")) if number >= each[0]), (1, ""))
    return f"{number / unit:.3g}{name}" if name else f"{number:,}"


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"
