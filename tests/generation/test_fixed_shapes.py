"""Decoding with fixed shapes, as it is and replayed, against `generate` and the plain loop."""

import weakref
from contextlib import nullcontext
from itertools import chain

import pytest
import torch
from accelerate import Accelerator
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st
from peft import get_peft_model
from torch.testing import assert_close

from gkd_plus.generation import fixed_decoder
from gkd_plus.generation.fixed_batch import FixedBatch
from gkd_plus.generation.fixed_decoder import FixedShapeDecoder
from gkd_plus.generation.sampling import sample
from gkd_plus.generation.student import StudentWriter
from gkd_plus.layouts.choice import causal_layout
from gkd_plus.layouts.padded import PaddedLayout
from gkd_plus.teachers.local import LocalTeacher
from gkd_plus.types import Row
from tests import tiny, watch
from tests.cuda_path import READS, Graph, cuda_path
from tests.generation.test_sampling import PROMPTS, STOPS, one_by_one, settings

CPU = torch.device("cpu")
ROWS = [Row(prompt, prompt, prompt) for prompt in PROMPTS]
ALL_FILTERS = {
    "do_sample": True,
    "temperature": 0.8,
    "top_k": 9,
    "top_p": 0.9,
    "min_p": 0.05,
    "repetition_penalty": 1.3,
}


def fixed(model, prompts, sampling, seed=0, decoder=None):
    decoder = decoder or FixedShapeDecoder("student", CPU, True)
    completions = sample(model, prompts, sampling, seed, decoder=decoder)
    assert decoder.is_on and decoder._is_checked
    return completions


@pytest.mark.parametrize("path", [nullcontext, cuda_path])
@pytest.mark.parametrize("kind", tiny.DENSE)
def test_greedy_output_equals_generates(kind, path):
    model = tiny.model(kind, sliding_window=None, attn_implementation="eager" if path is nullcontext else "sdpa")
    expected = list(one_by_one(model))
    with path():
        causal_layout(model, "student", True, PaddedLayout(CPU))
        assert fixed(model, [*PROMPTS, PROMPTS[0]], settings()) == [*expected, expected[0]]


