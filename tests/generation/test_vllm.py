"""A real colocated vLLM, where one is installed."""

from importlib.util import find_spec

import pytest

from gkd_plus import GKDTrainer
from tests import tiny
from tests.ranks.launch import python


@pytest.mark.skipif(not find_spec("vllm"), reason="needs the `vllm` extra")
def test_a_colocated_engine_follows_the_student_and_its_settings(tmp_path):
    done = python("-m", "tests.generation.colocated", tmp_path, gpus=True)
    assert done.returncode == 0 and "ALL HELD" in done.stdout, done.stdout[-6000:]


class OwnSampling(GKDTrainer):
    @staticmethod
    def generate_on_policy_outputs(model, inputs, generation_config):
        raise AssertionError


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": OwnSampling}, "generate_on_policy_outputs"),
        ({"student": "tied", "trainer": {"peft_config": tiny.lora(modules_to_save=["lm_head"])}}, "lm_head.*use_vllm"),
        ({"student": tiny.model(), "trainer": {"processing_class": tiny.tokenizer()}}, "from disk"),
    ],
)
def test_what_vllm_cannot_do_is_refused_before_any_weights_load(zoo, tmp_path, monkeypatch, options, message):
    monkeypatch.setattr("gkd_plus.trainers.gkd.load_student", None)
    with pytest.raises(ValueError, match=message):
        tiny.gkd(zoo, tmp_path, use_vllm=True, lmbda=1.0, **options)
