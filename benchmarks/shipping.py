"""Quantisation-aware distillation, pruning and draft models, on SmolLM2 and GSM8K.

    python -m benchmarks.shipping rounding --data FOLDER/gsm8k --options '{"max_steps": 100}'

It reads DATA_train.jsonl and DATA_test.jsonl, so `--data recipes/data/sums` names the demo's sums.
Settings are tried with `--split validation`.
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
SAMPLING = {"do_sample": True, "temperature": 1.0, "top_k": 0}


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


def prompts_of(rows, tokenizer):
    turns = [[{"role": "user", "content": row["question"]}] for row in rows]
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True, padding=True, return_tensors="pt")


def draft(train, unseen, folder, options):
    """Rejections are one minus the shared probability, at each token of answers that the large model samples."""
    options = {"divergence": "tvd", "seq_kd": True, "temperature": 1.0, "max_new_tokens": 64} | options
    trained, seconds = distil(SMALL, LARGE, train, folder, options)
    drafts, target, found = {"undistilled": load(SMALL), "distilled": trained}, load(LARGE), {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(LARGE, padding_side="left")
    batch = prompts_of(unseen, tokenizer)
    start = batch["input_ids"].shape[1]
    torch.manual_seed(0)
    written = target.generate(**batch, **SAMPLING, max_new_tokens=options["max_new_tokens"])
    for ids, padding in zip(written, (batch["attention_mask"] == 0).sum(1), strict=True):
        count = min(len(ids) - start, int((ids[start:] != tokenizer.eos_token_id).sum()) + 1)
        with torch.no_grad():
            read = {"input_ids": ids[None, padding : start + count - 1], "logits_to_keep": count}
            wanted = target(**read).logits.softmax(-1)
            for name, model in drafts.items():
                shared = torch.minimum(model(**read).logits.softmax(-1), wanted).sum(-1)
                found.setdefault(name, []).append(1 - shared.mean().item())
    return compared(found, "distilled", "undistilled") | {"seconds": seconds}


def speed(train, unseen, folder, options):
    """Tokens a second of transformers' assisted generation, with the draft that is in `folder`, over those without."""
    drafts, target = {"none": None, "undistilled": load(SMALL), "distilled": load(folder)}, load(LARGE)
    tokenizer, spent = transformers.AutoTokenizer.from_pretrained(LARGE), {name: torch.zeros(2) for name in drafts}
    for row in unseen:
        for name, model in drafts.items():
            prompt, start = prompts_of([row], tokenizer), time.perf_counter()
            torch.manual_seed(0)
            ids = target.generate(**prompt, assistant_model=model, **SAMPLING | {"max_new_tokens": 64} | options)
            spent[name] += torch.tensor([ids.shape[1] - prompt["input_ids"].shape[1], time.perf_counter() - start])
    rates = {name: float(tokens / seconds) for name, (tokens, seconds) in spent.items()}
    return {name: rate / rates["none"] for name, rate in rates.items()}


def main():
    tasks = {task.__name__: task for task in (rounding, pruning, draft, speed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", help="keeps the student. `speed` reads its draft from there")
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--rows", type=int, default=48, help="to score on")
    parser.add_argument("--options", type=json.loads, nargs="+", default=[{}], help="each is a run of its own")
    given = parser.parse_args()
    disable_progress_bars(), transformers.utils.logging.disable_progress_bar()
    files = (Path(f"{given.data}_{name}.jsonl") for name in ("train", "test"))
    train, test = ([json.loads(line) for line in file.read_text().splitlines()] for file in files)
    unseen = (test if given.split == "test" else train[:100])[: given.rows]
    for options in given.options:
        with tempfile.TemporaryDirectory() as folder:
            result = tasks[given.task](train[100:], unseen, given.output or folder, options)
        print(
            json.dumps(
                {
                    "task": given.task,
                    "data": given.data.name,
                    "split": given.split,
                    "rows": given.rows,
                    "options": options,
                }
                | result
            )
        )


if __name__ == "__main__":
    main()
