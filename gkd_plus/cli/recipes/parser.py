"""`TrlParser`, made strict about names and lenient about how a YAML file was typed and saved."""

import argparse
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

import trl
import yaml

from ...data.files import open_text
from ..help import unknown_option

_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_MAY_BE_NULL = (
    "max_length",
    "max_prompt_length",
    "max_target_length",
    "max_completion_length",
    "distillation_is_clip",
    "dtype",
    "pad_to_multiple_of",
    "report_to",
)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.YAMLError(f"`{key.value}` is set a second time on line {key.start_mark.line + 1}")
        if any(
            isinstance(key, yaml.MappingNode) or value.tag.endswith(":null") and node.flow_style and not value.value
            for key, value in node.value
        ):
            raise yaml.YAMLError(
                f"braces on line {node.start_mark.line + 1} hold no `name: value`. Put a template in quotes"
            )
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


def recipe_and_flags(args: Iterable[str] | None) -> tuple[dict[str, Any], list[str]]:
    """What the file of `--config` holds, and the rest of a command line."""
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config")
    found, flags = finder.parse_known_args(sys.argv[1:] if args is None else list(args))
    return read_recipe(found.config) if found.config else {}, flags


def words_of(flags: list[str]) -> dict[str, list[str]]:
    """What follows each flag, by its option's name."""
    found: dict[str, list[str]] = {}
    words = None
    for word in flags:
        if flag := re.fullmatch(r"--([\w-]+)(?:=(.*))?", word, re.S):
            words = found[flag[1].replace("-", "_")] = [] if flag[2] is None else [flag[2]]
        elif words is None:
            raise ValueError(f"{word!r} follows no option. Write `--OPTION VALUE`.")
        else:
            words.append(word)
    return found


def is_true(value: object) -> bool:
    """For a switch of a recipe that has not been parsed yet."""
    return _FLAGS.get(str(value).lower(), False)


def _coerced(action: argparse.Action, value: Any) -> Any:
    """A YAML value as its option's type. argparse converts and checks only what comes from the command line."""
    name, is_flag = action.dest, action.const is True
    if value is None:
        if action.default is not None and name not in _MAY_BE_NULL:
            raise ValueError(f"`{name}` has no value. Give it one, or remove the line for {action.default!r}.")
        return None
    if is_flag and str(value).lower() not in _FLAGS:
        raise ValueError(f"`{name}` must be true or false, not {value!r}.")
    if is_flag:
        return _FLAGS[str(value).lower()]
    if action.type in (int, float):
        return _number(name, value, action.type is int)
    if isinstance(value, bool):
        return "no" if not value and "no" in (action.choices or ()) else value
    if isinstance(value, str) and action.nargs == "+" and name != "report_to":
        return [value]
    is_text = action.type is str and (name.endswith(("name", "path", "dir", "revision", "config", "split")))
    return str(value) if is_text and isinstance(value, int | float) else value


def _number(name: str, value: Any, whole: bool) -> int | float:
    try:
        number = float(str(value))
    except ValueError:
        number = None
    if number is None or (whole and not number.is_integer()):
        raise ValueError(f"`{name}` must be {'a whole' if whole else 'a'} number, not {value!r}.")
    return value if isinstance(value, int) else int(number) if whole else number


class _Shared(argparse.Namespace):
    """Each class removes its options from the namespace, and two classes may have the same one."""

    def __delattr__(self, name: str) -> None:
        vars(self).pop(name, None)


class TrlParser(trl.TrlParser):
    """Reads `--config FILE.yaml`, then the command line, which overrides it. Unknown names are errors with a hint."""

    def __init__(self, dataclass_types: Any = None, **kwargs: Any) -> None:
        # `trust_remote_code` belongs to both `ModelConfig` and the training config.
        super().__init__(dataclass_types, **{"conflict_handler": "resolve", "allow_abbrev": False} | kwargs)
        # TRL refuses a bare `--bf16`, because its default is None.
        switches = {f.name for group in self.dataclass_types for f in fields(group) if f.type == bool | None}
        for action in self._actions:
            if action.dest in switches and action.nargs is None:
                action.nargs, action.const = "?", True

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        return super().parse_known_args(args, _Shared() if namespace is None else namespace)

    def parse_args_into_dataclasses(self, *args: Any, **kwargs: Any) -> tuple:
        parsed = super().parse_args_into_dataclasses(*args, **kwargs)
        _share_common_fields(parsed[: len(self.dataclass_types)])
        return parsed

    @property
    def options(self) -> dict[str, argparse.Action]:
        return {action.dest: action for action in reversed(self._actions)}

    def as_in_a_recipe(self, name: str, words: list[str]) -> dict[str, Any]:
        """The line that means the same as this flag. It is empty if there is no such option."""
        if (action := self.options.get(name)) is None:
            is_negated = name.startswith("no_") and name[3:] in self.options and not words
            return {name[3:]: False} if is_negated else {}
        if action.nargs == "+":
            return {name: [_number(name, x, action.type is int) if action.type in (int, float) else x for x in words]}
        if len(words) != 1 and (words or action.const is not True):
            raise ValueError(f"`--{name}` takes one value, and has {len(words)}.")
        return {name: _coerced(action, words[0]) if words else True}

    def parse_args_and_config(self, args: Iterable[str] | None = None, *others: bool, **named: bool) -> tuple:
        recipe, flags = recipe_and_flags(args)
        return self.parse_recipe_and_flags(recipe, flags, *others, **named)

    def parse_recipe_and_flags(
        self,
        recipe: dict[str, Any],
        flags: list[str],
        return_remaining_strings: bool = False,
        fail_with_unknown_args: bool = True,
        separate_remaining_strings: bool = False,
    ) -> tuple:
        recipe, actions = dict(recipe), self.options
        if not isinstance(env := recipe.pop("env", {}), dict):
            raise ValueError("`env` in a recipe must map names to values.")
        os.environ.update({name: str(value) for name, value in env.items()})
        unused = self.set_defaults_with_config(
            **{key: _coerced(actions[key], value) if key in actions else value for key, value in recipe.items()}
        )
        if not return_remaining_strings:
            unknown = self.parse_known_args(flags)[1] + (unused[::2] if fail_with_unknown_args else [])
            if names := [word[2:].partition("=")[0] for word in unknown if word.startswith("--")]:
                raise ValueError(" ".join(unknown_option(name, actions) for name in names))
        parsed = self.parse_args_into_dataclasses(flags, return_remaining_strings)
        if not return_remaining_strings:
            return parsed
        return (*parsed[:-1], unused, parsed[-1]) if separate_remaining_strings else (*parsed[:-1], unused + parsed[-1])


def _share_common_fields(parsed: tuple) -> None:
    """The parser gives an option's value only to the first class that has it."""
    seen: dict[str, Any] = {}
    for group in parsed:
        for field in fields(group):
            if field.init:
                setattr(group, field.name, seen.setdefault(field.name, getattr(group, field.name)))
