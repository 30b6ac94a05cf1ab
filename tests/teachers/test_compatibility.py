import shutil
from functools import partial

import pytest
import torch
from accelerate import Accelerator
from datasets import Dataset
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from gkd_plus import SFTConfig, SFTTrainer
from gkd_plus.check.training import _group_of_one
from gkd_plus.core.distributed import full_tensor
from gkd_plus.models.loading.compatibility import describe
from gkd_plus.models.loading.weights import load_teacher
from tests import tiny
from tests.tiny import chat, gkd


def saved(folder, tokenizer, weights=True, **options):
    model = tiny.model(**options)
    for part in (model if weights else model.config, tokenizer):
        part.save_pretrained(folder)
    return str(folder)


def test_another_tokenizer_of_the_same_size_is_refused_without_weights(zoo, tmp_path):
    teacher = saved(tmp_path / "t", tiny.tokenizer(tiny.WORDS[::-1] + ["zzz"] * 9), weights=False)
    with pytest.raises(ValueError, match=r"different tokenizers.*id \d+ is '.+' and '.+'"):
        gkd(zoo, tmp_path, teacher=teacher)


def test_added_tokens_pass_with_a_note_until_the_data_use_one(zoo, tmp_path, caplog):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<mine>"])
    student = saved(tmp_path / "s", tokenizer, vocab_size=len(tokenizer))
    trainer = gkd(zoo, tmp_path, student)
    assert "<mine>" in caplog.text and trainer.distillation_parts.sampling.banned == (len(tokenizer) - 1,)
    data = Dataset.from_list([{"messages": chat("a", "b")}, {"messages": chat("a", "<mine>")}])
    with pytest.raises(ValueError, match="row 1.*'<mine>'"):
        gkd(zoo, tmp_path, student, data=data)
    with pytest.raises(ValueError, match="row 1.*'<mine>'"):
        SFTTrainer(
            student, SFTConfig(str(tmp_path), **tiny.SGD), train_dataset=data, teacher_model=str(zoo / "teacher")
        )


def test_a_base_student_takes_the_teachers_template_and_stops_on_either_eos(zoo, tmp_path):
    student = saved(tmp_path / "s", tiny.tokenizer(template=None, eos_token="</s>", pad_token=None), eos_token_id=4)
    trainer = gkd(zoo, tmp_path, student, lmbda=1.0)
    trainer.train()
    trainer.save_model(str(tmp_path / "out"))
    assert trainer.generation_config.eos_token_id == [4, 2]
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").generation_config.eos_token_id == [4, 2]
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tiny.CHATML


def test_a_student_that_has_yet_to_learn_the_end_of_a_turn_is_told_how(zoo, tmp_path, caplog):
    gkd(zoo, tmp_path)
    assert "own stop tokens" not in caplog.text
    base = saved(tmp_path / "s", tiny.tokenizer(template=None, eos_token="</s>"), eos_token_id=4)
    trainer = gkd(zoo, tmp_path, base, trainer={"processing_class": tiny.tokenizer()})
    assert "'<|im_end|>', which is not one of the student's own stop tokens" in caplog.text
    assert trainer.generation_config.eos_token_id == [4, 2]


def test_a_different_template_warns_and_can_be_adopted(zoo, tmp_path, caplog):
    student = saved(tmp_path / "s", tiny.tokenizer(template="[old]" + tiny.CHATML))
    gkd(zoo, tmp_path, student)
    assert "chat template differs" in caplog.text
    trainer = gkd(zoo, tmp_path, student, chat_template_path=str(zoo / "teacher"))
    trainer.train()
    assert trainer.processing_class.chat_template == tiny.CHATML
    assert "[old]" not in trainer.processing_class.decode(trainer.train_dataset[0]["input_ids"])


@pytest.mark.parametrize("shard", [False, True])
def test_a_teacher_that_lacks_a_weight_is_refused(zoo, tmp_path, shard):
    shutil.copytree(zoo / "teacher", tmp_path, dirs_exist_ok=True)
    weights = load_file(tmp_path / "model.safetensors")
    weights["model.last.weight"] = weights.pop("model.norm.weight")
    save_file(weights, tmp_path / "model.safetensors")
    load = partial(load_teacher, str(tmp_path), describe(str(tmp_path), {}), shard=shard, offload=False)
    with _group_of_one(torch.device("cpu")):
        with pytest.raises(ValueError, match=r"lacks 1 of the weights .*model\.norm\.weight.*`key_mapping`"):
            load({}, accelerator=Accelerator(cpu=True))
        teacher = load({"key_mapping": {"model.last": "model.norm"}}, accelerator=Accelerator(cpu=True))
        assert torch.equal(full_tensor(teacher.model.norm.weight), weights["model.last.weight"])
