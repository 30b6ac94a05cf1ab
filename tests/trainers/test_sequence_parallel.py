"""What `sequence_parallel_size` refuses, from folders without weights. `tests/ranks/long_rows.py` trains with it."""

import os
import subprocess

import pytest

from gkd_plus.cli.main import run
from tests import architectures, tiny
from tests.ranks.launch import ROOT, needs_deepspeed


def without_weights(folder, kind, **settings):
    architectures.config(kind, **settings).save_pretrained(folder / kind)
    tiny.tokenizer().save_pretrained(folder / kind)
    return str(folder / kind)


@needs_deepspeed
@pytest.mark.parametrize("role", ["student", "teacher"])
@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("lfm2", {}, "convolutions or recurrences"),
        ("llama", {"hidden_size": 48, "num_attention_heads": 3, "num_key_value_heads": 1}, r"Sizes that can: \[3\]"),
        ("llama", {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 3}, "with 3 for keys"),
        ("llama4_text", {}, "must see whole rows"),
        ("bloom", {}, "no `position_ids`"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused(role, kind, settings, cause, tmp_path):
    models = dict.fromkeys(("student", "teacher"), without_weights(tmp_path, "qwen3"))
    models[role] = without_weights(tmp_path, kind, **settings)
    with pytest.raises(ValueError, match=f"cannot split the rows of the {role} .*{cause}"):
        tiny.gkd(tmp_path, tmp_path / "run", **models, sequence_parallel_size=2)


@needs_deepspeed
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "must divide the number of ranks"),
        ({"sequence_parallel_size": 0}, "1 or more"),
        ({"padding_free": False}, "end to end itself"),
        ({"model_init_kwargs": {"attn_implementation": "flex_attention"}}, "loaded with `flex_attention`"),
        ({"lmbda": 1.0, "reward_funcs": ["token_f1"], "reward_threshold": 1.0, "num_iterations": 2}, "num_iterations"),
    ],
)
def test_options_that_cannot_apply_are_refused(options, cause, tmp_path):
    models = [without_weights(tmp_path, kind) for kind in ("qwen3", "qwen2")]
    with pytest.raises(ValueError, match=cause):
        tiny.gkd(tmp_path, tmp_path / "run", *models, **{"sequence_parallel_size": 2} | options)


def test_accelerates_own_way_is_refused_when_the_launcher_asks_for_it(zoo, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_PARALLELISM_CONFIG", "true")
    monkeypatch.setenv("PARALLELISM_CONFIG_SP_SIZE", "2")
    with pytest.raises(ValueError, match="`sequence_parallel_size` to split rows"):
        tiny.gkd(zoo, tmp_path)


def test_inspect_says_which_paths_a_pair_gets_and_why_not(tmp_path, capsys):
    tiny.chats(4).to_json(tmp_path / "rows.jsonl")
    student, teacher = (without_weights(tmp_path, kind) for kind in ("lfm2", "bloom"))
    flags = {"model_name_or_path": student, "teacher_model_name_or_path": teacher, "output_dir": tmp_path / "run"}
    run(["inspect", f"--dataset_name={tmp_path / 'rows.jsonl'}", *(f"--{name}={x}" for name, x in flags.items())])
    _, of_student, of_teacher = capsys.readouterr().out.split("Fast paths of the ")
    assert "Rows: end to end\n  Fixed-shape decoding: yes" in of_student
    assert "Rows: padded (it takes no `position_ids`)\n  Fixed-shape decoding: no (" in of_teacher


def test_the_slurm_script_starts_one_launcher_on_each_node(tmp_path):
    programs = {
        "scontrol": r"printf 'first\nsecond\n'",
        "srun": 'shift; for id in 0 1; do SLURM_NODEID=$id "$@"; done',
        "accelerate": """printf '%s|' "$@"; echo""",
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_NODELIST": "both", "SLURM_NNODES": "2", "SLURM_GPUS_ON_NODE": "8", "SLURM_JOB_ID": "123456"}
    command = [ROOT / "recipes/slurm.sh", "zero3.yaml", "my $recipe.yaml", "--seed", "1"]
    lines = subprocess.check_output(command, env=job | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}, text=True)
    rest = "--config_file|zero3.yaml|--num_machines|2|--num_processes|16|--main_process_ip|first|--main_process_port|"
    rest += "23456|-m|gkd_plus|gkd|--config|my $recipe.yaml|--resume_from_checkpoint|true|--seed|1|"
    assert lines.splitlines() == [f"launch|--machine_rank|{node}|{rest}" for node in (0, 1)]
