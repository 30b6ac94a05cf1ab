"""Settles a model's chat template, and the tokens that end its turns."""

import copy
import math
from contextlib import suppress
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from ...config.options import TokenArguments
from ...data.encode.chat import PLAIN_TEMPLATE, Chat
from ...data.encode.dialect import dialect_of
from ...data.messages import RowError
from .compatibility import Compatibility, ModelInfo


def apply_tokenizer_options(student: ModelInfo, args: TokenArguments) -> None:
    """What TRL's SFTTrainer does to the tokenizer once it has loaded the model. The data need it sooner."""
    if args.eos_token and args.eos_token in student.tokenizer.get_vocab():
        student.tokenizer.eos_token = args.eos_token
    if (path := args.chat_template_path) is None:
        return
    if path.endswith((".jinja", ".j2")):
        student.tokenizer.chat_template = Path(path).read_text(encoding="utf-8")
        return
    # TRL resizes the model for the tokens that it adds itself, so these go into a copy.
    source, student.tokenizer = AutoTokenizer.from_pretrained(path), copy.deepcopy(student.tokenizer)
    student.tokenizer.add_tokens(list(source.added_tokens_decoder.values()))
    student.tokenizer.chat_template, student.tokenizer.eos_token = source.chat_template, source.eos_token
    student.config = copy.deepcopy(student.config)
    student.config.get_text_config().vocab_size = math.ceil(len(student.tokenizer) / 64) * 64


def settle_chat_template(student: ModelInfo, compatibility: Compatibility) -> None:
    tokenizer = student.tokenizer
    if not tokenizer.chat_template:
        tokenizer.chat_template = PLAIN_TEMPLATE
        compatibility.notes.append("The student has no chat template. Conversations get a plain User/Assistant one.")
    elif closers := dialect_of(tokenizer).closers:  # The template ends an answer with the next turn's opening token.
        ids = [tokenizer.encode(closer, add_special_tokens=False) for _, closer in closers]
        compatibility.stop_ids = list(dict.fromkeys([*compatibility.stop_ids, *(x[0] for x in ids if len(x) == 1)]))
    elif (end := _end_of_turn(tokenizer)) is not None and end not in student.own_stop_ids:
        if end not in compatibility.stop_ids:
            compatibility.stop_ids.append(end)
        compatibility.new_end_of_turn = True
        compatibility.notes.append(
            f"Turns end with {tokenizer.decode([end])!r}, which is not one of the student's own stop tokens. A base "
            "model learns to write it soonest with forward KL (`beta: 0`) or cross-entropy."
        )


def _end_of_turn(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The last token after an answer that is not white space, if it is one that the tokenizer has added."""
    with suppress(RowError):
        chat = Chat(
            tokenizer, [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}], {}
        )
        ids = tokenizer.encode(chat.text.rpartition("Answer")[2].rstrip(), add_special_tokens=False)
        if "Answer" in chat.text and ids and ids[-1] in tokenizer.added_tokens_decoder:
            return ids[-1]
    return None
