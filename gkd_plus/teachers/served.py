"""Teachers that run on a stock vLLM or SGLang server."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self
from urllib.parse import urlsplit

import torch

from ..config.plan import Plan
from ..config.specs import Loaded
from ..config.teacher_entries import TeacherEntry
from ..core.distributed import main_first, together
from ..generation.settings import Ids, Sampling
from ..losses.targets import Projection, Targets
from ..losses.top_k import TopK
from ..models.loading.head_only import read_head
from ..models.loading.weights import teachers_dtype
from ..servers.client import Client, ServerError
from ..servers.handshake import Server, connect
from ..servers.scoring import HiddenStates, LogProbs, Reply
from ..types import COMPLETIONS, LOGITS, Row, Scores, Stats, Teacher, count_targets, to_device
from .cache.format import row_key
from .spec import Source, described
from .wrappers.narrowed import top_k_stats

_AT_ONCE = 64  # Requests from each rank. The server makes its own batches of them.


class ServedTeacher(Teacher):
    """Asks for all of a step's rows as soon as it knows them, one request a row."""

    is_remote = True

    def __init__(self, scorer: HiddenStates | LogProbs, device: torch.device) -> None:
        self.scorer, self.device = scorer, device
        self._pool = ThreadPoolExecutor(_AT_ONCE, "teacher")
        self._asked: dict[bytes, Future[Reply]] = {}
        self._failure: ServerError | None = None  # After one, the rest of the step does not wait for the server.

    def expect(self, rows: Sequence[Row]) -> None:
        self._asked, self._failure = {}, None
        self.scorer.client.given_up.clear()
        self._ask(rows)

    def _ask(self, rows: Sequence[Row]) -> list[Future[Reply]]:
        wanted = [(row_key(row), row) for row in rows if row.supervised]
        for key, row in wanted:
            if key not in self._asked:
                self._asked[key] = self._pool.submit(self.scorer.score, row.input_ids, row.supervised)
        return [self._asked[key] for key, _ in wanted]

    @contextmanager
    def _giving_up_on_error(self) -> Iterator[None]:
        """So that the other requests do not each use up the timeout, after a failure or a Ctrl-C."""
        try:
            yield
        except BaseException:
            self.scorer.client.given_up.set()
            self._pool.shutdown(wait=False, cancel_futures=True)
            self._pool, self._asked = ThreadPoolExecutor(_AT_ONCE, "teacher"), {}
            raise

    @contextmanager
    def score(self, rows: Sequence[Row], needs: frozenset[str]) -> Iterator[Scores]:
        count, replies = count_targets(rows), [self._stand_in(0)]  # That gives a batch without targets its shape.
        if self._failure is None:
            try:
                with self._giving_up_on_error():
                    replies += [reply.result() for reply in self._ask(rows)]
            except ServerError as error:
                self._failure = error
        if self._failure is not None:
            replies = [self._stand_in(count)]
        targets = self._targets(replies)
        stats = {"teacher_bytes_per_token": (sum(reply.size for reply in replies), count), **self._stats(targets)}
        yield Scores(targets, stats=stats, failure=self._failure)

    @abstractmethod
    def _stand_in(self, count: int) -> Reply: ...

    @abstractmethod
    def _targets(self, replies: list[Reply]) -> Targets: ...

    def _stats(self, targets: Targets) -> Stats:
        return {}


class ExactTeacher(ServedTeacher):
    """The server's final hidden states and the teacher's `head` give the whole vocabulary, as a local teacher does."""

    provides = frozenset({LOGITS})
    scorer: HiddenStates

    def __init__(self, scorer: HiddenStates, head: Projection) -> None:
        super().__init__(scorer, head.hidden.device)
        self.head = head

    def _stand_in(self, count: int) -> Reply:
        return Reply(torch.full((count, self.scorer.width), math.nan, dtype=self.scorer.dtype), None, 0)

    def _targets(self, replies: list[Reply]) -> Projection:
        return replace(self.head, hidden=to_device(torch.cat([reply.values for reply in replies]), self.device))


