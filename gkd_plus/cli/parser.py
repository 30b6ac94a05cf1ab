"""`TrlParser`, made strict about names and lenient about how a YAML file was typed and saved."""

import argparse
import difflib
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

import trl
import yaml

from ..data.files import open_text


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.YAMLError(f"`{key.value}` is set a second time on line {key.start_mark.line + 1}")
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-5 as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def read_recipe(path: str) -> dict[str, Any]:
    try:
        with open_text(Path(path)) as file:
            recipe = yaml.load(file, _Loader)
    except (yaml.YAMLError, UnicodeError) as error:
        raise ValueError(f"{path} is not valid YAML in UTF-8, indented with spaces: {error}") from None
    if not isinstance(recipe, dict):
        raise ValueError(f"{path} must hold lines of the form `name: value`.")
    return {str(key): value for key, value in recipe.items()}


def _coerced(action: argparse.Action, value: Any) -> Any:
    """argparse converts only defaults that are text, so other values become text where the option is a scalar."""
    if isinstance(value, bool):
        if action.type in (int, float):
            raise ValueError(f"`{action.dest}` must be a number, not {value}.")
        return "no" if not value and "no" in (action.choices or ()) else value
    if isinstance(value, str) and action.nargs == "+":
        return [value] if action.dest.startswith("lora_") else value
    if action.type in (int, float) and value is not None:
        try:
            number = float(value)
            if action.type is int and not number.is_integer():
                raise ValueError
        except (TypeError, ValueError):
            raise ValueError(
                f"`{action.dest}` must be {'a whole' if action.type is int else 'a'} number, not {value!r}."
            ) from None
        return value if isinstance(value, int) else action.type(number)  # type: ignore[operator]
    return str(value) if action.type is str and isinstance(value, int | float) else value


class _Shared(argparse.Namespace):
    """Each class removes its options from the namespace, and two classes may have the same one."""

    def __delattr__(self, name: str) -> None:
        vars(self).pop(name, None)


class TrlParser(trl.TrlParser):
    """Reads `--config FILE.yaml`, then the command line, which overrides it. An unknown name is an error with a hint."""

    def __init__(self, dataclass_types: Any = None, **kwargs: Any) -> None:
        # `trust_remote_code` belongs to both `ModelConfig` and the training config.
        super().__init__(dataclass_types, **{"conflict_handler": "resolve"} | kwargs)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        return super().parse_known_args(args, _Shared() if namespace is None else namespace)

    def parse_args_into_dataclasses(self, *args: Any, **kwargs: Any) -> tuple:
        parsed = super().parse_args_into_dataclasses(*args, **kwargs)
        _share_common_fields(parsed[: len(self.dataclass_types)])
        return parsed

    def parse_args_and_config(
        self,
        args: Iterable[str] | None = None,
        return_remaining_strings: bool = False,
        fail_with_unknown_args: bool = True,
        separate_remaining_strings: bool = False,
    ) -> tuple:
        finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        finder.add_argument("--config")
        found, flags = finder.parse_known_args(sys.argv[1:] if args is None else list(args))
        recipe = read_recipe(found.config) if found.config else {}
        if not isinstance(env := recipe.pop("env", {}), dict):
            raise ValueError("`env` in a recipe must map names to values.")
        os.environ.update({name: str(value) for name, value in env.items()})
        actions = {action.dest: action for action in reversed(self._actions)}
        unused = self.set_defaults_with_config(
            **{key: _coerced(actions[key], value) if key in actions else value for key, value in recipe.items()}
        )
        if not return_remaining_strings:
            unknown = self.parse_known_args(flags)[1] + (unused[::2] if fail_with_unknown_args else [])
            if names := [word[2:].partition("=")[0] for word in unknown if word.startswith("--")]:
                raise ValueError(" ".join(_unknown(name, actions) for name in names))
        parsed = self.parse_args_into_dataclasses(flags, return_remaining_strings)
        if not return_remaining_strings:
            return parsed
        return (*parsed[:-1], unused, parsed[-1]) if separate_remaining_strings else (*parsed[:-1], unused + parsed[-1])


def _unknown(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name.lower().replace("-", "_"), list(known), n=1, cutoff=0.5)
    return f"Unknown option `{name}`. " + (f"Did you mean `{close[0]}`?" if close else "`--help` lists the options.")


def _share_common_fields(parsed: tuple) -> None:
    """The parser gives an option's value only to the first class that has it."""
    seen: dict[str, Any] = {}
    for group in parsed:
        for field in fields(group):
            if field.init:
                setattr(group, field.name, seen.setdefault(field.name, getattr(group, field.name)))
