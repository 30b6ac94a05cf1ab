"""One attention call a layer, and the count of operators that follows from it."""

from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import TrainerCallback

from gkd_plus import AlignmentCollator, GKDConfig, GKDTrainer
from gkd_plus.core._compat import TrlGKDConfig, TrlGKDTrainer
from gkd_plus.layouts.choice import causal_layout
from gkd_plus.layouts.padded import PaddedLayout
from gkd_plus.models.fast import varlen
from gkd_plus.types import Row
from tests import tiny, watch
from tests.cuda_path import cuda_path
from tests.layouts.test_flat import TOKENS, logits_and_gradients

PADDED = PaddedLayout(torch.device("cpu"))
ROWS = AlignmentCollator(tiny.tokenizer()).rows(list(tiny.chats(4)))


def on_the_cuda_path(model, rows, **options):
    """Logits and gradients, how often the kernel ran, and on how many tokens."""
    with cuda_path(**options):
        packed = causal_layout(model, "student", True, PADDED).pack(rows)
        with watch.Operators() as operators:
            found = logits_and_gradients(model, packed)
    return found, operators.names().count("_varlen_attn"), packed.inputs["input_ids"].numel()


@pytest.mark.parametrize("opening", [0, varlen.LEAST_SHARED])
@pytest.mark.parametrize("kind", tiny.DENSE)
def test_one_call_has_the_padded_batchs_logits_and_gradients(kind, opening):
    model = tiny.model(kind, sliding_window=None).double().train()
    rows = [replace(row, input_ids=[7] * opening + row.input_ids, labels=[-100] * opening + row.labels) for row in ROWS]
    expected = logits_and_gradients(model, PADDED.pack(rows))
    model.activation_checkpointing_enable()
    found, calls, tokens = on_the_cuda_path(model, rows)
    assert_close(found, expected, rtol=1e-5, atol=1e-6)
    saved = sum(row.size for row in rows) - tokens
    assert calls == 2 * 2 and (saved >= 3 * opening if opening else saved == 0)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(TOKENS, min_size=1, max_size=4))
def test_any_rows_get_the_logits_that_they_have_alone(drawn):
    rows = [Row([token for token, _ in row], [token if on else -100 for token, on in row]) for row in drawn]
    model = tiny.model(layers=1)
    alone = [model(torch.tensor([row.input_ids])).logits[0, i - 1] for row in rows for i in row.supervised]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gkd_plus.models.fast.end_to_end.LEAST_SHARED", 1)
        (logits, _), calls, _ = on_the_cuda_path(model, rows)
    assert_close(list(logits), alone, rtol=1e-4, atol=1e-5)
    assert calls == 1


@pytest.mark.parametrize(
    ("dtype", "options", "applies"),
    [
        (torch.bfloat16, {}, True),
        ("autocast", {}, True),
        (torch.float32, {}, False),
        (torch.bfloat16, {"head_dim": 12}, False),
        (torch.bfloat16, {"head_dim": 264}, False),
        (torch.bfloat16, {"attention_dropout": 0.1}, False),
    ],
)
def test_the_kernel_is_chosen_only_where_it_applies(dtype, options, applies, caplog):
    model = tiny.model(**options).train().to(torch.float32 if dtype == "autocast" else dtype)
    with torch.autocast("cpu", enabled=dtype == "autocast", cache_enabled=False):
        assert on_the_cuda_path(model, ROWS, any_dtype=False)[1] == 2 * applies
    assert "Warning" not in caplog.text


class WrongGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, values: values.clone())
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(lambda out: out.roll(1, 0), "are off"), (WrongGradient.apply, "gradients are off"), (lambda _: 1 / 0, "Zero")],
)
def test_a_kernel_that_fails_its_check_is_dropped_with_one_warning(fault, cause, monkeypatch, caplog):
    model, kernel = tiny.model(), varlen.varlen_attention
    expected = logits_and_gradients(model, PADDED.pack(ROWS))
    monkeypatch.setattr(varlen, "varlen_attention", lambda *args, **kwargs: fault(kernel(*args, **kwargs)))
    with cuda_path():
        layout = causal_layout(model, "student", True, PADDED)
        for _ in range(2):
            assert_close(logits_and_gradients(model, layout.pack(ROWS)), expected, rtol=1e-4, atol=1e-5)
    assert caplog.text.count("the student attends row by row") == 1 and cause in caplog.text


def operators_in_a_step(folder, kinds, rows, layers, **options):
    """Of the second off-policy LoRA step, with its update. The first makes the checks."""
    counter = watch.Operators()

    class Counting(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            counter.__enter__() if state.global_step == 1 else counter.__exit__(None, None, None)

    models = [tiny.model("qwen2", layers=count, sliding_window=None, initializer_range=0.02) for count in layers]
    base = tiny.QUIET | {"lmbda": 0.0, "max_steps": 2, "activation_checkpointing": False, "max_grad_norm": 0.0}
    args = kinds[0](str(folder), **base, per_device_train_batch_size=rows, **options)
    data = Dataset.from_list(list(tiny.chats(rows)) * 2)
    parts = {"processing_class": tiny.tokenizer(), "peft_config": tiny.lora(), "callbacks": [Counting()]}
    with cuda_path():
        kinds[1](model=models[0], teacher_model=models[1], args=args, train_dataset=data, **parts).train()
    return len(counter.calls)


def test_a_step_has_fewer_operators_than_trls_in_one_micro_batch(tmp_path):
    """The layers are as many as in Qwen2.5-0.5B and -1.5B. TRL has the fewest when it takes all 16 rows at once."""
    trls = operators_in_a_step(tmp_path, (TrlGKDConfig, TrlGKDTrainer), 16, (24, 28))
    ours = operators_in_a_step(tmp_path, (GKDConfig, GKDTrainer), 16, (24, 28), micro_batch_tokens="auto")
    print(f"Operators: {ours:,} against {trls:,}")
    assert ours <= 0.9 * trls


def test_the_operators_do_not_grow_with_the_rows(tmp_path):
    few, many = (operators_in_a_step(tmp_path, (GKDConfig, GKDTrainer), rows, (2, 2)) for rows in (4, 64))
    assert few == many
