"""Two launchers on loopback, as two machines that have a disk each."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from peft import get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from gkd_plus.cli.main import run
from tests import tiny
from tests.ranks.launch import ROOT, accelerate, assert_succeeded, free_port, needs_deepspeed

RANKS_EACH = int(os.environ.get("GKD_PLUS_TEST_RANKS_EACH", 1))


def losses(folder):
    history = json.loads((folder / "checkpoint-4/trainer_state.json").read_text())["log_history"]
    return [entry["loss"] for entry in history]


@pytest.mark.parametrize("layout", [pytest.param("zero3", marks=[needs_deepspeed, pytest.mark.slow]), "ddp"])
def test_two_machines_train_save_resume_and_equal_one_process(zoo, tmp_path, monkeypatch, layout):
    machines = [tmp_path / name for name in ("first", "second")]
    for folder in (*machines, tmp_path / "alone"):
        tiny.chats(13).to_json(folder / "rows.jsonl")
    # A saved adapter, since a new one's weights depend on how much randomness loading has used.
    base = AutoModelForCausalLM.from_pretrained(zoo / "tied")
    get_peft_model(base, tiny.lora()).save_pretrained(tmp_path / "adapter")
    tiny.tokenizer().save_pretrained(tmp_path / "adapter")
    students = {"full": zoo / "tied", "lora": tmp_path / "adapter"}
    recipe = tiny.SGD | {"teacher_model_name_or_path": zoo / "teacher", "dataset_name": "rows.jsonl"}
    recipe |= {"lmbda": 0.5, "temperature": 0, "max_new_tokens": 4, "save_strategy": "steps", "save_steps": 1}
    recipe |= {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-3, "save_merged_model": True}
    flags, port = [f"--{key}={value}" for key, value in recipe.items()], free_port()

    def launch(index):
        options = "--num_machines", 2, "--machine_rank", index, "--mixed_precision", "no"
        job = machines[index], *students.values(), *flags, f"--per_device_train_batch_size={2 // RANKS_EACH}"
        return accelerate(layout, 2 * RANKS_EACH, *options, ROOT / "tests/ranks/machine.py", *job, port=port)

    with ThreadPoolExecutor() as pool:
        for done in list(pool.map(launch, (0, 1))):
            assert_succeeded(done)

    monkeypatch.chdir(tmp_path / "alone")
    for name, files in {"full": ["model"], "lora": ["adapter_model", "merged/model"]}.items():
        run(["gkd", *flags, f"--model_name_or_path={students[name]}", f"--output_dir={name}", "--max_steps=4"])
        for machine in machines:
            assert losses(machine / name) == pytest.approx(losses(tmp_path / "alone" / name), rel=1e-4)
            for file in files:
                saved = (load_file(folder / name / f"{file}.safetensors") for folder in (machine, tmp_path / "alone"))
                assert_close(*saved, rtol=1e-4, atol=1e-5)
        assert (machines[1] / name / "unfinished-checkpoint-3").is_dir()
    assert all(any((machine / "data_cache").rglob("*.arrow")) for machine in machines)
