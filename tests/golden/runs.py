"""Short runs of each trainer. `python -m tests.golden.runs NAME...` records them with today's code.

Record a run again only when its result is meant to change, and say why in the commit.
"""

import sys
import tempfile
import zlib
from pathlib import Path

import torch
from datasets import Dataset
from safetensors.torch import load_file, save_file

import gkd_plus
from gkd_plus.cli.main import run
from tests import tiny

FOLDER = Path(__file__).parent
SHORT = tiny.SGD | {"max_steps": 4, "learning_rate": 0.1, "max_grad_norm": 1.0}
SHORT |= {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 3}
GREEDY = {"temperature": 0.0, "max_new_tokens": 6}
CURVES = ("loss", "divergence", "cross_entropy", "hidden_loss", "encoder_hidden_loss", "entropy", "completion_length")


def noise(name, like):
    """Weights that depend on a name alone, so that no library's way to initialise them is recorded."""
    values = 0.3 * torch.randn(like.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    return 1 + values / 3 if "norm" in name.lower() and name.endswith("weight") else values


def fixed_zoo(folder):
    for file in tiny.save_zoo(folder).glob("*/model.safetensors"):
        weights = {name: noise(f"{file.parent.name}/{name}", w) for name, w in load_file(file).items()}
        save_file(weights, file, {"format": "pt"})
    return folder


def gkd(zoo, folder, student="student", teacher="teacher", peft_config=None, **options):
    extra = {"eval_dataset": tiny.chats(5, seed=1), "peft_config": peft_config}
    trainer = tiny.gkd(zoo, folder, student, teacher, tiny.chats(17), extra, **SHORT | GREEDY | options)
    trainer.generation_config.eos_token_id = list(range(2, tiny.VOCAB, 6))  # Samples then differ in length.
    return trainer


def cached(zoo, folder):
    Dataset.from_list([*tiny.chats(17), *tiny.chats(5, seed=1)]).to_json(folder / "rows.jsonl")
    recipe = tiny.QUIET | {"model_name_or_path": zoo / "student", "teacher_model_name_or_path": zoo / "teacher"}
    recipe |= {"teacher_cache_dir": folder / "cache", "dataset_name": folder / "rows.jsonl", "output_dir": folder}
    run(["cache", "--lmbda=0", *(f"--{key}={value}" for key, value in recipe.items())])
    return gkd(zoo, folder, teacher_cache_dir=str(folder / "cache"))


def sft(zoo, folder, **options):
    data = {"train_dataset": tiny.chats(40), "eval_dataset": tiny.chats(5, seed=1)}
    args = gkd_plus.SFTConfig(str(folder), **SHORT | options)
    return gkd_plus.SFTTrainer(str(zoo / "student"), args, teacher_model=str(zoo / "teacher"), **data)


def seq2seq(zoo, folder, name, teacher=True, **options):
    data = [Dataset.from_list([{"prompt": q, "completion": a} for q, a in tiny.pairs(n)]) for n in (17, 5)]
    args = gkd_plus.Seq2SeqGKDConfig(str(folder), **SHORT | GREEDY | options)
    teacher = str(zoo / f"{name}_teacher") if teacher else None
    return gkd_plus.Seq2SeqGKDTrainer(str(zoo / name), args, None, *data, teacher_model=teacher)


def embedding(zoo, folder):
    data = Dataset.from_list([{"question": q, "answer": a} for q, a in tiny.pairs(18)])
    args = gkd_plus.EmbeddingConfig(str(folder), **SHORT)
    return gkd_plus.EmbeddingTrainer(str(zoo / "bert"), args, data, data, teacher_model=str(zoo / "bert_teacher"))


def adaptor(zoo, folder):
    data = torch.utils.data.TensorDataset(noise("features", torch.empty(18, 4)), torch.arange(18) % 3)
    student, teacher = tiny.Classifier(5), tiny.Classifier(9)
    for model in (student, teacher):
        model.load_state_dict({name: noise(name, weight) for name, weight in model.state_dict().items()})
    args = gkd_plus.AdaptorConfig(str(folder), hidden_weight=1.0, **SHORT)
    return gkd_plus.AdaptorTrainer(student, args, None, data, data, adaptor=student.adaptor, teacher_model=teacher)


RUNS = {
    "off_policy": lambda *at: gkd(*at, ce_weight=0.5),
    "padded": lambda *at: gkd(*at, "gpt2", divergence="skew_kl", distill_temperature=2.0),
    "on_policy": lambda *at: gkd(*at, lmbda=1.0, beta=1.0, eval_generate=True),
    "mixed": lambda *at: gkd(*at, lmbda=0.5, seq_kd=True, ce_weight=0.5),
    "hidden_states": lambda *at: gkd(*at, "tied", "tied_teacher", lmbda=0.5, hidden_weight=0.2, hidden_loss="cosine"),
    "lora": lambda *at: gkd(*at, peft_config=tiny.lora(), lmbda=0.5),
    "lora_on_its_base": lambda *at: gkd(*at, teacher="student", peft_config=tiny.lora(), lmbda=0.5),
    "cached": cached,
    "sft": sft,
    "sft_packed": lambda *at: sft(*at, packing=True, max_length=64),
    "t5": lambda *at: seq2seq(*at, "t5", lmbda=0.5, ce_weight=0.5, hidden_weight=0.2, hidden_normalize=True),
    "bart_alone": lambda *at: seq2seq(*at, "bart", teacher=False),
    "embedding": embedding,
    "adaptor": adaptor,
}


def result(name, zoo, folder):
    """A run's logged curves, its last evaluation and its final weights."""
    trainer = RUNS[name](zoo, folder)
    for key, parameter in trainer.model.named_parameters():
        if "lora_" in key:
            parameter.data.copy_(noise(key, parameter))
    trainer.train()
    found = {key: tiny.logged(trainer, key) for key in CURVES}
    if name == "embedding":  # sentence-transformers logs the terms its own way.
        found = {"loss": found["loss"]}
    evaluation = trainer.evaluate()
    found |= {key: [evaluation[key]] for key in ("eval_loss", "eval_sample_divergence") if key in evaluation}
    curves = {key: torch.tensor(values) for key, values in found.items() if values}
    return curves | {f"weight/{key}": weight for key, weight in tiny.weights(trainer.model).items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        models = fixed_zoo(Path(scratch, "zoo"))
        for each in sys.argv[1:]:
            save_file(result(each, models, Path(scratch, each)), FOLDER / f"{each}.safetensors")
