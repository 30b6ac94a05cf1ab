"""Tiny Marian, NLLB and mBART-50 models with their real tokenizer classes, and a generated pair of languages."""

import io
import json
import random

import sentencepiece
import torch
import transformers

from tests import tiny

DICTIONARY = dict(zip(tiny.WORDS[:8], "ka lo mi nu pe ro su ti".split(), strict=True))
LANGUAGES = {"marian": ("eng", "xyz"), "m2m_100": ("eng_Latn", "deu_Latn"), "mbart": ("en_XX", "de_DE")}
_PIECES = [f"▁{word}" for word in (*DICTIONARY, *DICTIONARY.values())]


def rows(count, seed=0):
    """The other language has other words, in the opposite order."""
    rng = random.Random(seed)
    sources = [rng.sample(list(DICTIONARY), rng.randint(4, 5)) for _ in range(count)]
    return [{"prompt": " ".join(x), "completion": " ".join(DICTIONARY[word] for word in x[::-1])} for x in sources]


def tokenizer(kind, folder):
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    if kind == "mbart":
        return transformers.MBart50Tokenizer(vocab=[(piece, 0.0) for piece in special + _PIECES])
    if kind == "m2m_100":
        merges = dict.fromkeys((piece[:end], piece[end]) for piece in _PIECES for end in range(1, len(piece)))
        pieces = dict.fromkeys([*special, *"".join(_PIECES), *map("".join, merges)])
        return transformers.NllbTokenizer(vocab={x: i for i, x in enumerate(pieces)}, merges=list(merges))
    model, lines = io.BytesIO(), (text for row in rows(50) for text in row.values())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, model_type="word", vocab_size=19, minloglevel=2
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "words.spm").write_bytes(model.getvalue())
    (folder / "words.json").write_text(json.dumps({x: i for i, x in enumerate([*special, ">>xyz<<", *_PIECES])}))
    return transformers.MarianTokenizer(*(str(folder / f"words.{end}") for end in ("spm", "spm", "json")))


def save(kind, folder, layers=2):
    words = tokenizer(kind, folder)
    shape = {"vocab_size": len(words), "d_model": 48, "max_position_embeddings": 32, "scale_embedding": True}
    shape |= {"pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1 if kind == "marian" else 2}
    shape |= {"dropout": 0.0, "attention_dropout": 0.0, "forced_eos_token_id": None, "init_std": 0.08}
    for stack in ("encoder", "decoder"):
        shape |= {f"{stack}_layers": layers, f"{stack}_attention_heads": 4, f"{stack}_ffn_dim": 64}
        shape[f"{stack}_layerdrop"] = 0.0
    torch.manual_seed(0)
    transformers.AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.for_model(kind, **shape)).save_pretrained(
        folder
    )
    words.save_pretrained(folder)
    return str(folder)
