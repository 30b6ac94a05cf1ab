import json
import sys
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from gkd_plus.cli.main import run
from gkd_plus.export import llama_cpp
from gkd_plus.export.runtime import Transformers
from gkd_plus.quantization.grids import grid_of
from gkd_plus.report.stored import read_steps
from tests import tiny
from tests.ranks.launch import assert_succeeded, free_port, python
from tests.shipping.conftest import needs_llama_cpp, save_model, save_with_sentencepiece

RECIPE = {"model_name_or_path": "model", "teacher_model_name_or_path": "model", "dataset_name": "rows.jsonl"}
RECIPE |= {"output_dir": "out", "test_split_size": 4, "eval_metrics": ["token_f1"], "max_new_tokens": 6}
RECIPE |= {"max_steps": 2, "lmbda": 0, "ce_weight": 1.0, "learning_rate": 1e-3, "report_to": "none"}


def train(**options):
    Path("recipe.yaml").write_text(yaml.safe_dump(RECIPE | options))
    run(["gkd", "--config", "recipe.yaml"])


def test_an_adapters_exports_are_scored_on_the_runs_rows_with_its_own_metric(place, capsys):
    Path("own.py").write_text(
        "def noted(completions, note):\n    return [len(x) + len(y) for x, y in zip(completions, note)]"
    )
    train(use_peft=True, eval_metrics=["token_f1", "own.py:noted", "acceptance_rate"])
    run(["export", "out", "--format", "hf", "--quantize", "int8", "INT4"])
    steps, stored = read_steps(place / "out"), json.loads(Path("out/samples/eval-2.json").read_text())["rows"]
    assert list(steps) == ["student", "out/exports/out-int8", "out/exports/out-int4"]
    assert [row["scores"]["noted"] for row in steps["student"]["rows"]] == [row["scores"]["noted"] for row in stored]
    assert all(list(row["columns"]) == ["note"] for row in stored)
    whole, eight, four = steps.values()
    assert (
        whole["parameters"] == four["parameters"]
        and whole["bits_a_weight"] > eight["bits_a_weight"] > four["bits_a_weight"]
    )
    assert eight["same_tokens"] > 0.5 and four["tokens_a_second"] > 0 and "bits a weight" in capsys.readouterr().out
    run(["report", "out"])
    assert "out-int4" in Path("out/report.html").read_text()
    with pytest.raises(ValueError, match="exists already"):
        run(["export", "out", "--format", "hf", "--quantize", "int4"])
    with pytest.raises(ValueError, match="quantised already"):
        run(["export", "out/exports/out-int4", "--format", "hf"])


def test_an_export_has_the_dtype_the_template_options_and_the_length_of_its_training(place):
    save_model(place / "model", words=tiny.tokenizer(template=tiny.CHATML + "{% if calm %}the river{% endif %}"))
    train(use_peft=True, dtype="bfloat16", chat_template_kwargs={"calm": True}, save_steps=1, max_new_tokens=3)
    run(["export", "out/checkpoint-1", "--format=hf"])
    name = "out/exports/checkpoint-1-whole"
    asked = AutoTokenizer.from_pretrained(name).apply_chat_template(tiny.chat("a"), tokenize=False)
    assert asked == "<|im_start|>user\na<|im_end|>\nthe river"
    line = read_steps(place / "out")[name]
    assert line["bits_a_weight"] < 17 and max(row["scores"]["length"] for row in line["rows"]) == 3


def test_an_export_stage_follows_its_options_keeps_what_is_there_and_obeys_require(place):
    save_model(place / "model", intermediate_size=144)
    first = [{"job": "shrink", "parameters": "120K"}, {"quantization_aware": "int4"}]
    for quantize in ("int8", "int4", "int4"):
        train(stages=[*first, {"job": "export", "format": "hf", "quantize": quantize, "output": "ship"}])
    types = {name: line["type"] for name, line in read_steps(place / "out").items() if "type" in line}
    assert types == {"ship": "int8", "ship-2": "int4"} and len(list(place.glob("ship*"))) == 2
    with pytest.raises(ValueError, match="misses `require`"):
        train(stages=[*first, {"job": "export", "format": "hf"}], require={"token_f1": 0.99})
    assert not Path("out/exports").exists()


@pytest.mark.slow
def test_two_ranks_shrink_train_and_export(place):
    stages = [{"job": "shrink", "parameters": "120K"}, {}, {"job": "export", "format": "hf", "quantize": "int4"}]
    Path("recipe.yaml").write_text(yaml.safe_dump(RECIPE | {"stages": stages, "per_device_train_batch_size": 2}))
    launch = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    assert_succeeded(
        python(*launch, f"--master_port={free_port()}", "-m", "gkd_plus", "gkd", "--config=recipe.yaml", cwd=place)
    )
    assert list(read_steps(place / "out")) == ["start", "stage 1 (shrink)", "student", "out/exports/out-int4"]


def test_an_export_with_other_ids_is_an_error_and_leaves_no_file(place, monkeypatch):
    plain = Transformers.prompt_ids
    monkeypatch.setattr(Transformers, "prompt_ids", lambda *given: [1, *plain(*given)])
    with pytest.raises(ValueError, match="chat template gives other ids"):
        run(["export", "model", "--format", "hf", "--output", "shipped/model"])
    assert not list(Path("shipped").iterdir()) and not list(Path("model").glob("gkd_plus*"))


