"""Encodes rows for an encoder-decoder."""

from dataclasses import dataclass

from ..findings import LEFT_OUT, SPECIAL, UNUSED, finding
from ..formats import Example
from ..messages import RowError
from .encoder import Draft, Encoded, Encoder, Tokens, too_long
from .lengths import cut_middle


@dataclass
class Seq2SeqEncoder(Encoder):
    """`budget.prompt` bounds the source, and `max_target_length` the target. What exceeds `positions` is left out."""

    positions: int | None = None
    max_target_length: int | None = None
    source_prefix: str = ""

    def draft(self, example: Example) -> Draft:
        if example.input_ids is not None:
            return Draft([])
        source, target = example.prompt, example.completion
        if example.messages is not None:
            roles = [message["role"] for message in example.messages]
            asked = len(roles) - (roles[-1] == "assistant")
            if "assistant" not in roles[:asked]:
                source = "\n\n".join(message["content"] for message in example.messages[:asked])
                target = example.messages[-1]["content"] if asked < len(roles) else None
        if source is None:
            raise RowError("an encoder-decoder needs one source and one target. Map them with `dataset_columns`.")
        eos = self.tokenizer.eos_token or "\0"
        texts = [
            text.rstrip().removesuffix(eos) if text.rstrip().endswith(eos) and self._adds_eos else text
            for text in (self.source_prefix + source.removeprefix(self.source_prefix), target or "")
        ]
        found = {finding(SPECIAL, eos)} if any(eos in text for text in texts) else set()
        if eos in texts[1] and not self.always_samples:
            found.add(finding(LEFT_OUT, f"their answers spell the control token {eos}. Remove it."))
        if example.messages is not None:  # There is no template to render anything but the turns' text.
            fields = {key for message in example.messages for key in message} - {"role", "content"}
            found |= {finding(UNUSED, f"the field `{name}`") for name in {*fields, *example.template_kwargs}}
        return Draft(texts, findings=found)

    @property
    def _adds_eos(self) -> bool:
        return self.tokenizer("a")["input_ids"][-1] == self.tokenizer.eos_token_id

    def tokenize(self, texts: list[str]) -> list[Tokens]:
        if not texts:
            return []
        out = self.tokenizer(texts[::2], text_target=texts[1::2], verbose=False)
        return [Tokens(ids, None) for pair in zip(out["input_ids"], out["labels"], strict=True) for ids in pair]

    def finish(self, example: Example, draft: Draft, tokens: list[Tokens]) -> Encoded:
        if example.input_ids is not None:
            source, target = example.unpadded(example.input_ids), example.labels or []
        else:
            source, target = tokens[0].ids, tokens[1].ids if draft.texts[1] else []
        ids, labels = cut_middle(source, self.budget.prompt_room()), target[: self.max_target_length]
        if self.positions and max(len(ids), len(labels)) > self.positions:
            return too_long(self.positions, "`max_prompt_length` and `max_target_length`")
        per_token = {name: values[: len(labels)] for name, values in example.per_token.items()}
        return Encoded(ids, labels, ids, len(ids) < len(source), len(labels) < len(target), per_token=per_token)
