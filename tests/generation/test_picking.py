import pytest
import torch
from torch.testing import assert_close
from transformers import GenerationConfig

from gkd_plus.generation.sampling import sample
from gkd_plus.generation.settings import Sampling
from tests import tiny

PROMPTS = [[5, 6, 7], [5, 9], [5, 6, 7], [8] * 6]


def sampling(**settings):
    config = GenerationConfig(eos_token_id=list(range(2, tiny.VOCAB, 7)), pad_token_id=0, **settings)
    return Sampling(config, torch.device("cpu"), batch_size=4000)


@pytest.mark.parametrize("kind", ["llama", "bart"])
def test_a_repetition_penalty_is_that_of_generate(kind):
    model, how = tiny.model(kind), sampling(max_new_tokens=12, repetition_penalty=3.0)
    model.generation_config = how.config
    start = {"decoder_start_token_id": model.config.decoder_start_token_id} if kind == "bart" else {}
    for prompt, ids in zip(PROMPTS, sample(model, PROMPTS, how, 0), strict=True):
        assert model.generate(torch.tensor([prompt]), **start)[0, 1 if start else len(prompt) :].tolist() == ids


@pytest.mark.parametrize(
    "settings", [{"top_k": 4}, {"top_p": 0.4}, {"min_p": 0.3}, {"top_k": 9, "top_p": 0.7, "repetition_penalty": 0.3}]
)
def test_filtered_draws_follow_generates_distribution_and_a_prompt_runs_once(settings):
    model, how, shapes = (
        tiny.model(),
        sampling(max_new_tokens=1, do_sample=True, temperature=0.6, **{"top_k": 0} | settings),
        [],
    )
    outputs = model.generate(torch.tensor(PROMPTS[:1]), how.config, output_scores=True, return_dict_in_generate=True)
    expected = outputs.scores[0][0].softmax(-1)
    model.model.embed_tokens.register_forward_hook(lambda _, args, out: shapes.append(tuple(args[0].shape)))
    found = torch.tensor(sample(model, PROMPTS[:1] * 4000, how, 0))[:, 0].bincount(minlength=tiny.VOCAB) / 4000
    assert shapes == [(1, 3)] and ((found > 0) == (expected > 0)).all()
    assert_close(found, expected, atol=0.03, rtol=0)
