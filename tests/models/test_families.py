"""Causal families of every kind give the plain loss, gradient and samples on the fast paths that they get."""

import re
from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig

from gkd_plus.core._compat import DynamicSparseLayer
from gkd_plus.layouts.choice import causal_layout
from gkd_plus.layouts.padded import PaddedLayout
from gkd_plus.models.twin import tiny_twin
from gkd_plus.types import Row
from gkd_plus.wiring.fast_paths import paths_of
from tests import architectures, families, tiny
from tests.cuda_path import cuda_path
from tests.families import WAYS, Family

# Experts, sinks, windows with shared keys, linear attention, convolutions, Mamba and latent attention.
ONE_OF_EACH = "qwen3_moe gpt_oss gemma4_text qwen3_5_text lfm2 nemotron_h glm4_moe_lite".split()
NAMED = [*ONE_OF_EACH, "glm4_moe", "gemma3_text", "gemma3", "gemma4", "qwen3_5", "qwen3_5_moe", "lfm2_moe"]
UNCHUNKED = {"attention_chunk_size": None, "layer_types": ["full_attention"] * 4, "no_rope_layers": [0] * 4}
OTHERS = {"llama4_text": Family(WAYS[1], True), "xlnet": Family("refused")}
OTHERS |= {"deepseek_v32": Family(WAYS[1], fixed_shapes=DynamicSparseLayer is not None)}
OTHERS |= {"jamba": Family("padded", True), "bart": Family("padded"), "phimoe": Family(WAYS[0], True)}


@pytest.mark.parametrize("path", [nullcontext, cuda_path])
@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_one_family_of_each_kind_takes_both_paths(kind, path, tmp_path):
    assert families.examine(kind, tmp_path, path) == Family(WAYS[0], True)


@pytest.mark.parametrize("kind", OTHERS)
def test_other_families_take_what_they_can(kind, tmp_path):
    assert families.examine(kind, tmp_path) == OTHERS[kind]


@pytest.mark.slow
def test_every_family_and_the_manuals_table():
    found = families.sweep()
    trained = [family for family in found.values() if family.rows != "refused"]
    assert len(trained) > 180 and sum(family.is_fast for family in trained) >= 0.8 * len(trained)
    assert all(found[kind].is_fast for kind in NAMED)
    assert families.PAGE.read_text().endswith(families.table(found)), "Run python -m tests.families"


def check_rows_beyond_the_probes(kind, **settings):
    """As in a real model, its windows and other thresholds are longer than the rows of the probe."""
    own = vars(architectures.config(kind))
    settings = {name: 48 for name in architectures.THRESHOLDS if own.get(name)} | settings
    model = architectures.build(f"AutoModelForCausalLM/{kind}", **settings)
    ids = [[5 + (row + 3) * i * i % 311 for i in range(length)] for row, length in enumerate((70, 3, 150))]
    expected = torch.cat([families.alone(model, each)[:-1] for each in ids])
    with cuda_path():
        packed = causal_layout(model, "student", True, PaddedLayout(torch.device("cpu"))).pack([Row(x, x) for x in ids])
        found = packed.places["layers"].select(model(**packed.inputs, use_cache=False).logits)
    assert_close(found, expected, rtol=1e-4, atol=1e-5, msg=kind)
    assert_close(families.alone(model, ids[2])[:-1], expected[-149:], rtol=1e-4, atol=1e-5, msg=kind)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("gpt_oss", {}), ("minimax_m3_vl_text", {}), ("llama4_text", {}), ("llama4_text", UNCHUNKED)],
)
def test_rows_that_are_longer_than_the_probes(kind, settings):
    check_rows_beyond_the_probes(kind, **settings)


@pytest.mark.slow
def test_long_rows_in_every_family_that_has_a_threshold():
    listed = re.findall(r"`(.+?)`", families.PAGE.read_text().partition("| end to end |")[2].partition("| padded")[0])
    kinds = [kind for kind in listed if any(map(vars(architectures.config(kind)).get, architectures.THRESHOLDS))]
    assert len(kinds) > 30
    for kind in kinds:
        check_rows_beyond_the_probes(kind)


@pytest.mark.parametrize("kind", ["gpt_oss", "gemma4_text", "qwen3_5", "lfm2", "nemotron_h", "glm4_moe"])
def test_a_full_size_config_has_a_twin_that_takes_both_paths(kind):
    assert paths_of(tiny_twin(AutoConfig.for_model(kind))).lines() == [
        "Rows: end to end",
        "Fixed-shape decoding: yes, on CUDA with whole weights",
    ]


def test_an_encoder_is_no_causal_teacher(zoo, tmp_path):
    with pytest.raises(ValueError, match="teacher is a bert encoder"):
        tiny.gkd(zoo, tmp_path, teacher=architectures.build("AutoModelForCausalLM/bert"))
