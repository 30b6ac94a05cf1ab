import json
import re
import shutil
import sys

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from gkd_plus import AlignmentCollator
from gkd_plus.cli.main import main, run
from tests import reference, tiny
from tests.ranks.launch import ROOT, accelerate, assert_succeeded, needs_deepspeed, python


def recipe(name):
    return ["--config", str(ROOT / f"recipes/{name}.yaml")]


# With this seed, the first step trains on all eight answers of the data set, and the second on the student's own.
TWO_STEPS = {
    "cold_start": 0,
    "seq_kd": False,
    "beta": 0.5,
    "lmbda": 0.5,
    "seed": 3,
    "max_new_tokens": 4,
    "save_steps": 1,
}
PLAIN_SGD = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}


def assert_first_step_is_plain_autograds(zoo, run, limit, batch=None, **loss):
    """A new adapter's B is 0, so its first step leaves A alone and sets B to minus the gradient."""
    student = AutoPeftModelForCausalLM.from_pretrained(
        run / "checkpoint-1", is_trainable=True, dtype=torch.float
    ).eval()
    ups = [p for name, p in student.named_parameters() if "lora_B" in name]
    update = torch.cat([p.detach().flatten() for p in ups])
    for p in ups:
        p.data.zero_()
    batch = batch or AlignmentCollator(tiny.tokenizer())(list(tiny.chats(8)))
    expected = reference.causal_loss(student, AutoModelForCausalLM.from_pretrained(zoo / "teacher"), batch, **loss)
    gradient = torch.cat([each.flatten() for each in torch.autograd.grad(expected, ups)])
    history = json.loads((run / "trainer_state.json").read_text())["log_history"]
    assert history[0]["loss"] == pytest.approx(expected.item(), rel=limit / 5)
    assert (update + gradient).norm() < limit * gradient.norm()
    return history


@pytest.mark.parametrize(
    ("config", "entry", "extra"),
    [
        pytest.param("zero3", [ROOT / "recipes/gkd.py"], {}, marks=needs_deepspeed),
        pytest.param("ddp", ["-m", "gkd_plus", "gkd"], {"teacher_sharding": "shard"}, marks=pytest.mark.slow),
    ],
)
def test_accelerate_launch_trains_a_recipe_on_two_ranks(zoo, tmp_path, flags, config, entry, extra):
    done = accelerate(config, 2, *entry, *recipe("gkd_lora"), *flags(**TWO_STEPS, **PLAIN_SGD, **extra))
    assert_succeeded(done)
    history = assert_first_step_is_plain_autograds(zoo, tmp_path / "out", limit=0.1)
    assert history[1]["share/student"] == 1
    assert (tmp_path / "out/checkpoint-2/rng_state_1.pth").exists()
    assert (tmp_path / "out/checkpoint-2/global_step2").exists() == (config == "zero3")


OLD_SCRIPT = """
import sys
from datasets import load_dataset
from transformers import AutoTokenizer
from gkd_plus import *

script, args, model = TrlParser((ScriptArguments, GKDConfig, ModelConfig)).parse_args_and_config()
assert get_kbit_device_map() is None and LogCompletionsCallback
shared = {name: getattr(model, name) for name in ("trust_remote_code", "attn_implementation", "torch_dtype")}
shared |= {"revision": model.model_revision, "device_map": None, "quantization_config": get_quantization_config(model)}
args.model_init_kwargs = shared | {"use_cache": not args.gradient_checkpointing}
args.teacher_model_init_kwargs = shared | {"dtype": model.torch_dtype, "use_cache": True}
tokenizer = AutoTokenizer.from_pretrained(model.model_name_or_path, padding_side="right", model_max_length=8192)
tokenizer.pad_token = tokenizer.eos_token
rows = load_dataset("json", data_files=script.dataset_name, split="train")
names = model.model_name_or_path, args.teacher_model_name_or_path
trainer = GKDTrainer(*names, args, train_dataset=rows, processing_class=tokenizer, peft_config=get_peft_config(model))
trainer.train()
trainer.save_model(args.output_dir)
trainer.save_state()
"""


@pytest.mark.slow
@needs_deepspeed
def test_a_script_for_trl_0_23_runs_on_zero3(zoo, tmp_path, flags):
    (tmp_path / "old.py").write_text(OLD_SCRIPT)
    options = {"use_peft": True, "torch_dtype": "bfloat16"} | TWO_STEPS | PLAIN_SGD
    done = accelerate("zero3", 2, tmp_path / "old.py", *flags(**options))
    assert_succeeded(done)
    assert assert_first_step_is_plain_autograds(zoo, tmp_path / "out", limit=0.1)[1]["share/student"] == 1


def test_demo_then_eval_then_report(zoo, tmp_path, flags, capsys):
    prompts = [
        {"question": "<script>alert(1)</script> \x1b[2J", "answer": "a cat"},
        {"question": "dog", "answer": "#### 3"},
    ]
    (tmp_path / "eval.json").write_text(json.dumps(prompts))
    options = [
        *recipe("demo"),
        *flags(eval_dataset_name=tmp_path / "eval.json", max_new_tokens=5, learning_rate=0.01, bf16=False),
    ]
    run(["gkd", *options])
    out = capsys.readouterr().out
    assert "Base: " in out and "Student: " in out and "Teacher: " in out and "\x1b" not in out

    run(["eval", *options])
    results, history = (
        json.loads((tmp_path / "out" / name).read_text()) for name in ("eval.json", "trainer_state.json")
    )
    during = [entry["eval_sample_divergence"] for entry in history["log_history"] if "eval_loss" in entry]
    assert [results[name]["divergence"] for name in ("base", "student")] == pytest.approx(
        [during[0], during[-1]], rel=1e-4
    )
    assert abs(during[0] - during[-1]) > 1e-3
    assert set(results["teacher"]) >= {"stop_rate", "length", "repetition", "rougeL", "answer_match"}

    run(["report", str(tmp_path / "out")])
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;script&gt;" in page and not re.search(r"<script|src=|href=", page)
    assert all(text in page for text in ("sample_divergence", "teacher forward", "Step 0", "Step 2", "<h3>Teacher"))


