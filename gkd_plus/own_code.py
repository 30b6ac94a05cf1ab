"""A user's own functions in a config: given as they are, or named as `module:function` or `file.py:function`."""

import asyncio
import inspect
import os
import pkgutil
import runpy
import sys
import threading
from collections.abc import Callable
from functools import cache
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
        function = runpy.run_path(home)[name] if home.endswith(".py") else pkgutil.resolve_name(spec)
    except (ImportError, OSError, AttributeError, KeyError, SyntaxError, ValueError) as error:
        raise ValueError(f"Cannot load the {role} {spec!r} ({type(error).__name__}: {error}).") from error
    if not callable(function):
        raise ValueError(f"The {role} {spec!r} is not a function.")
    return function


def awaited(result: Any) -> Any:
    """What a call returned, also if the function is `async`."""
    return asyncio.run_coroutine_threadsafe(result, _loop()).result() if inspect.iscoroutine(result) else result


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for the whole run, since a user's clients and locks are bound to it. A notebook has its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
