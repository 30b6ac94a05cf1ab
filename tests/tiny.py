"""Tiny real models, tokenizers and data, all made here."""

import json
import random

import torch
import transformers
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedTokenizerFast

from gkd_plus import GKDConfig, GKDTrainer
from gkd_plus.core._compat import saving_on_any_rank
from gkd_plus.layouts.choice import causal_layout
from gkd_plus.layouts.flat import SharedPrefixLayout
from gkd_plus.layouts.padded import PaddedLayout

WORDS = "red green blue cat dog bird runs sleeps sings near under over the a tree river house".split()
VOCAB = 320
DENSE = ("gemma", "granite", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3", "smollm3")
CHATML = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tokenizer(words=WORDS, template=CHATML, wrap=None, **special):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<pad>", "<s>", "<|im_end|>", "<|im_start|>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([" ".join(["user", "assistant", *words])], trainer)
    if wrap:
        core.post_processor = processors.TemplateProcessing(wrap, special_tokens=[("<s>", 1), ("<|im_end|>", 2)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "<|im_end|>"} | special
    special = {key: value for key, value in special.items() if value}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}"
    "{% else %}{{ '[INST] ' + m.content + ' [/INST]' }}{% endif %}{% endfor %}"
)


def sentencepiece(words=WORDS, template=INST, normalizer=None):
    """As Llama 2's: BPE over characters, with a token for each byte, and a space in front of every text."""
    core = Tokenizer(models.BPE(unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    special = ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(vocab_size=VOCAB - 256, special_tokens=special, show_progress=False)
    core.train_from_iterator([" ".join(words), "中"], trainer)
    trained = json.loads(core.to_str())["model"]
    vocab = trained["vocab"] | {f"<0x{byte:02X}>": len(trained["vocab"]) + byte for byte in range(256)}
    core.model = models.BPE(vocab, list(map(tuple, trained["merges"])), unk_token="<unk>", byte_fallback=True)
    core.normalizer = normalizer or normalizers.Sequence([])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)
    core.decoder = decoders.Sequence(list(steps))
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    named = dict(zip(("unk_token", "bos_token", "eos_token"), special, strict=True))
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **named)


def config(kind="llama", width=16, layers=2, **extra):
    common = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if kind == "t5":
        shape = {"d_model": width, "d_kv": 8, "d_ff": 24, "num_layers": layers, "num_decoder_layers": layers}
        shape |= {"num_heads": 2, "decoder_start_token_id": 0, "dropout_rate": 0.0}
    elif kind == "bart":
        shape = {"d_model": width, "dropout": 0.0, "init_std": 0.3, "max_position_embeddings": 128}
        for stack in ("encoder", "decoder"):
            shape |= {f"{stack}_layers": layers, f"{stack}_attention_heads": 2, f"{stack}_ffn_dim": 24}
    else:
        shape = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": 2, "initializer_range": 0.3}
        if kind not in ("gpt2", "bloom", "mamba"):
            shape |= {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": width // 2}
        if kind not in ("bloom", "mamba"):
            shape["max_position_embeddings"] = 256
    return AutoConfig.for_model(kind, **common | shape | extra)


def model(kind="llama", seed=0, auto=None, **options):
    torch.manual_seed(seed)
    settings = config(kind, **options)
    auto = auto or (AutoModelForSeq2SeqLM if settings.is_encoder_decoder else AutoModelForCausalLM)
    return auto.from_config(settings, attn_implementation=options.get("attn_implementation")).eval()


class Classifier(torch.nn.Module):
    """Takes tuple batches. It has a layer that never runs, and an output that no loss uses."""

    def __init__(self, width):
        super().__init__()
        self.body, self.head = torch.nn.Linear(4, width), torch.nn.Linear(width, 3)
        self.idle, self.spare = torch.nn.Linear(2, 2), torch.nn.Linear(width, 1)

    def forward(self, features, labels=None):
        hidden = self.body(features).tanh()
        return self.head(hidden), hidden, self.spare(hidden)

    @staticmethod
    def adaptor(batch, outputs):
        loss = torch.nn.functional.cross_entropy(outputs[0], batch[1], reduction="none")
        return {"losses": [loss, loss / 2], "logits": outputs[0], "hidden": [outputs[1]], "labels": batch[1]}


def save_zoo(folder):
    transformers.utils.logging.disable_progress_bar()
    big = {"seed": 1, "width": 32, "layers": 4}
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "auto": transformers.AutoModel}
    zoo = {
        "student": model(),
        "tied": model(tie_word_embeddings=True),
        "teacher": model(**big, vocab_size=VOCAB + 128),
        "tied_teacher": model(**big, tie_word_embeddings=True),
        "wide_teacher": model(seed=2, width=64, vocab_size=VOCAB + 64),  # vLLM needs heads of at least 32.
        "gpt2": model("gpt2", max_position_embeddings=64),
        "t5": model("t5"),
        "t5_teacher": model("t5", **big),
        "bart": model("bart"),
        "bart_teacher": model("bart", **big),
        "bert": model("bert", **still),
        "bert_teacher": model("bert", **big, **still),
    }
    for name, network in zoo.items():
        network.save_pretrained(folder / name)
        plain = name.startswith(("t5", "bart", "bert"))
        words = WORDS[::-1][:9] if name == "bert_teacher" else WORDS
        (tokenizer(words, None, "$A <|im_end|>") if plain else tokenizer()).save_pretrained(folder / name)
    zoo["wide_teacher"].save_pretrained(folder / "other_family")
    sentencepiece(WORDS[::-1]).save_pretrained(folder / "other_family")
    return folder


