"""Classifiers and embedding models against TextBrewer and sentence-transformers, in equal time.

    python -m benchmarks.encoders classifier ours --data SENTENCES.txt --seeds 0 1 2
    python -m benchmarks.encoders sentences peer --data XQUAD_FOLDER --options '{"learning_rate": 3e-4}'

A run's clock starts before it loads its models, and its learning rate reaches 0 when the time is up.
"""

import argparse
import json
import random
import re
import tempfile
import time
from pathlib import Path

import sentence_transformers as st
import torch
import transformers
from datasets import Dataset, disable_progress_bars
from sentence_transformers.sentence_transformer import losses

import gkd_plus
from gkd_plus.cli.shrink import Size, shrink

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUIET = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_strategy": "no"}
QUIET |= {"num_train_epochs": 1000}


class TimeIsUp(Exception):
    pass


class Clock:
    """A tenth of the time that is left at the first step warms up, and the rate then falls linearly."""

    def __init__(self, seconds):
        self.end, self.first, self.steps = time.perf_counter() + seconds, None, 0

    def rate(self, step):
        now, self.steps = time.perf_counter(), step
        self.first = self.first or now
        if now >= self.end:
            raise TimeIsUp
        done = (now - self.first) / (self.end - self.first)
        return min(done / 0.1, (1 - done) / 0.9)

    def schedule(self, optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, self.rate)

    def run(self, trainer):
        trainer.create_optimizer()
        trainer.lr_scheduler = self.schedule(trainer.optimizer)
        try:
            trainer.train()
        except TimeIsUp:
            return trainer.model


def our_classifier(student, texts, clock, seed, folder, options):
    args = gkd_plus.ClassifierConfig(folder, seed=seed, **QUIET | options)
    return clock.run(gkd_plus.ClassifierTrainer(student, args, Dataset.from_dict({"text": texts}), teacher_model=SST2))


def textbrewer_classifier(student, texts, clock, seed, folder, options):
    """As in its example for MNLI: soft cross-entropy at a temperature of 8, and the states of all layers."""
    import textbrewer

    transformers.set_seed(seed)
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    model, teacher = (load(name, output_hidden_states=True) for name in (student, SST2))
    tokenizer = transformers.AutoTokenizer.from_pretrained(SST2)
    batches = torch.utils.data.DataLoader(
        texts,
        options.get("batch_size", 16),
        shuffle=True,
        collate_fn=lambda rows: dict(tokenizer(rows, padding=True, truncation=True, return_tensors="pt")),
    )
    pairs = enumerate([0, *(layer + 1 for layer in model.config.gkd_plus_layer_map["layers"])])
    matches = [{"layer_S": s, "layer_T": t, "feature": "hidden", "loss": "hidden_mse", "weight": 1} for s, t in pairs]
    method = {"temperature": options.get("temperature", 8), "intermediate_matches": matches * options.get("hidden", 1)}

    def adaptor(batch, outputs):
        return {"logits": outputs.logits, "hidden": outputs.hidden_states, "inputs_mask": batch["attention_mask"]}

    training = textbrewer.TrainingConfig(device="cpu", output_dir=folder, ckpt_steps=10**6)
    distiller = textbrewer.GeneralDistiller(
        training, textbrewer.DistillationConfig(**method), teacher, model, adaptor, adaptor
    )
    optimizer = torch.optim.AdamW(model.parameters(), options.get("learning_rate", 1e-4), fused=True)
    try:
        with distiller:
            distiller.train(
                optimizer, batches, num_steps=10**6, scheduler_class=clock.schedule, scheduler_args={}, max_grad_norm=1
            )
    except TimeIsUp:
        return model


@torch.no_grad()
def labels(model, texts):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(SST2), model.eval()
    batches = (tokenizer(texts[i : i + 32], padding=True, return_tensors="pt") for i in range(0, len(texts), 32))
    return torch.cat([model(**batch).logits.argmax(-1) for batch in batches])


def classifier_task(data, split):
    """The share of unseen sentences on which a model agrees with the teacher."""
    texts = sorted(set(filter(None, map(str.strip, data.read_text().splitlines()))))
    random.Random(0).shuffle(texts)
    unseen = sorted(texts[:1000] if split == "validation" else texts[1000:3000], key=len)
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    wanted = labels(load(SST2), unseen)

    def score(model):
        return (labels(load(model) if isinstance(model, str) else model, unseen) == wanted).float().mean().item()

    return texts[3000:], score


