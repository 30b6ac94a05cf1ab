"""The two places that answers come from: a chat endpoint, and a model on this machine."""

import json
import re
from collections import Counter
from collections.abc import Callable, Container, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Protocol

from accelerate import Accelerator
from transformers import GenerationConfig, PreTrainedTokenizerBase
from trl.chat_template_utils import parse_response

from ..core.distributed import note
from ..data.batching.collator import pad_id
from ..data.encode.chat import Chat
from ..data.encode.lengths import position_limit
from ..data.messages import REASONING_KEYS, Message, RowError, as_text, reasoning_of, with_system_prompt
from ..generation.fixed_decoder import FixedShapeDecoder
from ..generation.sampling import sample
from ..generation.settings import Sampling, derived_seed
from ..generation.toolbox import learn_to_parse
from ..models.loading.compatibility import describe
from ..models.loading.weights import load_teacher, loading_kwargs
from ..servers.client import Client, ServerError
from .questions import Answer, Question

Done = Callable[[Question, Answer | Exception], None]  # An exception says why that one question got no answer.
_ABOUT_THE_ROW = (400, 403, 413, 422)  # Moderation answers 403.
_FINISHED = ("stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "stop_sequence", None)
# How endpoints say that they do not know the field NAME.
_UNKNOWN_FIELD = (
    r"(unsupported|unknown|unrecognized) (\w+ ){0,2}\w+:? \W{0,2}NAME|NAME\W.{0,30}not (supported|permitted)"
)
_MOST_FORBIDDEN = 16  # If so many are, before any other reply, it is the key and not the rows.
_FAILED = ("error", "abort")


@dataclass(frozen=True)
class Settings:
    """All that decides an answer, beside the question."""

    teacher: str
    temperature: float
    max_new_tokens: int
    system_prompt: str | None
    seed: int
    request_options: dict[str, Any]
    teacher_model_init_kwargs: dict[str, Any]


class AnswerWriter(Protocol):
    def write(self, questions: Iterator[Question], known: Container[str], done: Done) -> None:
        """Answers the questions whose keys are not `known`."""


@dataclass(frozen=True)
class EndpointWriter:
    """Any OpenAI-compatible chat endpoint. It gets text, so its tokenizer does not matter."""

    client: Client
    settings: Settings
    at_once: int
    _refused: set[str] = field(default_factory=set)  # Fields of ours that the endpoint does not take.
    _statuses: Counter[int | None] = field(default_factory=Counter)

    def write(self, questions: Iterator[Question], known: Container[str], done: Done) -> None:
        """On an error or a Ctrl-C it sends nothing more, but waits for the answers that are on their way."""
        running: set[Future[None]] = set()
        questions = (each for each in questions if each.key not in known)
        with ThreadPoolExecutor(self.at_once) as pool:
            try:
                while True:
                    more = islice(questions, self.at_once - len(running))
                    running |= {pool.submit(self._ask, question, done) for question in more}
                    if not running:
                        return
                    finished, running = wait(running, return_when=FIRST_COMPLETED)
                    for each in finished:
                        each.result()
            finally:
                self.client.given_up.set()

    def _ask(self, question: Question, done: Done) -> None:
        body = self._body(question)
        try:
            reply = self.client.request("/chat/completions", body)
        except ServerError as error:
            if self._learns_from(error, body):
                return self._ask(question, done)
            self._statuses[error.status] += 1
            if error.status not in _ABOUT_THE_ROW or self._statuses[403] == self._statuses.total() >= _MOST_FORBIDDEN:
                raise
            return done(question, error)
        self._statuses[reply.status_code] += 1
        with self.client.reading("/chat/completions"):
            told = reply.json()
            choice = (told.get("choices") or [{"error": "no choices"}])[0]
            if failure := told.get("error") or choice.get("error") or choice.get("finish_reason") in _FAILED:
                return done(
                    question, self.client.error(f"failed on it: {choice.get('finish_reason') or failure!s:.300}")
                )
            answer = Answer(_as_turn(choice["message"]), choice.get("finish_reason") in _FINISHED)
        return done(question, answer)

    def _learns_from(self, error: ServerError, body: dict[str, Any]) -> bool:
        """Whether it names a field that was sent as unknown, which later requests then do without."""
        ours = [name for name in ("max_tokens", "seed") if name in body and name not in self.settings.request_options]
        named = {name for name in ours if re.search(_UNKNOWN_FIELD.replace("NAME", name), str(error), re.I)}
        if error.status not in (400, 422) or not named:
            return False
        if "seed" in named - self._refused:
            note("The endpoint takes no `seed`, so its samples cannot be repeated.")
        self._refused.update(named)
        return True

    def _body(self, question: Question) -> dict[str, Any]:
        settings, options = self.settings, dict(question.template_kwargs)
        turns = [_as_sent(turn) for turn in with_system_prompt(question.turns, settings.system_prompt)]
        body = {"model": settings.teacher, "messages": turns, "tools": options.pop("tools", None)}
        body |= {"temperature": settings.temperature, "max_tokens": settings.max_new_tokens}
        body |= {"seed": derived_seed(settings.seed, question.key) % 2**31, "chat_template_kwargs": options or None}
        if "max_tokens" in self._refused:  # OpenAI's reasoning models have another name for it.
            body["max_completion_tokens"] = settings.max_new_tokens
        body |= dict.fromkeys(self._refused)
        return {name: value for name, value in (body | settings.request_options).items() if value is not None}


def _as_turn(given: Message) -> Message:
    """Some endpoints give a list of parts, of which those for thinking hold parts in turn."""
    content, turn = (
        given.get("content") or "",
        {key: given[key] for key in ("tool_calls", *REASONING_KEYS) if given.get(key)},
    )
    if isinstance(content, list):
        if thoughts := [as_text(part["thinking"], "thinking") for part in content if part["type"] == "thinking"]:
            turn["reasoning_content"] = "".join(thoughts)
        content = as_text([part for part in content if part["type"] not in ("thinking", "refusal")], "content")
    if "</think>" in content and not reasoning_of(turn):
        thought, _, content = content.rpartition("</think>")
        turn |= {"reasoning_content": thought} if (thought := thought.strip().removeprefix("<think>").strip()) else {}
    return {"role": "assistant", "content": content.strip(), **turn}


def _as_sent(turn: Message) -> Message:
    """An endpoint takes a tool call's arguments as JSON text, and knows no `weight`."""
    sent = {name: value for name, value in deepcopy(turn).items() if name != "weight"}
    for call in sent.get("tool_calls", ()):
        function = call.get("function", call)
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return sent


@dataclass(frozen=True)
class LocalWriter:
    settings: Settings
    at_once: int
    fixed_shapes: bool | None = None

    def write(self, questions: Iterator[Question], known: Container[str], done: Done) -> None:
        settings, accelerator = self.settings, Accelerator()
        kwargs = loading_kwargs(settings.teacher_model_init_kwargs)
        info = describe(settings.teacher, kwargs)
        if info.config.is_encoder_decoder or info.tokenizer is None or not info.tokenizer.chat_template:
            raise ValueError(f"{info.name} is not a causal model with a chat template. Choose one, or use `seq_kd`.")
        with suppress(ValueError):  # TRL does not know every template.
            learn_to_parse(info.tokenizer)
        spread = {"device_map": "auto"} if accelerator.device.type == "cuda" else {}
        model = load_teacher(settings.teacher, info, spread | kwargs, False, False, accelerator)
        config = GenerationConfig(
            max_new_tokens=settings.max_new_tokens, eos_token_id=info.stop_ids, pad_token_id=pad_id(info.tokenizer)
        )
        sampling = Sampling(config, accelerator.device, self.at_once, max_length=position_limit(info.config))
        sampling = sampling.at_temperature(settings.temperature)
        decoder = FixedShapeDecoder("teacher", accelerator.device, self.fixed_shapes)
        while batch := list(islice(questions, self.at_once)):
            missing, asked = [each for each in batch if each.key not in known], []
            if not missing:
                continue
            # A batch's rows share their draws. So one that a kill has cut short is sampled whole again.
            batch = batch if missing == batch[-len(missing) :] else missing
            for question in batch:
                try:
                    asked.append((question, self._prompt(question, info.tokenizer, sampling.max_length)))
                except RowError as error:
                    done(question, error)
            seed = derived_seed(settings.seed, batch[0].key)
            written = sample(model, [ids for _, ids in asked], sampling, seed, decoder=decoder)
            for (question, prompt), ids in zip(asked, written, strict=True):
                turn = _parsed(info.tokenizer, ids, prompt, question.template_kwargs.get("tools"))
                if question.key not in known:
                    done(question, Answer(turn, ids[-1] in sampling.stop_ids))

    def _prompt(self, question: Question, tokenizer: PreTrainedTokenizerBase, positions: int | None) -> list[int]:
        turns = with_system_prompt(question.turns, self.settings.system_prompt)
        text = Chat(tokenizer, turns, question.template_kwargs).prompt
        ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if positions is not None and len(ids) >= positions:
            raise RowError(f"its prompt has {len(ids):,} tokens, and the model has {positions:,} positions.")
        return ids


def _parsed(tokenizer: PreTrainedTokenizerBase, ids: list[int], prompt: list[int], tools: list | None) -> Message:
    """With its reasoning and calls apart from its content, as an endpoint gives them."""
    if getattr(tokenizer, "response_template", None) is None:
        return _as_turn({"content": tokenizer.decode(ids, skip_special_tokens=True)})
    turn, is_stop = (
        parse_response(tokenizer, ids, prompt, tools),
        not tokenizer.decode(ids[-1:], skip_special_tokens=True),
    )
    # The parser takes off only one of the stop tokens.
    return _as_turn(turn | {"content": turn["content"].removesuffix(tokenizer.decode(ids[-1:]) * is_stop)})