def pairs(count, seed=0):
    """Questions and answers of uneven lengths."""
    rng = random.Random(seed)
    return [[" ".join(rng.choices(WORDS, k=rng.randint(1, 7))) for _ in range(2)] for _ in range(count)]


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def chats(count, seed=0):
    return Dataset.from_list([{"messages": chat(*pair)} for pair in pairs(count, seed)])


def lora(**options):
    defaults = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return LoraConfig(**defaults | options)


QUIET = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
SGD = QUIET | {"optim": "sgd", "learning_rate": 0.5, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}
SGD |= {"logging_steps": 1, "max_steps": 1, "per_device_train_batch_size": 4}


def gkd(zoo, folder, student="student", teacher="teacher", data=None, trainer=None, kind=GKDTrainer, **options):
    """`student` and `teacher` are names in the zoo, or models. `trainer` holds further arguments of the trainer."""
    student, teacher = (str(zoo / x) if isinstance(x, str) else x for x in (student, teacher))
    args = GKDConfig(str(folder), **SGD | {"lmbda": 0.0, "max_new_tokens": 6} | options)
    return kind(student, teacher, args, train_dataset=chats(8) if data is None else data, **trainer or {})


def flat(network, device="cpu"):
    """The layout that lays its rows end to end."""
    layout = causal_layout(network, "student", True, PaddedLayout(torch.device(device))).chosen
    assert isinstance(layout, SharedPrefixLayout)
    return layout


def weights(network):
    from gkd_plus.core.distributed import full_tensor

    return {name: full_tensor(p).clone() for name, p in network.named_parameters() if p.requires_grad}


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def trained(trainer, **options):
    trainer.train(**options)
    return weights(trainer.model)


def save_head(folder, head="SequenceClassification", seed=0, labels=None, words=WORDS, **options):
    """A BERT with that head, and a tokenizer for pairs of texts."""
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    named = {"id2label": dict(enumerate(labels))} if labels else {}
    network = model("bert", seed, getattr(transformers, f"AutoModelFor{head}"), **still | named | options)
    with saving_on_any_rank(network):
        network.save_pretrained(folder)
    pieces = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", *words, "##s"]
    transformers.BertTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}).save_pretrained(folder)
    return str(folder)