def test_what_cannot_be_exported_is_refused(zoo, place, monkeypatch):
    monkeypatch.setenv("PATH", ""), monkeypatch.delenv(llama_cpp.HOME, raising=False)
    cases = {
        "git clone": ["model", "--format=gguf"],
        "int4 or int8": ["model", "--format=hf", "--quantize=q4_0"],
        "this is a t5 model": [str(zoo / "t5"), "--format=hf"],
        "multiples of 32": [str(zoo / "student"), "--format=hf", "--quantize=int4"],
        "no saved model": [".", "--format=hf"],
    }
    for message, flags in cases.items():
        with pytest.raises(ValueError, match=message):
            run(["export", *flags])


def test_acceptance_is_what_the_two_distributions_share(place):
    save_model(place / "target", seed=1)
    train(teacher_model_name_or_path="target", eval_metrics=["acceptance_rate"], divergence="tvd", eval_temperature=0.7)
    models, shared = [AutoModelForCausalLM.from_pretrained(name) for name in ("out", "target")], []
    for row in json.loads(Path("out/samples/eval-2.json").read_text())["rows"]:
        ids = torch.tensor([row["prompt_ids"] + row["ids"]])
        ours, theirs = ((x(ids).logits[0, len(row["prompt_ids"]) - 1 : -1] / 0.7).softmax(-1) for x in models)
        shared += torch.minimum(ours, theirs).sum(-1).tolist()
    history = json.loads(Path("out/trainer_state.json").read_text())["log_history"]
    logged = [entry["eval_sample_acceptance_rate"] for entry in history if "eval_runtime" in entry]
    assert logged[-1] == pytest.approx(sum(shared) / len(shared), rel=1e-4)


@needs_llama_cpp
def test_stages_take_a_model_to_a_pruned_distilled_gguf_on_the_grid_of_its_training(place, capsys, monkeypatch):
    name = save_with_sentencepiece("spm")
    stages = [{"job": "shrink", "parameters": "120K"}, {"use_peft": True}, {"quantization_aware": "q4_0"}]
    stages += [{"job": "export", "format": "gguf", "quantize": "q4_0"}, {"job": "export", "format": "gguf"}]
    options = {"model_name_or_path": name, "teacher_model_name_or_path": name, "stages": stages}
    train(**options)
    steps, files = read_steps(place / "out"), ["out/exports/out-q4_0.gguf", "out/exports/out-whole.gguf"]
    assert list(steps) == ["start", "stage 1 (shrink)", "stage 2 (gkd)", "student", *files]
    assert steps[files[1]]["same_answers"] == 1 and steps[files[0]]["bits_a_weight"] < 6
    assert steps[files[0]]["parameters"] == steps["student"]["parameters"] < steps["start"]["parameters"]
    assert 'PARAMETER stop "</s>"' in Path("out/exports/out-q4_0.Modelfile").read_text()

    monkeypatch.setattr(sys, "path", [str(Path(llama_cpp.find(llama_cpp.CONVERTER)).parent / "gguf-py"), *sys.path])
    import gguf

    stored = next(x for x in gguf.GGUFReader(files[0]).tensors if x.name == "blk.0.ffn_down.weight")
    trained = AutoModelForCausalLM.from_pretrained("out").model.layers[0].mlp.down_proj.weight.data
    assert torch.equal(torch.tensor(gguf.dequantize(stored.data, stored.tensor_type)), grid_of("q4_0")(trained))

    stamp = Path(files[0]).stat().st_mtime_ns
    train(**options)
    assert read_steps(place / "out") == steps and Path(files[0]).stat().st_mtime_ns == stamp


@needs_llama_cpp
def test_a_tokenizer_that_llama_cpp_reads_otherwise_is_an_error(place):
    """After a special token, llama.cpp adds a space where transformers does not."""
    with pytest.raises(ValueError, match="tokenizer gives other ids than training did: after '<s>'"):
        run(["export", save_with_sentencepiece("spm", add_prefix_space=True), "--format=gguf"])
    assert not list(Path("spm/exports").iterdir())


@needs_llama_cpp
def test_a_gguf_file_stops_on_every_stop_token_and_an_unknown_type_is_refused(place):
    name = save_with_sentencepiece("spm")
    model = AutoModelForCausalLM.from_pretrained(name)
    model.lm_head.weight.data[300] = 3 * model.lm_head.weight.data[301]  # It now writes this token often.
    model.generation_config.eos_token_id = [2, 300]
    model.save_pretrained(name)
    run(["export", name, "--format=gguf", "--quantize=f32"])
    line = read_steps(place / name)["spm/exports/spm-f32.gguf"]
    assert line["same_tokens"] > 0.98 and sum(row["scores"]["stop_rate"] for row in line["rows"]) > 5
    model.lm_head.weight.data[3 + 0xFF] = 9 * model.lm_head.weight.data[301]
    model.save_pretrained(name)
    run(["export", name, "--format=gguf"])
    assert read_steps(place / name)["spm/exports/spm-whole.gguf"]["same_answers"] < 1
    with pytest.raises(ValueError, match="no type q4. Choose one of:.*q4_k_m"):
        run(["export", name, "--format=gguf", "--quantize=q4"])


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([{"job": "export", "format": "hf"}, {}], "after the stages that train"),
        ([{}, {"job": "shrink", "layers": 2}], "yet to be distilled"),
        ([{"job": "shrink", "size": 2}, {}], "has `size`"),
        ([{}, {"job": "export", "format": "onnx"}], "Stage 2.*'onnx'"),
        ([{}, {"job": "export", "format": "hf", "output": 5}], "must be a path"),
    ],
)
def test_stages_that_cannot_ship_are_refused_before_any_runs(place, stages, message):
    with pytest.raises(ValueError, match=message):
        train(stages=stages)
    assert not Path("out/stages").exists()
