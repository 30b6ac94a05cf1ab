import os
from pathlib import Path

import pytest
import sentencepiece
from datasets import Dataset
from transformers import LlamaTokenizer

from gkd_plus.export import llama_cpp
from tests import tiny

SHAPE = {"width": 64, "layers": 4, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
SHAPE |= {"head_dim": 16, "initializer_range": 0.1}


def has_llama_cpp():
    try:
        return all(map(llama_cpp.find, (llama_cpp.CONVERTER, "llama-quantize", "llama-server")))
    except ValueError:
        return False


# Where the variable is set, as `make test` does after `make llama-cpp`, missing programs are a failure.
needs_llama_cpp = pytest.mark.skipif(
    not has_llama_cpp() and not os.environ.get(llama_cpp.HOME), reason="`make llama-cpp` installs llama.cpp"
)


def save_model(folder, kind="llama", words=None, unwritten=slice(0), **options):
    model = tiny.model(kind, **SHAPE | options)
    for weight in model.parameters():  # Norms and biases start alike, which would hide a mix-up.
        weight.data.add_(0.05 * weight.data.clone().normal_())
    model.lm_head.weight.data[unwritten] = 0
    model.save_pretrained(folder), (words or tiny.tokenizer()).save_pretrained(folder)
    return str(folder)


def save_with_sentencepiece(folder, add_prefix_space=False):
    """llama.cpp knows a byte-level tokenizer only by the hash of a published one."""
    Path(folder).mkdir()
    lines = (" ".join(["user assistant", *pair]) for pair in tiny.pairs(200))
    options = {"model_type": "bpe", "vocab_size": tiny.VOCAB, "byte_fallback": True, "minloglevel": 2}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_prefix=f"{folder}/tokenizer", **options)
    template = "{% for m in messages %}{{ bos_token + m.role + ' ' + m.content + eos_token }}{% endfor %}"
    template += "{% if add_generation_prompt %}{{ bos_token }}assistant{% endif %}"
    words = LlamaTokenizer.from_pretrained(folder, chat_template=template, add_prefix_space=add_prefix_space)
    return save_model(folder, words=words, unwritten=slice(3, 259))  # Those are single bytes.


@pytest.fixture
def place(tmp_path, monkeypatch):
    """The working directory, with a `model` and `rows.jsonl`."""
    monkeypatch.chdir(tmp_path)
    save_model(tmp_path / "model")
    Dataset.from_list([{"question": q, "answer": a, "note": q[:3]} for q, a in tiny.pairs(24)]).to_json("rows.jsonl")
    return tmp_path
