"""Answers of several turns: the student calls tools, reads their results and goes on."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from trl.chat_template_utils import parse_response

from ..core.distributed import any_rank, together
from ..core.own_code import call
from ..data.encode.encoder import Encoder
from ..data.encode.episodes import OBSERVATION, TURNS, between_turns, environment_of
from ..data.messages import Message
from ..generation.sampling import Writer
from ..generation.settings import Sampling, derived_seed
from ..generation.toolbox import Toolbox, called
from ..losses.functional import IGNORE
from ..types import Log, Row

_LONGEST_TOKEN = 256  # Characters. A result that cannot fit is not even tokenized.


@dataclass
class _Episode:
    row: Row
    environment: Any
    room: int  # For all its turns and results together.
    ids: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    turns: list[Message] = field(default_factory=list)

    @property
    def left(self) -> int:
        return self.room - len(self.ids)

    def so_far(self) -> Row:
        return replace(self.row, prompt=self.row.prompt + self.ids)

    def finished(self) -> Row:
        labels, columns = [IGNORE] * len(self.row.prompt) + self.labels, {**self.row.columns, TURNS: self.turns}
        return replace(self.row.completed(self.ids, "student"), labels=labels, columns=columns)


@dataclass
class ToolUse:
    """Every token that the student wrote is a target, and no tool result is. `most_rounds` bounds the calls."""

    toolbox: Toolbox
    encoder: Encoder
    most_rounds: int | None
    log: Log
    environments: list[Any] = field(default_factory=list)  # Of the latest rows, for reward functions.

    def answered(self, writer: Writer, rows: Sequence[Row], sampling: Sampling, seed: int) -> list[Row]:
        """All ranks must call this. One whose rows have ended goes on calling `writer`, which may need it."""
        with together():
            self.environments = self.toolbox.environments([row.columns for row in rows])
            asked = [self._after_reset(*each) for each in zip(rows, self.environments, strict=True)]
        episodes = [
            _Episode(row, own, sampling.room(row.prompt)) for row, own in zip(asked, self.environments, strict=True)
        ]
        going, failures = episodes, list[bool]()
        for number in count():
            config = copy.deepcopy(sampling.config)
            config.max_new_tokens = max((each.left for each in going), default=1)
            so_far = [each.so_far() for each in going]
            written = writer.completions(so_far, replace(sampling, config=config), derived_seed(seed, number))
            with together():
                for each, ids in zip(going, written, strict=True):
                    self._add_turn(each, ids[: each.left])
                may_call = self.most_rounds is None or number < self.most_rounds
                going = [each for each in going if may_call and self._add_results(each, sampling, failures)]
            if not any_rank(bool(going)):
                break
        with together():
            self._log(episodes, failures)
        return [each.finished() for each in episodes]

    def _after_reset(self, row: Row, environment: object) -> Row:
        if environment is None or not (observation := self.toolbox.reset(environment, row.columns)):
            return row
        columns = {**row.columns, OBSERVATION: observation}
        (encoded,) = self.encoder([columns], [0], "rollout")
        self.log("share/cut_observation", encoded.cut_prompt, 1)
        return replace(row, prompt=encoded.prompt_ids, columns=columns)

    def _add_turn(self, episode: _Episode, ids: list[int]) -> None:
        schemas = self.toolbox.schemas[environment_of(episode.row.columns, self.toolbox.schemas)]
        episode.turns.append(parse_response(self.encoder.tokenizer, ids, episode.so_far().prompt, schemas))
        episode.ids += ids
        episode.labels += ids

    def _add_results(self, episode: _Episode, sampling: Sampling, failures: list[bool]) -> bool:
        """Whether it goes on. It ends with its turn if that calls nothing, or if the results would leave no room."""
        if not (calls := episode.turns[-1].get("tool_calls")) or episode.left < 2:
            return False
        tools = self.toolbox.tools_of(episode.environment)
        results, failed = zip(*(called(tools, each) for each in calls), strict=True)
        failures += failed
        if sum(len(each["content"]) for each in results) > episode.left * _LONGEST_TOKEN:
            return False
        ids = between_turns(self.encoder.tokenizer, list(results), self.encoder.defaults.kwargs, sampling.stop_ids)
        if len(ids) >= episode.left:
            return False
        episode.turns += results
        episode.ids += ids
        episode.labels += [IGNORE] * len(ids)
        return True

    def _log(self, episodes: list[_Episode], failures: list[bool]) -> None:
        self.log("tools/call_frequency", len(failures), len(episodes))
        self.log("tools/failure_frequency", sum(failures), len(failures))
        self.log("tools/unanswered", sum(bool(each.turns[-1].get("tool_calls")) for each in episodes), len(episodes))
        for environment in self.environments:
            if hasattr(environment, "get_reward") and (reward := call(environment.get_reward)) is not None:
                self.log(f"rewards/{type(environment).__name__}/mean", float(reward), 1)