def test_sample_divergence_matches_the_reference(zoo, tmp_path):
    trainer = tiny.gkd(zoo, tmp_path, eval_generate=True, trainer={"eval_dataset": tiny.chats(1)})
    prompt = torch.tensor([trainer.eval_dataset[0]["prompt_ids"]])
    ids = trainer.model.generate(prompt, max_new_tokens=6)
    logits = (model(ids).logits[0, prompt.shape[1] - 1 : -1] for model in (trainer.model, trainer.teacher_model))
    assert trainer.evaluate()["eval_sample_divergence"] == pytest.approx(reference.loss(*logits).item(), rel=1e-5)


def test_shrink_then_seq2seq(zoo, tmp_path, flags, capsys):
    run(["shrink", str(zoo / "t5_teacher"), str(tmp_path / "small"), "--layers", "0,3", "--encoder_layers", "1"])
    columns = json.dumps({"prompt": "ask: {answer}", "completion": "question"})
    options = flags(
        tmp_path / "small",
        "t5_teacher",
        eval_dataset_name=tmp_path / "held_out.jsonl",
        dataset_columns=columns,
        max_new_tokens=4,
    )
    run(["seq2seq", *recipe("seq2seq"), *options])
    assert "eval_rougeL" in capsys.readouterr().out
    config = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out").config
    assert (config.num_layers, config.num_decoder_layers) == (1, 2)


def test_sft_and_embedding_recipes(zoo, tmp_path, flags, capsys):
    fp32 = {"bf16": False, "dtype": "float32", "teacher_model_init_kwargs": '{"dtype": "float32"}'}
    run(["sft", *recipe("sft"), *flags(max_length=96, save_steps=1, lora_dropout=0, **fp32, **PLAIN_SGD)])
    batch = tiny.tokenizer().apply_chat_template(list(tiny.chats(8)["messages"]), padding=True, return_tensors="pt")
    batch["labels"] = AlignmentCollator(tiny.tokenizer())(list(tiny.chats(8)))["labels"]
    loss = {"divergence": "forward_kl", "ce_weight": 0.5, "distill_weight": 0.5}
    assert_first_step_is_plain_autograds(zoo, tmp_path / "out", 1e-4, batch, **loss)
    options = {
        "eval_dataset_name": tmp_path / "held_out.jsonl",
        "output_dir": tmp_path / "embedder",
        "dataset_columns": "{}",
    }
    run(["embedding", *recipe("embedding"), *flags("bert", "bert_teacher", **options)])
    assert "recall@5" in capsys.readouterr().out and (tmp_path / "embedder/modules.json").exists()


def test_a_mixture_of_formats_and_resume_left_on(tmp_path, flags, capsys):
    tiny.chats(8).to_parquet(tmp_path / "chats.parquet")
    parts = [
        {"path": "json", "data_files": str(tmp_path / "rows.jsonl")},
        {"path": "parquet", "data_files": str(tmp_path / "chats.parquet")},
    ]
    (tmp_path / "mix.yaml").write_text(
        json.dumps({"datasets": parts, "test_split_size": 0.25, "resume_from_checkpoint": True})
    )
    options = ["--config", str(tmp_path / "mix.yaml"), *(flag for flag in flags(lmbda=0) if "dataset_name" not in flag)]
    run(["inspect", *options])
    assert re.search(r"train set. Format: (?=.*question/answer)(?=.*messages)", capsys.readouterr().out)
    run(["gkd", *options])
    run(["gkd", *options, "--max_steps=3"])
    assert "The saved model is from step 3" in capsys.readouterr().out
    steps = [
        e["step"] for e in json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"] if "loss" in e
    ]
    assert steps == [1, 2, 3]


def test_inspect_needs_no_weights_and_exits_when_training_would(zoo, tmp_path, flags, capsys, monkeypatch):
    for name in ("student", "teacher"):
        shutil.copytree(zoo / name, tmp_path / name, ignore=shutil.ignore_patterns("*.safetensors"))
    options = ["inspect", *flags(tmp_path / "student", tmp_path / "teacher", use_peft=True, max_length=24, lmbda=0)]
    run(options)
    out = capsys.readouterr().out
    assert f"assistant\n[[{tiny.pairs(1)[0][1][:5]}" in out
    assert all(text in out for text in ("question/answer (8 rows)", "answers cut", "90%", "448", "fsdp2"))
    (tmp_path / "rows.jsonl").write_text('{"question": "cat"}')
    monkeypatch.setattr(sys, "argv", ["gkd-plus", *options])
    with pytest.raises(SystemExit, match="rows.jsonl, line 1.*lmbda=1"):
        main()


def test_help_is_quick_and_the_losses_need_only_torch():
    code = "import sys, gkd_plus.cli.main; assert 'torch' not in sys.modules; from gkd_plus import divergence_loss; "
    done = python("-c", code + "assert 'transformers' not in sys.modules")
    assert done.returncode == 0, done.stdout


def test_a_second_stage_trains_on_from_a_saved_adapter(tmp_path, flags, caplog):
    run(["gkd", *flags(lmbda=0, use_peft=True, lora_r=2)])
    run(["gkd", *flags(tmp_path / "out", lmbda=0, use_peft=True, output_dir=tmp_path / "second")])
    assert json.loads((tmp_path / "second/adapter_config.json").read_text())["r"] == 2 and "own settings" in caplog.text
