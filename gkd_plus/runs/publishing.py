"""Saves the student with a card of ours, and uploads it. Rows, samples, prompts and options stay on this machine."""

import glob
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers.trainer import TRAINING_ARGS_NAME
from transformers.trainer_utils import HubStrategy
from transformers.utils.hub import PushInProgress, hf_api

from ..core import data_rules
from ..core._compat import shadowed
from ..core.distributed import together
from ..output.folder import RunFolder, files_in
from ..report.card import CARD, card_text, may_write_card, write_cards
from ..report.results import Run, read_run
from ..report.stored import write_models
from ..rollouts import reused
from .checkpoints import SafeCheckpoints

_PRIVATE = [TRAINING_ARGS_NAME, reused.FILE]


@dataclass(frozen=True)
class Export:
    """What an exported student says about itself."""

    student: str
    teacher: str | None = None
    metrics: list[str] = field(default_factory=list)
    uses_cache: bool = True
    has_new_stop_token: bool = False
    processor_files: Mapping[str, bytes] = field(default_factory=dict)  # Of a processor that the run does not load.


class Publishing(SafeCheckpoints):
    _export: Export | None = None
    _card_fields: dict[str, Any] = {}  # What a caller has asked the card to say.
    _saved_files: tuple[str, ...] = ()  # The student's, from the latest save.
    _has_saved_here = _is_saved = False
    push_in_progress: PushInProgress | None = None

    def _send_telemetry(self) -> None:
        """TRL would report each trainer to the Hub."""

    # Saving

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir)
        with shadowed(self.args, "push_to_hub", False):
            self._save_student(folder, _internal_call)
        with together():
            if self.args.should_save and not _internal_call and (self._owns_folder or self._is_run_folder(folder)):
                with self.run_folder.writing() as place:
                    write_models(place, self._described() | {"settings": self._all_settings()})
        if self.args.push_to_hub and not _internal_call:
            with shadowed(self, "_is_saved", self._is_run_folder(folder)):
                self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_student(self, folder: Path, _internal_call: bool) -> None:
        super().save_model(str(folder), _internal_call)

    def _is_run_folder(self, folder: Path) -> bool:
        return folder.resolve() == self.run_folder.path.resolve()

    @cached_property
    def _other_folders(self) -> dict[Path, RunFolder]:
        return {}

    def _writing_to(self, folder: Path) -> AbstractContextManager[Path]:
        if self._is_run_folder(folder):
            return self.run_folder.writing()
        if folder == self._checkpoint_folder(self._trial):
            return nullcontext(folder)
        return self._other_folders.setdefault(folder.resolve(), RunFolder(folder)).writing()

    @contextmanager
    def _writing_model(self, folder: Path, inside: str = "") -> Iterator[Path]:
        """Gives the place to write a model to that belongs `inside` that folder, and adds its card."""
        card = folder / inside / CARD
        users_card = None if may_write_card(card.parent) else card.read_bytes()
        with self._writing_to(folder) as place:
            before = files_in(place)  # A checkpoint has other files already.
            (place / inside).mkdir(parents=True, exist_ok=True)
            for name, content in self._export.processor_files.items() if self._export else ():
                (place / inside / name).write_bytes(content)
            yield place / inside
            text = users_card or card_text(place / inside, self._results(), self._card_fields).encode()
            (place / inside / CARD).write_bytes(text)  # PEFT has written one, or edited the user's.
            self._saved_files += tuple(name for name in files_in(place) if name not in (*before, *_PRIVATE))
            if users_card is not None and place != folder:
                (place / inside / CARD).unlink()
        self._has_saved_here |= self._is_run_folder(folder)

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        if not self.args.should_save:
            return super()._save(output_dir, state_dict)
        self._saved_files = ()
        with self._writing_model(Path(output_dir or self.args.output_dir)) as place:
            super()._save(str(place), state_dict)
            self._save_beside_weights(place)

    def _save_beside_weights(self, place: Path) -> None:
        pass

    # The card

    def _described(self) -> dict[str, Any]:
        export, state = self._export or Export(getattr(self.model, "name_or_path", "")), self.state
        is_best = self.args.load_best_model_at_end and state.best_model_checkpoint and not self.is_in_train
        step = state.best_global_step if is_best else state.global_step
        described = {"student": export.student, "teacher": export.teacher, "saved_step": step}
        return described | {"metrics": export.metrics, data_rules.KEY: self.args.data_rules}

    def _all_settings(self) -> dict[str, str]:
        """For a comparison of runs. A checkpoint's record adds the checksums of the data and of hidden prompts."""
        model = self.accelerator.unwrap_model(self.model)
        adapter = model.active_peft_config.to_dict() if isinstance(model, PeftModel) else {}
        options = self.args.to_dict() | {f"adapter.{name}": value for name, value in adapter.items()}
        texts = {f"`{name}`": str(sorted(x) if isinstance(x, set) else x) for name, x in options.items()}
        return texts | (self._run_settings if self._owns_folder else {})

    def _results(self) -> Run:
        if self._owns_folder:  # Otherwise what is in it is another run's.
            return read_run(self.run_folder.path, self.state.log_history, models=self._described())
        return Run(self.run_folder.path.resolve().name, self.state.log_history, self._described(), [])

    def create_model_card(self, **fields: Any) -> None:
        """The libraries' own cards would show local paths or rows."""
        self._card_fields = self._card_fields | {name: value for name, value in fields.items() if value is not None}
        if self.args.should_save and self._has_saved_here:
            write_cards(self.run_folder, self._results(), self._card_fields)

    # Uploads

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card_fields: Any,
    ) -> Any:
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        if self.hub_model_id is None:
            self.init_hf_repo(token=token, private=private)
        self._card_fields = self._card_fields | card_fields
        if not self._is_saved:
            with shadowed(self.args, "push_to_hub", False):
                self.save_model()
        if not self.is_world_process_zero():
            return None
        self._finish_current_push()
        return self._upload_student(commit_message, token=token, revision=revision, run_as_future=not blocking)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        strategy, checkpoint = self.args.hub_strategy, Path(checkpoint_folder)
        running = [job for job in getattr(self.push_in_progress, "jobs", ()) if not job.done()]
        if (
            not self.is_world_process_zero()
            or strategy == HubStrategy.END
            or (running and not self.args.hub_always_push)
        ):
            return
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        # `save_total_limit` may delete the checkpoint before the upload has ended.
        names, self._saved_files = self._saved_files, ()
        with self._writing_model(self.run_folder.path) as place:
            for name in names:
                (place / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(checkpoint / name, place / name)
        message = f"Training in progress, step {self.state.global_step}"
        jobs = [self._upload_student(message, run_as_future=True)]
        if strategy in (HubStrategy.CHECKPOINT, HubStrategy.ALL_CHECKPOINTS):
            name = "last-checkpoint" if strategy == HubStrategy.CHECKPOINT else checkpoint.name
            options: dict[str, Any] = {"path_in_repo": name, "ignore_patterns": _PRIVATE, "run_as_future": True}
            jobs.append(self._upload(checkpoint, f"{message}, checkpoint", **options))
        self.push_in_progress = PushInProgress(running + jobs)

    def _upload_student(self, message: str | None, **options: Any) -> Any:
        patterns = list(map(glob.escape, self._saved_files))
        return self._upload(self.run_folder.path, message, allow_patterns=patterns, **options)

    def _upload(
        self, folder: Path, message: str | None, token: str | None = None, revision: str | None = None, **options: Any
    ) -> Any:
        options |= {"token": token or self.args.hub_token, "revision": revision or self.args.hub_revision}
        return hf_api().upload_folder(
            repo_id=self.hub_model_id, folder_path=str(folder), commit_message=message, **options
        )
