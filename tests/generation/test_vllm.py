"""A real colocated vLLM, where one is installed."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
from transformers import AutoModelForCausalLM

from gkd_plus import GKDTrainer
from tests import tiny
from tests.ranks.launch import python
from tests.server import serving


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


@pytest.mark.filterwarnings("ignore")
def test_a_server_gets_each_rows_own_room_and_only_the_students_weights(zoo, tmp_path, monkeypatch):
    """TRL's real client samples. Its weight updates need CUDA, so they are only looked at."""
    from trl.generation import vllm_client, vllm_generation

    sent, client = [], vllm_client.VLLMClient
    for module in (vllm_client, vllm_generation):
        monkeypatch.setattr(module, "is_vllm_available", lambda *_, **__: True)
    for name in ("check_server", "init_communicator", "reset_prefix_cache"):
        monkeypatch.setattr(client, name, lambda *_, **__: None)
    monkeypatch.setattr(client, "update_named_params", lambda self, about, weights: sent.append(dict(weights)))
    data = [{"question": "cat" + " cat" * words} for words in (0, 3, 40, 44)]
    options = {"lmbda": 1.0, "temperature": 0.0, "max_new_tokens": 12, "hidden_weight": 0.5, "data": data}
    with serving(zoo / "wide_teacher", "vllm", real=True, context=64) as server:
        trainer = tiny.gkd(
            zoo, tmp_path, "wide_teacher", use_vllm=True, vllm_mode="server", vllm_server_base_url=server.url, **options
        )
        parts = trainer.distillation_parts
        rows = trainer.row_reader()(list(trainer.train_dataset))
        found = parts.sampled.student.completions(rows, parts.sampling, 0)
    context = parts.sampled.student.context
    assert found == parts.loaded.writer.completions(rows, replace(parts.sampling, max_length=context), 0)
    assert len(set(map(len, found))) > 1 and set(sent[0]) == set(
        AutoModelForCausalLM.from_pretrained(zoo / "wide_teacher").state_dict()
    )


def test_a_colocated_engine_is_asked_for_the_runs_own_length(zoo, tmp_path, monkeypatch):
    def engine(*args, max_model_length, **options):
        raise LookupError(max_model_length)

    monkeypatch.setattr("gkd_plus.rollouts.vllm.VLLMGeneration", engine)
    longest = max(len(row["prompt_ids"]) for row in tiny.gkd(zoo, tmp_path, lmbda=1.0).train_dataset)
    with pytest.raises(LookupError, match=f"^{longest + 6}$"):
        tiny.gkd(zoo, tmp_path, use_vllm=True, lmbda=1.0, max_new_tokens=6)
