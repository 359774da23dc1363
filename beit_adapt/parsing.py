"""Turns recipes, settings files and flags into one settings dataclass."""

import argparse
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import fields
from difflib import get_close_matches
from functools import cache
from importlib import resources
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

import jsonargparse
import yaml

from beit_adapt.checks import at_home, resolve_settings
from beit_adapt.errors import UserError

INCLUDE = "__include__"
MAX_DEPTH = 8  # an anchor can hold itself
LENGTHS = ("train.steps", "train.epochs", "train.steps_per_class")


def shipped_recipes(stage: str) -> dict[str, Path]:
    folder = Path(str(resources.files("beit_adapt.recipes"))) / stage
    return {path.stem: path for path in sorted(folder.glob("[!_]*.yaml"))}


def _entries(node: yaml.Node | None, path: Path, prefix: str = "") -> Iterator[tuple[str, yaml.Node, int]]:
    """Dotted keys, with their values and lines."""
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise UserError(f"{path}, line {key.start_mark.line + 1}: expected 'name: value'.")
            if prefix.count(".") > MAX_DEPTH:
                raise UserError(f"{path}, line {key.start_mark.line + 1}: no setting is nested this deep.")
            yield prefix + key.value, value, key.start_mark.line + 1
            yield from _entries(value, path, prefix if key.value == "<<" else f"{prefix}{key.value}.")