@examples(derandomize=True, deadline=None, max_examples=15)
@given(st.data())
def test_a_kept_decoder_gives_the_plain_loops_output_as_rows_end_and_the_cache_grows(data):
    model, prompts = tiny.model(layers=1), st.lists(st.lists(st.integers(5, 9), min_size=1, max_size=9), max_size=7)
    with cuda_path(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(fixed_decoder, "LEAST_ROOM", 4)
        decoder = FixedShapeDecoder("student", CPU)
        for _ in range(3):
            config = {"eos_token_id": data.draw(st.sampled_from([None, STOPS[::2]]))}
            config["repetition_penalty"] = data.draw(st.sampled_from([1.0, 3.0]))
            options = {"batch_size": data.draw(st.integers(1, 7)), "max_length": data.draw(st.integers(5, 25))}
            sampling, asked = settings(config, **options, banned=(4, 11), vocab=300), data.draw(prompts)
            assert fixed(model, asked, sampling, decoder=decoder) == sample(model, asked, sampling, 0)


def test_draws_follow_generates_distribution_under_all_four_filters():
    model, config = tiny.model(layers=1), ALL_FILTERS | {"max_new_tokens": 2, "eos_token_id": None}
    sampling = settings(config | {"forced_bos_token_id": 9}, batch_size=4000)
    asked = settings(config).config
    outputs = model.generate(torch.tensor([[5, 6, 9]]), asked, output_scores=True, return_dict_in_generate=True)
    expected = outputs.scores[0][0].softmax(-1)
    found = torch.tensor(fixed(model, [[5, 6]] * 4000, sampling))[:, 1].bincount(minlength=tiny.VOCAB) / 4000
    assert ((found > 0) == (expected > 0)).all() and (found > 0).sum() > 2
    assert_close(found, expected, atol=0.03, rtol=0)


def test_samples_depend_on_the_seed_and_not_on_what_is_replayed_or_kept():
    model, sampling = tiny.model(), settings(ALL_FILTERS)
    expected = fixed(model, PROMPTS, sampling, 1)
    with cuda_path():
        decoder = FixedShapeDecoder("student", CPU)
        first, other, again = (fixed(model, PROMPTS, sampling, seed, decoder) for seed in (1, 2, 1))
    assert expected == first == again != other and Graph.replays > 10


def test_each_token_has_the_same_operators_shapes_and_addresses_and_no_read(monkeypatch):
    model, tokens, step = tiny.model("qwen2", sliding_window=None), [], FixedBatch.step
    decoder = FixedShapeDecoder("student", CPU, True)
    sampling = settings(ALL_FILTERS | {"eos_token_id": [4]}, banned=(4,))
    fixed(model, PROMPTS, sampling, decoder=decoder)

    def watched(batch, model):
        own = [each for each in vars(batch).values() if isinstance(each, torch.Tensor)]
        lasting = {each.data_ptr() for each in chain(own, batch.tensors.values(), model.parameters())}
        with watch.ReadsAndCollectives() as reads, watch.Operators() as operators:
            step(batch, model)
        assert not reads.take() and not (READS - {"lift_fresh"}) & set(operators.names())
        # The other tensors last for one token, and a graph's pool gives them their addresses.
        tokens.append([(name, [(size, at in lasting and at) for size, at in used]) for name, used in operators.calls])

    monkeypatch.setattr(FixedBatch, "step", watched)
    fixed(model, PROMPTS, sampling, decoder=decoder)
    assert len(tokens) == 11 and all(each == tokens[0] for each in tokens)


def test_one_long_sample_does_not_cost_a_whole_batch():
    model, sizes = tiny.model(), []
    prompts = [[5]] + [[6 + i] * 38 for i in range(15)]
    decoder, sampling = FixedShapeDecoder("student", CPU, True), settings({"eos_token_id": None, "max_new_tokens": 40})
    fixed(model, [], sampling, decoder=decoder)
    model.lm_head.register_forward_hook(lambda _, args, out: sizes.append(len(out)))
    fixed(model, prompts, settings({"eos_token_id": None, "max_new_tokens": 40}, max_length=41), decoder=decoder)
    assert sizes == [16] * 9 + [1] * 31


@pytest.mark.parametrize("has_room", [True, False])
@pytest.mark.parametrize("lora", [True, False])
def test_graphs_are_kept_where_memory_allows_and_read_each_steps_weights(lora, has_room, monkeypatch):
    monkeypatch.setattr(
        "gkd_plus.core.device_memory.free_and_total", lambda device: (1 << 30 if has_room else 0, 1 << 30)
    )
    model = get_peft_model(tiny.model("qwen2", sliding_window=None), tiny.lora()) if lora else tiny.model()
    frozen = {name: weight.clone() for name, weight in model.named_parameters() if not weight.requires_grad}
    recorded, written, sampling = [], [], settings({"eos_token_id": None})
    with cuda_path():
        writer = StudentWriter(model, Accelerator(cpu=True), decoder=FixedShapeDecoder("student", CPU))
        for _ in range(3):
            written.append(writer.completions(ROWS, sampling, 0))
            assert written[-1] == sample(model, PROMPTS, sampling, 0)
            recorded.append(Graph.made)
            for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
                weight.data += 0.1 * torch.randn_like(weight)
    assert written[0] != written[1] != written[2] and writer.decoder.is_on
    assert recorded == ([2, 2, 2] if has_room else [2, 3, 4])  # The check has one of its own.
    assert has_room or not (writer._kept or writer.decoder._storage)
    assert_close({name: model.get_parameter(name) for name in frozen}, frozen, rtol=0, atol=0)


def test_graphs_are_dropped_when_the_weights_move():
    model, sampling = tiny.model(), settings({"eos_token_id": None})
    with cuda_path():
        decoder = FixedShapeDecoder("teacher", CPU)
        fixed(model, PROMPTS, sampling, decoder=decoder)
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
        assert fixed(model, PROMPTS, sampling, decoder=decoder) == sample(model, PROMPTS, sampling, 0)


def test_a_replay_under_autocast_casts_the_weights_as_they_are_now():
    model, sampling, found = tiny.model(), settings({"eos_token_id": None}), []
    with cuda_path():
        decoder = FixedShapeDecoder("teacher", CPU)
        for each in (decoder, decoder, FixedShapeDecoder("teacher", CPU)):
            with torch.autocast("cpu"):
                found.append(fixed(model, PROMPTS, sampling, decoder=each))
            model.lm_head.weight.data.copy_(tiny.model(seed=5).lm_head.weight)
    assert found[0] != found[1] == found[2]


def test_a_teacher_that_breaks_inside_a_replay_is_named():
    model, sampling = tiny.model(), settings({"eos_token_id": None})
    with cuda_path():
        teacher = LocalTeacher(model, PaddedLayout(CPU), decoder=FixedShapeDecoder("teacher", CPU))
        late = next(token for token in teacher.completions(ROWS, sampling, 0)[0][3:] if token > 40)
        model.model.embed_tokens.weight.data[late] = torch.nan
        with pytest.raises(FloatingPointError, match="while it samples"):
            teacher.completions(ROWS, sampling, 0)
    assert Graph.made == 2


def ignore_the_mask(patch, model):
    patch.setattr("gkd_plus.generation.fixed_cache._FixedLayer.get_seq_length", lambda layer: 0 * layer.column[0])


def read_from_the_device(patch, model):
    model.model.norm.register_forward_hook(lambda module, args, out: out * bool(out.isfinite().all()))


@pytest.mark.parametrize(("fault", "cause"), [(ignore_the_mask, "logits are off"), (read_from_the_device, "capturing")])
def test_a_decoder_that_fails_its_check_falls_back_with_one_warning(fault, cause, monkeypatch, caplog):
    model = tiny.model()
    expected = list(one_by_one(model))
    fault(monkeypatch, model)
    with cuda_path():
        decoder = FixedShapeDecoder("student", CPU)
        assert [sample(model, PROMPTS, settings(), 0, decoder=decoder) for _ in range(2)] == [expected] * 2
    assert caplog.text.count("decodes without fixed shapes") == 1 and cause in caplog.text and not decoder._storage


@pytest.mark.parametrize(
    ("kind", "options", "config"),
    [
        ("bloom", {}, {}),
        ("t5", {}, {}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, {}),
        ("llama", {}, {"no_repeat_ngram_size": 2}),
    ],
)
def test_where_it_cannot_apply_a_user_who_asked_is_told_once(kind, options, config, caplog):
    model, sampling = tiny.model(kind, **options), settings(config)
    with cuda_path():
        for decoder in (FixedShapeDecoder("student", CPU), *[FixedShapeDecoder("student", CPU, True)] * 2):
            assert sample(model, PROMPTS, sampling, 0, decoder=decoder) == sample(model, PROMPTS, sampling, 0)
    assert caplog.text.count("`fixed_shape_decoding` does not apply") == 1 and not Graph.made


@pytest.mark.parametrize("option", [None, False])
def test_it_serves_the_student_the_teacher_and_evaluation_unless_turned_off(zoo, tmp_path, option):
    options = {"lmbda": 0.5, "seq_kd": True, "temperature": 0.0, "gradient_accumulation_steps": 4, "max_steps": 2}
    options |= {"eval_generate": True, "data": tiny.chats(32), "learning_rate": 0.05}

    def run(**more):
        trainer = tiny.gkd(zoo, tmp_path, trainer={"peft_config": tiny.lora()}, **options, **more)
        weights, Graph.replays = tiny.trained(trainer), 0
        return trainer.distillation_parts, (weights, trainer.evaluate(tiny.chats(3))["eval_sample_divergence"])

    parts, expected = run()
    assert not parts.loaded.writer.decoder.is_on
    with cuda_path():
        parts, found = run(fixed_shape_decoding=option)
    assert_close(found, expected, rtol=1e-4, atol=1e-5)
    used = [
        each.decoder._is_checked and each.decoder.is_on
        for each in (parts.loaded.writer, parts.loaded.all_of(LocalTeacher)[0])
    ]
    assert [*used, Graph.replays > 0] == [option is None] * 3


def test_a_cache_that_grows_is_moved_a_layer_at_a_time(monkeypatch):
    monkeypatch.setattr(fixed_decoder, "LEAST_ROOM", 8)
    model, made, alive = tiny.model(layers=6), [], []
    new_empty = torch.Tensor.new_empty

    def watched(tensor, *size, **options):
        result = new_empty(tensor, *size, **options)
        if "dtype" in options and result.is_floating_point():
            made.append(weakref.ref(result.untyped_storage()))
            alive.append(sum(each() is not None for each in made))
        return result

    monkeypatch.setattr(torch.Tensor, "new_empty", watched)
    monkeypatch.setattr("gkd_plus.generation.probe.PROMPTS", [[5]] * 3)
    fixed(model, PROMPTS, settings({"eos_token_id": None}))
    assert len(made) >= 3 * 12 and max(alive) == 12
