"""A user's own functions and classes in a config: as they are, or named as `module:name` or `file.py:name`."""

import asyncio
import inspect
import os
import pkgutil
import runpy
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self


class NamedFunction(str):
    """A function in a config. It is stored and logged as its name, since a lambda can be neither pickled nor JSON."""

    function: Callable[..., Any]

    @classmethod
    def of(cls, function: Callable[..., Any], otherwise: str) -> Self:
        inner = getattr(function, "func", function)  # Of a `functools.partial`.
        name = getattr(inner, "__name__", type(inner).__name__)
        named = cls(name if name.isidentifier() else otherwise)
        named.function = function
        return named

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self


def named(given: Any, role: str) -> list[str]:
    """Of one function or name, or of several. A function without a name gets its `role` and its number."""
    listed = given if isinstance(given, list | tuple) else [given]
    return [NamedFunction.of(each, f"{role}_{i}") if callable(each) else each for i, each in enumerate(listed, 1)]


def loaded(spec: str, role: str) -> Callable[..., Any]:
    if isinstance(spec, NamedFunction):
        return spec.function
    home, _, name = spec.rpartition(":")
    if os.getcwd() not in sys.path:  # As under `python -m`. An installed command does not look there by itself.
        sys.path.append(os.getcwd())
    try:
        function = (
            _names_in(Path(home).resolve(), Path(home).read_bytes())[name]
            if home.endswith(".py")
            else pkgutil.resolve_name(spec)
        )
    except (ImportError, OSError, AttributeError, KeyError, SyntaxError, ValueError) as error:
        raise ValueError(f"Cannot load the {role} {spec!r} ({type(error).__name__}: {error}).") from error
    if not callable(function):
        raise ValueError(f"The {role} {spec!r} is not a function.")
    return function


@cache
def _names_in(file: Path, text: bytes) -> dict[str, Any]:
    """A file runs once for each `text` that it has, so that its functions share their state."""
    return runpy.run_path(str(file))


@dataclass(frozen=True)
class OwnPart:
    """A user's teacher, rollout or term: its class as `file.py:Class`, and the keyword arguments for that."""

    role: str
    import_path: str
    options: Mapping[str, Any]

    @classmethod
    def of(cls, role: str, given: Any) -> Self:
        """`given` is the import path, or a mapping that has it beside any `options`."""
        own = given if isinstance(given, Mapping) else {"import_path": given}
        path, options = own.get("import_path"), own.get("options") or {}
        if not isinstance(path, str) or not isinstance(options, Mapping) or own.keys() - {"import_path", "options"}:
            raise ValueError(f"A {role} of your own is `file.py:Class`, or `{{import_path: ..., options: {{...}}}}`.")
        return cls(role, path, options)

    @property
    def kind(self) -> Any:
        return loaded(self.import_path, self.role)

    def check(self, methods: Sequence[str], *inner: object) -> None:
        """That the class has these `methods`, and can be made from what it wraps and its options."""
        if missing := [name for name in methods if not any(name in vars(each) for each in _bases(self.kind))]:
            raise ValueError(f"The {self.role} {self.import_path!r} must be a class that has {missing}.")
        try:
            inspect.signature(self.kind).bind(*inner, **self.options)
        except TypeError as error:
            given = f"{'what it wraps as its first argument, and ' * len(inner)}the `options` {list(self.options)}"
            raise ValueError(f"The {self.role} {self.import_path!r} cannot be made from {given}: {error}.") from None

    def made(self, *inner: object) -> Any:
        with _exit_as_error():
            return self.kind(*inner, **self.options)


def _bases(kind: object) -> tuple[type, ...]:
    return kind.__mro__ if isinstance(kind, type) else ()


class Stopped(SystemExit):
    """Our own exit, on a signal."""


def call(function: Callable[..., Any], /, **arguments: Any) -> Any:
    """It may be `async`. If it exits, that is an error like any other, and does not end the run as a success."""
    with _exit_as_error():
        result = function(**arguments)
    if not inspect.iscoroutine(result):
        return result

    async def guarded() -> Any:
        with _exit_as_error():  # An exit would end the loop's thread.
            return await result

    return asyncio.run_coroutine_threadsafe(guarded(), _loop()).result()


@contextmanager
def _exit_as_error() -> Iterator[None]:
    try:
        yield
    except Stopped:
        raise
    except SystemExit as error:
        raise RuntimeError(f"It called exit({error.code!r}).") from error


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for the whole run, since a user's clients and locks are bound to it. A notebook has its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