class TopKTeacher(ServedTeacher):
    provides = frozenset({LOGITS, COMPLETIONS})
    scorer: LogProbs

    def __init__(self, scorer: LogProbs, device: torch.device, tail: bool) -> None:
        super().__init__(scorer, device)
        self.tail = tail

    def _stand_in(self, count: int) -> Reply:
        shape = count, self.scorer.k or 1
        return Reply(torch.full(shape, math.nan), torch.zeros(shape, dtype=torch.long), 0)

    def _targets(self, replies: list[Reply]) -> TopK:
        ids = torch.cat([reply.ids for reply in replies if reply.ids is not None])
        log_probs = torch.cat([reply.values for reply in replies])
        ids, log_probs = to_device(ids, self.device), to_device(log_probs, self.device)
        return TopK(ids, log_probs, self.scorer.vocab, self.tail, is_ranked=bool(self.scorer.k))

    def _stats(self, targets: Targets) -> Stats:
        assert isinstance(targets, TopK)
        return top_k_stats(targets) if self.scorer.k else {}

    def completions(self, rows: Sequence[Row], sampling: Sampling, seed: int) -> Ids:
        self.scorer.client.given_up.clear()
        with together(), self._giving_up_on_error():
            asked = [
                self._pool.submit(self.scorer.complete, row.prompt, sampling, seed + i) for i, row in enumerate(rows)
            ]
            return [each.result() for each in asked]


_SERVE_STATES = "Serve the teacher for its hidden states, as docs/guides/teachers.md shows."


@dataclass(frozen=True, eq=False)
class Served(Source):
    server: Server = field(kw_only=True)

    TITLE = "A server"
    REFUSALS = {
        "A server applies no temperature to the log-probabilities that it gives. Set `distill_temperature`, or "
        f"DistillationConfig's `temperature`, to 1. {_SERVE_STATES}": lambda spec, plan: (
            not spec.is_whole and plan.args.distill_temperature != 1
        ),
        "`full_logits` or `loss_top_k: 0` asks for the whole vocabulary, but this server gives only its top k. "
        f"{_SERVE_STATES}": lambda spec, plan: (
            not spec.is_whole and (plan.args.loss_top_k == 0 or plan.args.distillation_mode == "full_logits")
        ),
    }

    @classmethod
    def look_up(cls, entry: TeacherEntry, plan: Plan) -> Self:
        (info, kwargs), args = described(entry, plan), plan.args
        is_alone = len({urlsplit(each.server_url)[:2] for each in plan.entries if each.server_url}) == 1
        url = str(entry.server_url).rstrip("/").removesuffix("/v1")
        client = Client(url, args.teacher_server_timeout, entry.id, is_alone, entry.api_key_env)
        dtype = teachers_dtype(info.config, kwargs)
        server = connect(client, info.name, info.config, info.tokenizer, dtype, args.teachers_k)
        return cls(entry, info, kwargs, server.context, server=server)

    @property
    def is_whole(self) -> bool:
        return self.server.is_exact

    @property
    def provides(self) -> frozenset[str]:
        return ExactTeacher.provides if self.is_whole else TopKTeacher.provides

    def check(self, plan: Plan) -> None:
        super().check(plan)
        longest = next(route.reader for route in plan.teacher.routes() if route.reader.source is self).longest_row(plan)
        if self.served_context and (longest is None or longest > self.served_context):
            raise ValueError(
                f"{self.opening}The server scores rows of up to {self.served_context} tokens, and this run's may have "
                f"{longest}. Lower `max_length` or `teacher_max_length`, or raise the server's `--max-model-len`."
            )
        if not self.is_whole and plan.args.teachers_k and plan.args.loss_top_k is None:
            advice = "Set `loss_top_k`, or serve it for an exact loss."
            plan.compatibility.notes.append(f"The teacher is at {self.server}. {advice}")

    def build(self, plan: Plan, loaded: Loaded) -> Teacher:
        assert self.info is not None
        scorer, device = self.server.scorer, loaded.accelerator.device
        if isinstance(scorer, LogProbs):
            return TopKTeacher(scorer, device, plan.args.loss_add_tail)
        read = partial(read_head, self.info.name, self.kwargs, self.info.config, scorer.dtype, device)
        return ExactTeacher(scorer, main_first(read))
