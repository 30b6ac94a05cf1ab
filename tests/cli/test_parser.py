import pytest
import torch
import yaml
from accelerate.commands.config.config_args import load_config_from_file

from gkd_plus import GKDConfig, ModelConfig, TrlParser
from gkd_plus.cli.recipes.recipe import parse_recipe
from gkd_plus.cli.recipes.stages import read_stages
from tests.ranks.launch import ROOT


def parse(tmp_path, text, *flags):
    path = tmp_path / "recipe.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return parse_recipe("gkd", [f"--config={path}", "--use_cpu", *flags])


@pytest.mark.parametrize("path", sorted((ROOT / "recipes").glob("*.yaml")), ids=lambda path: path.name)
def test_every_recipe_parses(path):
    job = path.stem.split("_")[0].replace("demo", "gkd")
    stages = read_stages(job, yaml.safe_load(path.read_text()), ["--use_cpu"])
    first = next((stage for stage in stages if stage.trains), None)
    recipe = first.recipe() if first else parse_recipe(job, ["--config", str(path), "--use_cpu"])
    assert recipe.args.learning_rate == float(yaml.safe_load(path.read_text())["learning_rate"])
    assert recipe.model.model_name_or_path and recipe.script.dataset_name


@pytest.mark.parametrize("name", ["single", "ddp", "zero2", "zero3", "zero3_offload", "fsdp2"])
def test_every_accelerate_config_parses(name):
    kinds = {"sin": "NO", "ddp": "MULTI_GPU", "zer": "DEEPSPEED", "fsd": "FSDP"}
    assert load_config_from_file(str(ROOT / f"accelerate_configs/{name}.yaml")).distributed_type == kinds[name[:3]]


TYPED = """# café
learning_rate: 1e-5
max_steps: 1e3
lmbda: "1"
seq_kd: yes
save_strategy: no
lora_target_modules: q_proj
run_name: 2024
teacher_model_init_kwargs: {rms_norm_eps: 1e-6}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_type_and_save_it(tmp_path, encoding):
    recipe = parse(tmp_path, TYPED.replace("\n", "\r\n").encode(encoding), "--beta", "0.25", "--max_new_tokens=9")
    args = recipe.args
    assert (args.learning_rate, args.max_steps, args.lmbda, args.seq_kd, args.save_strategy) == (
        1e-5,
        1000,
        1,
        True,
        "no",
    )
    assert (args.beta, args.max_new_tokens, args.run_name) == (0.25, 9, "2024") and isinstance(args.max_steps, int)
    assert recipe.model.lora_target_modules == ["q_proj"] and args.teacher_model_init_kwargs == {"rms_norm_eps": 1e-6}


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("lambda: 1", [], "Unknown option `lambda`. Did you mean `lmbda`"),
        ("Learning-Rate: 1", [], "Did you mean `learning_rate`"),
        ("beta: 1", ["--max_new_token", "3"], "Did you mean `max_new_tokens`"),
        ("beta: 1\nbeta: 0", [], "second time on line 2"),
        ("beta: 0,5", [], "`beta` must be a number"),
        ("max_steps: 2.5", [], "whole number"),
        ("seq_kd: maybe", [], "true or false"),
        ("max_new_tokens:", [], "`max_new_tokens` has no value"),
        ("a:\n\tb: 1", [], "spaces"),
        ("- beta", [], "name: value"),
        ("dataset_columns: {question: {context}}", [], "line 1.*template in quotes"),
    ],
)
def test_mistakes_are_named(tmp_path, text, flags, message):
    with pytest.raises(ValueError, match=message):
        parse(tmp_path, text, *flags)


@pytest.mark.parametrize(
    ("flags", "expected"), [(["--bf16"], True), (["--bf16", "--beta", "1"], True), (["--bf16", "false"], False)]
)
def test_a_switch_without_a_default_needs_no_value(flags, expected):
    (args,) = TrlParser(GKDConfig).parse_args_and_config(["--use_cpu", *flags])
    assert args.bf16 is expected


def test_older_model_fields():
    flags = ["--torch_dtype", "bfloat16", "--trust_remote_code", "--use_cpu"]
    args, model = TrlParser((GKDConfig, ModelConfig)).parse_args_and_config(flags)
    assert model.dtype == model.torch_dtype == "bfloat16" and model.trust_remote_code and args.trust_remote_code
    assert args.device == torch.device("cpu")
