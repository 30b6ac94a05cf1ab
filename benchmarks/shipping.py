"""Quantisation-aware distillation, pruning and draft models, on SmolLM2 and GSM8K.

    python -m benchmarks.shipping rounding --data GSM8K_FOLDER --options '{"max_steps": 100}'

The folder has gsm8k_train.jsonl and gsm8k_test.jsonl. Settings are tried with `--split validation`.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
import transformers
from datasets import Dataset, disable_progress_bars
from peft import LoraConfig

import gkd_plus
from gkd_plus.cli.shrink import Size, shrink
from gkd_plus.models.fast.onednn import use_onednn
from gkd_plus.quantization.training import train_through
from gkd_plus.report.scores import difference, score_of

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
USUAL = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
USUAL |= {"lmbda": 0.0, "divergence": "forward_kl", "activation_checkpointing": False, "warmup_steps": 3}
USUAL |= {"per_device_train_batch_size": 4, "logging_steps": 10, "teacher_model_init_kwargs": {"dtype": "float32"}}


def load(name):
    use_onednn(model := transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval())
    return model


def distil(student, teacher, rows, folder, options):
    """`lora_r` among the options trains an adapter, which is then merged."""
    options = dict(options)
    rank = options.pop("lora_r", None)
    adapter = rank and LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    args = gkd_plus.GKDConfig(folder, **USUAL | options, save_merged_model=bool(rank) or None)
    trainer = gkd_plus.GKDTrainer(student, teacher, args, train_dataset=Dataset.from_list(rows), peft_config=adapter)
    seconds = trainer.train().metrics["train_runtime"]
    trainer.save_model()
    return load(f"{folder}/merged" if rank else folder), seconds


@torch.no_grad()
def divergences(models, teacher, rows):
    """For each model and row, the mean KL from the teacher over the tokens of the row's answer."""
    collator, found = gkd_plus.AlignmentCollator(transformers.AutoTokenizer.from_pretrained(SMALL)), {}
    for row in rows:
        batch = collator([row])
        places = (batch["labels"][0, 1:] != -100).nonzero()[:, 0]
        wanted = teacher(batch["input_ids"], logits_to_keep=places).logits[0].log_softmax(-1)
        for name, model in models.items():
            given = model(batch["input_ids"], logits_to_keep=places).logits[0].log_softmax(-1)
            found.setdefault(name, []).append((wanted.exp() * (wanted - given)).sum(-1).mean().item())
    return found


def compared(found, ours, theirs):
    scores = {name: str(score_of(values)) for name, values in found.items()}
    gain = str(difference(list(zip(found[theirs], found[ours], strict=True))))
    return scores | {"gain": gain, "share": 1 - sum(found[ours]) / sum(found[theirs])}


def rounding(train, unseen, folder, options):
    options = {"quantization_aware": "q4_0"} | options
    trained, seconds = distil(SMALL, SMALL, train, folder, options)
    models = {"plain": load(SMALL), "trained": trained}
    for model in models.values():
        train_through(model, options["quantization_aware"])
    return compared(divergences(models, load(SMALL), unseen), "trained", "plain") | {"seconds": seconds}


def pruning(train, unseen, folder, options):
    """Both students get the same steps on the same rows."""
    models, facts = {}, {}
    for name, size in {"pruned": Size(parameters="90M", rows=32), "layers": Size(layers="17")}.items():
        shrink(SMALL, f"{folder}/{name}", size, Dataset.from_list(train))
        models[f"{name} before"] = load(f"{folder}/{name}")
        models[name], seconds = distil(f"{folder}/{name}", SMALL, train, f"{folder}/{name}-run", options)
        facts |= {f"{name} parameters": models[name].num_parameters(), f"{name} seconds": seconds}
    return compared(divergences(models, load(SMALL), unseen), "pruned", "layers") | facts


def draft(train, unseen, folder, options, tokens=64):
    """Rejections are one minus the shared probability, at each token of answers that the large model samples."""
    trained, seconds = distil(SMALL, LARGE, train, folder, {"divergence": "tvd", "max_new_tokens": tokens} | options)
    return drafting({"undistilled": load(SMALL), "distilled": trained}, load(LARGE), unseen, tokens) | {
        "seconds": seconds
    }


@torch.no_grad()
def drafting(drafts, target, unseen, tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(LARGE, padding_side="left")
    turns = [[{"role": "user", "content": row["question"]}] for row in unseen]
    batch = tokenizer.apply_chat_template(turns, add_generation_prompt=True, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "max_new_tokens": tokens, "min_new_tokens": tokens}
    found, prompts = {name: [] for name in drafts}, []
    for ids, padding in zip(target.generate(**batch, **sampling), (batch["attention_mask"] == 0).sum(1), strict=True):
        prompts.append(ids[None, padding:-tokens])
        wanted = target(ids[None, padding:-1], logits_to_keep=tokens).logits.softmax(-1)
        for name, model in drafts.items():
            given = model(ids[None, padding:-1], logits_to_keep=tokens).logits.softmax(-1)
            found[name].append(1 - torch.minimum(given, wanted).sum(-1).mean().item())
    times = dict.fromkeys([None, *drafts], 0.0)
    for prompt in prompts[:3]:
        for name in times:
            start = time.perf_counter()
            target.generate(prompt, assistant_model=drafts.get(name), **sampling)
            times[name] += time.perf_counter() - start
    speeds = {f"{name} speed-up": times[None] / times[name] for name in drafts}
    return compared(found, "distilled", "undistilled") | speeds


def main():
    tasks = {task.__name__: task for task in (rounding, pruning, draft)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--rows", type=int, default=48, help="to score on")
    parser.add_argument("--options", type=json.loads, nargs="+", default=[{}], help="each is a run of its own")
    given = parser.parse_args()
    disable_progress_bars(), transformers.utils.logging.disable_progress_bar()
    train, test = (
        [json.loads(line) for line in (given.data / f"gsm8k_{name}.jsonl").read_text().splitlines()]
        for name in ("train", "test")
    )
    unseen = (test if given.split == "test" else train[:100])[: given.rows]
    for options in given.options:
        with tempfile.TemporaryDirectory() as folder:
            result = tasks[given.task](train[100:], unseen, folder, options)
        print(json.dumps({"task": given.task, "split": given.split, "rows": given.rows, "options": options} | result))


if __name__ == "__main__":
    main()
