"""Causal families of every kind give the plain loss, gradient and samples on the fast paths that they get."""

from contextlib import nullcontext

import pytest
from transformers import AutoConfig

from gkd_plus.models.twin import tiny_twin
from gkd_plus.wiring.fast_paths import paths_of
from tests import architectures, families, tiny
from tests.cuda_path import cuda_path
from tests.families import WAYS, Family

# Experts, sinks, windows with shared keys, linear attention, convolutions, Mamba and latent attention.
ONE_OF_EACH = "qwen3_moe gpt_oss gemma4_text qwen3_5_text lfm2 nemotron_h glm4_moe_lite".split()
NAMED = [*ONE_OF_EACH, "glm4_moe", "gemma3_text", "gemma3", "gemma4", "qwen3_5", "qwen3_5_moe", "lfm2_moe"]
OTHERS = {"llama4_text": Family(WAYS[1], True), "deepseek_v32": Family(WAYS[1], True), "xlnet": Family("refused")}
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


@pytest.mark.parametrize("kind", ["gpt_oss", "gemma4_text", "qwen3_5", "lfm2", "nemotron_h", "glm4_moe"])
def test_a_full_size_config_has_a_twin_that_takes_both_paths(kind):
    assert paths_of(tiny_twin(AutoConfig.for_model(kind))).lines() == ["Rows: end to end", "Fixed-shape decoding: yes"]


def test_an_encoder_is_no_causal_teacher(zoo, tmp_path):
    with pytest.raises(ValueError, match="teacher is a bert encoder"):
        tiny.gkd(zoo, tmp_path, teacher=architectures.build("AutoModelForCausalLM/bert"))