def retrieval_task(data, split):
    """MRR@10 of a question's paragraph, among all 240 of XQuAD. A training row has the sentence with the answer."""
    train, test = (
        [json.loads(line) for line in (data / f"xquad_en_{name}.jsonl").read_text().splitlines()]
        for name in ("train", "test")
    )
    for row in train + test:
        row["sentences"] = re.split(r"(?<=[a-z)][.?!]) (?=[A-Z])", row["context"])
        row["answer"] = next((x for x in row["sentences"] if row["answer"] in x), row["sentences"][0])
    corpus = sorted({row["context"] for row in train + test})
    contexts = list(dict.fromkeys(row["context"] for row in train))
    unseen = test if split == "test" else [row for row in train if row["context"] in contexts[:30]]

    def score(model):
        model = st.SentenceTransformer(model) if isinstance(model, str) else model
        hits = st.util.semantic_search(model.encode([row["question"] for row in unseen]), model.encode(corpus))
        found = ([corpus[hit["corpus_id"]] for hit in each] for each in hits)
        ranks = [x.index(row["context"]) + 1 for row, x in zip(unseen, found, strict=True) if row["context"] in x]
        return sum(1 / rank for rank in ranks) / len(unseen)

    return [row for row in train if row["context"] not in contexts[:30]], score


def sentences_of(rows):
    return sorted({text for row in rows for text in (row["question"], *row["sentences"])})


def our_embedder(teacher, table):
    def train(student, rows, clock, seed, folder, options):
        args = gkd_plus.EmbeddingConfig(folder, seed=seed, **QUIET | {"per_device_train_batch_size": 16} | options)
        return clock.run(
            gkd_plus.EmbeddingTrainer(student, args, Dataset.from_list(table(rows)), teacher_model=teacher)
        )

    return train


def library_run(model, table, loss, clock, seed, folder, options):
    options = QUIET | {"per_device_train_batch_size": 16} | options
    args = st.SentenceTransformerTrainingArguments(folder, seed=seed, **options)
    return clock.run(st.SentenceTransformerTrainer(model, args, Dataset.from_dict(table), loss=loss))


def library_on_sentences(student, rows, *run):
    """As in its example of layer reduction: the squared error from embeddings that are computed once."""
    model, texts = st.SentenceTransformer(student), sentences_of(rows)
    table = {"sentence": texts, "label": st.SentenceTransformer(MINILM).encode(texts).tolist()}
    return library_run(model, table, losses.MSELoss(model), *run)


def library_on_scores(student, rows, *run):
    """As in its example for MS MARCO: margins over mined negatives, which the cross-encoder scores once."""
    model = st.SentenceTransformer(student)
    questions, answers = ([row[name] for row in rows] for name in ("question", "answer"))
    corpus = sorted(set(answers))
    hits = st.util.semantic_search(model.encode(questions), model.encode(corpus), top_k=2)
    found = ([corpus[hit["corpus_id"]] for hit in each] for each in hits)
    negatives = [next(text for text in texts if text != answer) for texts, answer in zip(found, answers, strict=True)]
    reranker = st.CrossEncoder(RERANKER, activation_fn=torch.nn.Identity())
    right, wrong = (reranker.predict(list(zip(questions, each, strict=True))) for each in (answers, negatives))
    table = {"query": questions, "positive": answers, "negative": negatives, "label": (right - wrong).tolist()}
    # The student's embeddings have unit length, so a plain dot product could not reach the teacher's margins.
    loss = losses.MarginMSELoss(model, lambda a, b: 20 * st.util.pairwise_cos_sim(a, b))
    return library_run(model, table, loss, *run)


TASKS = {
    "classifier": (SST2, classifier_task, {"ours": our_classifier, "peer": textbrewer_classifier}),
    "sentences": (
        MINILM,
        retrieval_task,
        {"ours": our_embedder(MINILM, lambda rows: [{"text": x} for x in sentences_of(rows)])}
        | {"peer": library_on_sentences},
    ),
    "reranker": (
        MINILM,
        retrieval_task,
        {"ours": our_embedder(RERANKER, lambda rows: [{k: x[k] for k in ("question", "answer")} for x in rows])}
        | {"peer": library_on_scores},
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("side", choices=("ours", "peer", "before"))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--options", type=json.loads, nargs="+", default=[{}], help="each is a run of its own")
    given = parser.parse_args()
    disable_progress_bars(), transformers.utils.logging.disable_progress_bar()
    source, task, sides = TASKS[given.task]
    rows, score = task(given.data, given.split)
    with tempfile.TemporaryDirectory() as folder:
        shrink(source, student := f"{folder}/student", Size(layers="2"))
        about = {"task": given.task, "side": given.side, "split": given.split}
        if given.side == "before":
            return print(json.dumps(about | {"score": score(student), "whole_model": score(source)}))
        for options in given.options:
            for seed in given.seeds:
                clock = Clock(given.seconds)
                model = sides[given.side](student, rows, clock, seed, f"{folder}/run", options)
                result = {"seconds": given.seconds, "options": options, "seed": seed, "steps": clock.steps}
                print(json.dumps(about | result | {"score": score(model)}), flush=True)


if __name__ == "__main__":
    main()
