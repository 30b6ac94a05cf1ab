"""Every answer that has been paid for, appended as it arrives. `docs/reference/formats.md` has the format."""

import json
import threading
from pathlib import Path
from typing import Any

from ..core.formats import KEY, refuse_if_later, versioned
from ..core.secrets import without_secrets
from .questions import Answer


class Journal:
    """Only each answer's place in the file is held in memory."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path, self._lock = path, threading.Lock()
        self._places: dict[str, int] = {}
        settings = without_secrets(settings)
        path.touch()
        with path.open("rb+") as file:
            place = 0
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):  # A kill has cut it short.
                    break
                self._read(line, number, place, settings)
                place += len(line)
            file.truncate(place)
        if not self._places:  # Until there is an answer, the settings may change.
            path.write_text(versioned({"settings": settings}) + "\n")

    def _read(self, line: bytes, number: int, place: int, settings: dict[str, Any]) -> None:
        try:
            entry = json.loads(line)
            if number > 1:
                self._places[entry["key"]] = place
                return
            version, stored = entry[KEY], without_secrets(entry["settings"])
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ValueError(f"Line {number} of {self.path} is damaged. Remove that line.") from None
        refuse_if_later({KEY: version}, self.path)
        changes = [f"{name} was {stored.get(name)!r}" for name in settings if stored.get(name) != settings[name]]
        if changes and self.path.stat().st_size > len(line):
            raise ValueError(
                f"{self.path} holds answers from other settings ({', '.join(changes)}). Use those, or another "
                "`--output`."
            )

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def add(self, key: str, answer: Answer) -> None:
        line = json.dumps({"key": key, "message": answer.message, "finished": answer.finished}) + "\n"
        with self._lock, self.path.open("ab") as file:
            place = file.tell()
            file.write(line.encode())
            self._places[key] = place

    def answer(self, key: str) -> Answer:
        with self.path.open("rb") as file:
            file.seek(self._places[key])
            entry = json.loads(file.readline())
        return Answer(entry["message"], entry["finished"])