def _keys_in(path: Path, groups: Collection[str], prefix: str = "", within: Collection[Path] = ()) -> list[str]:
    """Those that get a value, included files' first. Refuses the mistakes that YAML and jsonargparse pass over."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            document = yaml.compose(file, yaml.SafeLoader)
    except (yaml.YAMLError, UnicodeError) as error:
        raise UserError(f"{path} is not YAML in UTF-8: {error}") from None
    seen: dict[str, int] = {}
    given, included = [], []
    for key, value, line in _entries(document, path, prefix):
        where = f"{path}, line {line}"
        if key == "config":
            raise UserError(f"{where}: a file cannot hold 'config'. Repeat --config on the command line.")
        if key in seen:
            raise UserError(f"{where}: '{key}' is already set on line {seen[key]}. Merge the two.")
        if key in groups and not isinstance(value, yaml.MappingNode):
            raise UserError(f"{where}: '{key}' is a group. Indent its settings below it, or remove the line.")
        if value.value == "" and value.tag.endswith(":str"):
            raise UserError(f"{where}: '{key}' is empty. Give it a value, or null.")
        if key.endswith(INCLUDE):
            names = value.value if isinstance(value, yaml.SequenceNode) else [value]
            for other in ((path.parent / at_home(str(name.value))).resolve() for name in names):
                if other.is_file() and other not in within:  # jsonargparse names the rest
                    included += _keys_in(other, groups, key.removesuffix(INCLUDE), [*within, other])
        seen[key] = line
        if not value.tag.endswith(":null"):
            given.append(key)
    if not seen:
        raise UserError(f"--config: {path} holds no settings.")
    if len(lengths := [key for key in LENGTHS if key in given]) > 1:
        raise UserError(f"{path} sets both {lengths[0]} and {lengths[1]}. Remove one, or make it null.")
    return included + given


def _keep_later_length(train: Any, keys: list[str]) -> None:
    lengths = [key for key in LENGTHS if getattr(train, key.removeprefix("train."), None) is not None]
    later = next((key for key in [*reversed(keys), *lengths] if key in lengths), None)
    for key in set(lengths) - {later}:
        setattr(train, key.removeprefix("train."), None)


def _find_config(name: str, recipes: dict[str, Path]) -> Path:
    if name in recipes:
        return recipes[name]
    if Path(name).is_file():
        return Path(name)
    choices = get_close_matches(name, recipes, n=5) or recipes
    raise UserError(f"--config: '{name}' is neither a file nor a shipped recipe. Recipes: {', '.join(choices)}.")


def _plain_types(text: str) -> str:
    """Our checks are annotations, which jsonargparse would print."""
    text = re.sub(r"(?:typing\.)?Annotated\[(?:pathlib\.)?(\w+), Check\(\)\]", r"\1", text)
    return text.replace("typing.", "").replace("NoneType", "null")


class _Help(jsonargparse.DefaultHelpFormatter):
    def _expand_help(self, action: argparse.Action) -> str:
        return _plain_types(super()._expand_help(action))


@cache
def _build_parser(
    settings_type: type, program: str, summary: str, positionals: tuple[str, ...], recipes: tuple[str, ...]
) -> jsonargparse.ArgumentParser:
    jsonargparse.set_parsing_settings(
        docstring_parse_attribute_docstrings=True, config_include_enabled=True, allow_abbrev=False
    )
    usage = " ".join([program, *(name.upper() for name in positionals), "[options]"])
    parser = jsonargparse.ArgumentParser(
        prog=program,
        usage=usage,
        description=summary,
        formatter_class=_Help,
        exit_on_error=False,
        print_config=None,  # it would print both of two lengths, before the later one is picked
    )
    hints = get_type_hints(settings_type)
    for name in positionals:
        if get_origin(hints[name]) is list:
            parser.add_argument(name, type=get_args(hints[name])[0], nargs="+")
        else:
            parser.add_argument(name, type=hints[name])
    if recipes:
        parser.add_argument(
            "--config", action="config", help=f"A YAML file or a recipe; may repeat. Recipes: {', '.join(recipes)}."
        )
    parser.add_class_arguments(settings_type, skip=set(positionals), as_group=False)
    for group in _groups(parser):  # as a flag it would take a file, and pass by our checks of files
        parser._option_string_actions[f"--{group}"].help = argparse.SUPPRESS
    return parser


def parse_settings(
    settings_type: type,
    arguments: Sequence[str],
    program: str,
    summary: str = "",
    positionals: Sequence[str] = (),
    stage: str | None = None,
) -> Any:
    """Later files win over earlier ones, and flags win over all files, wherever they stand."""
    recipes = shipped_recipes(stage) if stage else {}
    parser = _build_parser(settings_type, program, summary, tuple(positionals), tuple(recipes))
    configs_only = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    if recipes:
        configs_only.add_argument("--config", action="append")
    try:
        configs, flags = configs_only.parse_known_args(arguments)
        names = [flag.partition("=")[0] for flag in flags if flag.startswith("--")]
        _refuse_unknown_flags(parser, names, program, positionals)
        _refuse_bare_switches(parser, flags)
        _refuse_empty_values([program, *flags])
        files = [_find_config(name, recipes) for name in getattr(configs, "config", None) or []]
        groups = _groups(parser)
        keys = [key for file in files for key in _keys_in(file, groups)] + [name[2:] for name in names]
        parsed = parser.parse_args([*(f"--config={file}" for file in files), *flags])
        values = parser.instantiate(parsed)
    except argparse.ArgumentError as error:
        raise UserError(f"{_plain_types(str(error))}\nSee `{program} --help`.") from None
    settings = settings_type(**{field.name: values[field.name] for field in fields(settings_type)})
    if recipes:
        _keep_later_length(settings.train, keys)
    resolve_settings(settings, positionals=positionals)
    return settings


def _groups(parser: jsonargparse.ArgumentParser) -> set[str]:
    return {flag[2:].rpartition(".")[0] for flag in parser._option_string_actions if "." in flag}


def _refuse_empty_values(words: Sequence[str]) -> None:
    """As a path, one would mean the working directory."""
    for before, word in pairwise(words):
        if not word or re.fullmatch(r"--[\w.]+=", word):
            raise UserError(f"The value after {word or before} is empty. Is a shell variable not set?")


def _refuse_bare_switches(parser: jsonargparse.ArgumentParser, words: Sequence[str]) -> None:
    for word, following in pairwise([*words, "--"]):
        action = parser._option_string_actions.get(word)
        if action and isinstance(action.default, bool) and following.startswith("--"):
            raise UserError(f"{word} needs a value: {word} true, or {word} false.")


def _refuse_unknown_flags(
    parser: jsonargparse.ArgumentParser, flags: Sequence[str], program: str, positionals: Sequence[str]
) -> None:
    known = parser._option_string_actions
    for flag in flags:
        if flag[2:] in _groups(parser):
            raise UserError(f"{flag} is a group. Give its settings as {flag}.NAME, or in a --config file.")
        if flag[2:] in positionals:
            raise UserError(f"{flag[2:].upper()} is given without a flag: {parser.usage}")
        if flag not in known:
            nested = [name for name in known if name.endswith("." + flag[2:])]
            close = nested or get_close_matches(flag, known, n=1)
            hint = f"Did you mean {' or '.join(close)}?" if close else f"See `{program} --help`."
            raise UserError(f"There is no setting {flag}. {hint}")
