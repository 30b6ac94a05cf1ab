import pytest
import torch
from peft import get_peft_model
from torch.testing import assert_close
from transformers import GenerationConfig

from gkd_plus.generation import decoding
from gkd_plus.generation.decoding import can_decode
from gkd_plus.generation.sampling import sample
from gkd_plus.generation.settings import Sampling
from gkd_plus.metrics.text import answer_match, reference_scores, repetition
from gkd_plus.models.replica import replica
from gkd_plus.rollouts.sampled import choose_source
from tests import tiny, watch

PROMPTS = [[9, 8, 7, *range(20, 20 + n)] for n in (5, 0, 9, 2, 1)]
STOPS = list(range(2, tiny.VOCAB, 5))


def settings(config=None, **options):
    defaults = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": STOPS, "pad_token_id": 0}
    return Sampling(GenerationConfig(**defaults | (config or {})), torch.device("cpu"), **options)


def one_by_one(model, **options):
    model.generation_config.forced_eos_token_id = None
    for prompt in PROMPTS:
        ids = torch.tensor([prompt])
        out = model.generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, eos_token_id=STOPS, **options
        )
        yield out[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()


@pytest.mark.parametrize(
    ("kind", "options", "fast"),
    [
        ("llama", {}, True),
        ("gpt2", {}, True),
        ("mistral", {"sliding_window": 4}, True),
        ("gemma2", {"sliding_window": 4, "attn_logit_softcapping": None}, True),
        ("t5", {"initializer_factor": 3.0}, True),
        ("bart", {}, True),
        ("bloom", {}, True),
        ("mamba", {}, True),
    ],
)
@pytest.mark.parametrize("batch_size", [2, 64])
def test_greedy_output_equals_generates(kind, options, fast, batch_size, monkeypatch):
    monkeypatch.setattr(decoding, "_GROWTH", 2)
    model = tiny.model(kind, **options)
    assert can_decode(model) == fast
    assert sample(replica(model), PROMPTS, settings(batch_size=batch_size), 0) == list(one_by_one(model))


@pytest.mark.parametrize("kind", tiny.DENSE)
def test_prompts_that_are_read_end_to_end_get_generates_output(kind, monkeypatch):
    monkeypatch.setattr(decoding, "_GROWTH", 2)
    model, embedded = tiny.model(kind, sliding_window=None), []
    expected = list(one_by_one(model))
    tiny.flat(model)
    model.model.embed_tokens.register_forward_hook(lambda _, args, out: embedded.append(tuple(args[0].shape)))
    assert sample(replica(model), [*PROMPTS, PROMPTS[0]], settings(), 0) == [*expected, expected[0]]
    assert embedded[0] == (1, 2 + sum(len(prompt) - 2 for prompt in PROMPTS))
    assert sample(model, PROMPTS, settings(batch_size=1), 0) == expected


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
def test_reading_several_tokens_at_once_changes_no_sample(kind):
    """The longest prompt has room for only three tokens, and GPT-2 has no position beyond them."""
    model = tiny.model(kind, **{"max_position_embeddings": 15} if kind == "gpt2" else {})
    found, reads = [], []
    for per_read in (1, 5):
        sampling = settings({"eos_token_id": STOPS[::3]}, max_length=15, banned=(4, 9), tokens_per_read=per_read)
        with watch.ReadsAndCollectives() as watcher:
            found.append(sample(model, PROMPTS, sampling, 0))
        reads.append(len(watcher.take()))
    assert found[0] == found[1] and len({len(ids) for ids in found[0]}) > 1
    assert reads[0] == max(map(len, found[0])) > reads[1]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("options", [{}, {"use_rslora": True}, {"use_dora": True}])
def test_lora_is_folded_without_touching_the_base_weights(kind, options):
    model = get_peft_model(tiny.model(kind), tiny.lora(**options)).eval()
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    copy = replica(model)
    assert any("lora_" in name for name in copy.state_dict()) == ("use_dora" in options)
    assert sample(copy, PROMPTS, settings(), 0) == list(one_by_one(model))
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_other_settings_go_through_generate():
    model = tiny.model()
    assert sample(model, PROMPTS, settings({"num_beams": 2}, batch_size=1), 0) == list(one_by_one(model, num_beams=2))


def test_no_work_on_the_prefix_finished_rows_or_earlier_logits_even_with_checkpointing():
    model = tiny.model().train()
    model.activation_checkpointing_enable()
    embedded, projected = [], []
    model.model.embed_tokens.register_forward_hook(lambda _, args, out: embedded.append(tuple(args[0].shape)))
    model.lm_head.register_forward_hook(lambda _, args, out: projected.append(out.shape[1]))
    lengths = [len(ids) for ids in sample(model, PROMPTS, settings(), 0)]
    assert len(set(lengths)) > 1 and set(projected) == {1}
    assert embedded == [(1, 2), (5, 10), *((sum(n > step for n in lengths), 1) for step in range(1, max(lengths)))]


def test_modes_are_restored_after_an_exception():
    model = tiny.model().train()
    model.activation_checkpointing_enable()
    model.model.norm.eval().register_forward_hook(lambda *_: 1 / 0)
    for target in (model, replica(model)):
        with pytest.raises(ZeroDivisionError):
            sample(target, PROMPTS, settings(), 0)
        assert model.training and model.is_activation_checkpointing and not model.model.norm.training


@pytest.mark.parametrize("extra", [{}, {"top_k": 300}], ids=["loop", "generate"])
def test_samples_follow_the_tempered_distribution_inside_the_shared_vocabulary(extra):
    model, config = tiny.model(), {"do_sample": True, "temperature": 0.7, "max_new_tokens": 1} | extra
    sampling, state = settings(config, vocab=12, banned=(3,), batch_size=4000), torch.get_rng_state()
    drawn = sample(model, [[5, 6]] * 4000, sampling, 1)
    assert torch.equal(state, torch.get_rng_state())
    assert drawn == sample(model, [[5, 6]] * 4000, sampling, 1) != sample(model, [[5, 6]] * 4000, sampling, 2)
    logits = model(torch.tensor([[5, 6]])).logits[0, -1, :12].index_fill(0, torch.tensor(3), -torch.inf)
    counts = torch.tensor(drawn).flatten().bincount(minlength=12)
    assert counts[3] == 0
    assert_close(counts / 4000, (logits / 0.7).softmax(-1), rtol=0, atol=0.03)


def test_sources_follow_lmbda():
    chosen = [choose_source(0, step, micro, 0.25, False) for step in range(500) for micro in range(4)]
    assert 0.22 < chosen.count("student") / 2000 < 0.28 and set(chosen) == {"student", "dataset"}


def test_text_measures():
    assert reference_scores("Кошка спит", "кошка ест")["rougeL"] == 0.5
    assert [answer_match(text, "so #### 1,200") for text in ("3 or 1200.0.", "1200 or 3", "")] == [
        1,
        0,
        0,
    ]
    assert repetition([1, 2] * 4) == pytest.approx(0.6) and repetition([1]) == 0
