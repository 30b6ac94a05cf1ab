"""The step and its parts, with no `Trainer`."""

import copy
import math
from dataclasses import replace

import pytest
import torch
from accelerate import Accelerator
from torch.testing import assert_close
from transformers import GenerationConfig

from gkd_plus import AlignmentCollator
from gkd_plus.core.tally import Tally
from gkd_plus.generation.settings import Sampling
from gkd_plus.generation.student import StudentWriter
from gkd_plus.layouts.padded import PaddedLayout
from gkd_plus.losses.divergences import Divergence
from gkd_plus.models.head import HeadReader, check_head
from gkd_plus.models.scoring import Scorer
from gkd_plus.rollouts.dataset import DatasetRollout
from gkd_plus.rollouts.sampled import SampledRollout
from gkd_plus.step import Step
from gkd_plus.teachers.local import LocalTeacher
from gkd_plus.terms.divergence import DivergenceTerm
from gkd_plus.terms.hidden import HiddenTerm
from gkd_plus.types import Teacher
from tests import reference, tiny, watch

CPU = torch.device("cpu")
COLLATOR = AlignmentCollator(tiny.tokenizer())
ROWS = COLLATOR.rows(list(tiny.chats(6)))


def padded(model):
    return PaddedLayout(CPU)


LAYOUTS = pytest.mark.parametrize("layout", [padded, tiny.flat])


def models():
    student, teacher = tiny.model(), tiny.model(seed=1, width=32, layers=4)
    return student, teacher


@LAYOUTS
@pytest.mark.parametrize("teachers_layout", [padded, tiny.flat])
@pytest.mark.parametrize("on_policy", [False, True])
def test_any_parts_give_the_plain_update(layout, teachers_layout, on_policy):
    student, teacher = models()
    plain, rollout, batch = copy.deepcopy(student), DatasetRollout(), COLLATOR(list(tiny.chats(6)))
    if on_policy:
        config = GenerationConfig(max_new_tokens=4, eos_token_id=list(range(2, tiny.VOCAB, 4)), pad_token_id=0)
        rollout = SampledRollout(StudentWriter(student, Accelerator(cpu=True)), None, Sampling(config, CPU))
        new = [plain.generate(torch.tensor([r.prompt]), config)[0, len(r.prompt) :].tolist() for r in ROWS]
        batch = COLLATOR.from_completions([row.prompt for row in ROWS], new)
    terms = [DivergenceTerm(Divergence("reverse_kl"), 0.7, ce_weight=0.3), DivergenceTerm(Divergence("tvd"), 2.0)]
    step = Step(Scorer(student), rollout, layout(student), LocalTeacher(teacher, teachers_layout(teacher)), terms)
    step.train(student, torch.optim.SGD(student.parameters(), 1.0), [ROWS[:2], ROWS[2:]], 0)

    first = {"divergence": "reverse_kl", "distill_weight": 0.7, "ce_weight": 0.0 if on_policy else 0.3}
    loss = reference.causal_loss(plain, teacher, batch, **first)
    (loss + reference.causal_loss(plain, teacher, batch, divergence="tvd", distill_weight=2.0)).backward()
    assert_close(tiny.weights(student), {name: p - p.grad for name, p in plain.named_parameters()})
    assert step.tally.flush()["share/student"] == on_policy


def test_micro_batches_run_on_a_device_that_cannot_be_read():
    """For padded rows transformers itself reads from the device, so `tests/ranks` watches our own calls there."""
    meta, (student, teacher) = torch.device("meta"), models()
    layouts = tiny.flat(student), tiny.flat(teacher)
    for layout in layouts:
        layout.model.device = meta
    terms = [
        DivergenceTerm(ce_weight=0.5, logs_accuracy=True),
        HiddenTerm(student, "layers", [(0, 1), (1, 3)], 1.0, "mse", True),
    ]
    terms[1].attach_projections((16, 32))
    local = LocalTeacher(teacher, layouts[1])
    scorer = Scorer(student, head=check_head(student, CPU, "student"))
    local.scorer.head = check_head(teacher, CPU, "teacher")
    student.to(meta).train(), teacher.to(meta)
    step = Step(scorer, DatasetRollout(), layouts[0], local, terms, Tally(meta))
    window = step.prepare([ROWS[:3], [replace(row, source="student") for row in ROWS[3:]]], 0)
    for rows in window.batches:
        loss = step.loss(student, rows, window.counts)
        loss.backward()
        step.tally.watch(loss)
    assert all(p.grad is not None for p in student.parameters())
    with pytest.raises(NotImplementedError, match="meta tensor"):  # The step's one read.
        step.tally.close_step(0)


def test_the_watch_on_logits_notices_a_head_that_is_not_swapped(monkeypatch):
    monkeypatch.setattr("gkd_plus.losses.single_pass._CPU_BLOCK_BYTES", 40 * tiny.VOCAB * 8)
    most = []
    for swapped in (True, False):
        student, teacher = models()
        scorer = Scorer(student, head=None if swapped else HeadReader(student, None))
        step = Step(
            scorer, DatasetRollout(), PaddedLayout(CPU), LocalTeacher(teacher, PaddedLayout(CPU)), [DivergenceTerm()]
        )
        with watch.Logits(tiny.VOCAB) as logits:
            step.loss(student, ROWS * 3).backward()
        most.append(logits.most_tokens)
    assert most[0] <= 40 < most[1]


def test_a_term_that_needs_what_the_teacher_lacks_is_refused():
    student, _ = models()
    step = Step(Scorer(student), DatasetRollout(), PaddedLayout(CPU), Teacher(), [DivergenceTerm()])
    with pytest.raises(ValueError, match=r"needs \['logits'\] from a teacher"):
        step.loss(student, ROWS)


def test_an_early_micro_batch_that_is_not_finite_stops_the_update():
    student, teacher = models()
    factors = iter([1.0, math.nan, 1.0])  # The first call checks the head.
    teacher.model.norm.register_forward_hook(lambda module, args, out: out * next(factors))
    before, layout = tiny.weights(student), PaddedLayout(CPU)
    step = Step(Scorer(student), DatasetRollout(), layout, LocalTeacher(teacher, layout), [DivergenceTerm()])
    with pytest.raises(FloatingPointError, match="step 5 on rank 0"):
        step.train(student, torch.optim.SGD(student.parameters(), 1.0), [ROWS[:3], ROWS[3:]], 4)
    assert_close(tiny.weights(student), before, rtol=0, atol=0)


def test_the_tally_keeps_any_number_of_names():
    tally = Tally()
    for step in range(2):
        tally.update({str(name): (torch.tensor(name * step), 1) for name in range(300)})
        tally.close_step(step)
    assert tally.flush() == {str(name): name / 2 for name in range(300)} and tally.flush() == {}
