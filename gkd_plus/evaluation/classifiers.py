"""A classifier's answers to held-out rows, as the records that a report reads."""

import json
from collections.abc import Sequence

from ..data.texts import Cells
from ..encoders.tasks import Answer, OneLabel
from ..report.stored import Stored


def classifier_records(
    task: OneLabel, rows: Sequence[Cells], answers: list[Answer], teachers: list[Answer]
) -> list[Stored]:
    """The teacher's answers are the references only if no row has a label."""
    labels = {place: json.loads(row["label"]) for place, row in enumerate(rows) if row["label"]}
    right = dict(zip(labels, task.compare([answers[place] for place in labels], list(labels.values())), strict=True))
    references, records = labels or dict(enumerate(teachers)), []
    for place, (row, answer, agreement) in enumerate(zip(rows, answers, task.compare(answers, teachers), strict=True)):
        record: Stored = {"prompt": "\n\n".join(filter(None, [row["text"], row["text_pair"]]))}
        record["completion"] = task.shown(answer, row)
        record["reference"] = task.shown(references[place], row) if place in references else ""
        record["scores"] = ({task.metric: right[place]} if place in right else {}) | {"agreement": agreement}
        records.append(record | {"is_label": type(task) is OneLabel, "reference_is_teachers": not labels})
    return records
