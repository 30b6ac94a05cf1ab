"""Each of our trainers, built alike."""

import torch
from datasets import Dataset
from torch.utils.data import TensorDataset

import gkd_plus
from tests import tiny

MODELS = {
    "GKD": ("student", "tied_teacher"),
    "Distillation": ("student", "tied_teacher"),
    "SFT": ("student", "tied_teacher"),
    "SFT alone": ("student", None),
    "Seq2SeqGKD": ("t5", "t5_teacher"),
    "Embedding": ("bert", "bert_teacher"),
}
NAMES = [*MODELS, "Adaptor"]
ROWS = [{"question": question, "answer": answer} for question, answer in tiny.pairs(12)]
_OWN = {
    "GKD": {"max_new_tokens": 4, "disable_dropout": False},
    "Distillation": {"max_completion_length": 4},
    "Seq2SeqGKD": {"max_new_tokens": 4, "disable_dropout": False},
}


def build(name, zoo, folder, rows=ROWS, trainer=None, **options):
    kind, parts = name.removesuffix(" alone"), dict(trainer or {})
    args = getattr(gkd_plus, f"{kind}Config")(str(folder), **tiny.SGD | _OWN.get(name, {}) | options)
    if name == "Adaptor":
        torch.manual_seed(0)
        features, model = torch.randn(12, 4), tiny.Classifier(5)
        model.body = torch.nn.Sequential(model.body, torch.nn.BatchNorm1d(5), torch.nn.Dropout(0.3))
        data = TensorDataset(features, features[:, :3].argmax(1))
        return gkd_plus.AdaptorTrainer(model, args, train_dataset=data, adaptor=model.adaptor, **parts)
    student, teacher = (each and str(zoo / each) for each in MODELS[name])
    parts = {"model": student, "teacher_model": teacher} | parts
    return getattr(gkd_plus, f"{kind}Trainer")(args=args, train_dataset=Dataset.from_list(rows), **parts)
