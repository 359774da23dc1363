"""Turns recipes, settings files and flags into one settings dataclass."""

import argparse
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import fields
from difflib import get_close_matches
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

import jsonargparse
import yaml

from beit_adapt.checks import resolve_settings
from beit_adapt.errors import UserError


def shipped_recipes(stage: str) -> dict[str, Path]:
    folder = Path(str(resources.files("beit_adapt.recipes"))) / stage
    return {path.stem: path for path in sorted(folder.glob("[!_]*.yaml"))}


def _dotted_keys(node: yaml.Node | None, prefix: str = "") -> Iterator[tuple[str, int]]:
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            yield prefix + key.value, key.start_mark.line + 1
            yield from _dotted_keys(value, f"{prefix}{key.value}.")


def _keys_in(path: Path) -> Collection[str]:
    """Refuses the mistakes that YAML and jsonargparse pass over in silence."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            document = yaml.compose(file, yaml.SafeLoader)
    except (yaml.YAMLError, UnicodeError) as error:
        raise UserError(f"{path} is not YAML in UTF-8: {error}") from None
    seen: dict[str, int] = {}
    for key, line in _dotted_keys(document):
        if key == "config":
            raise UserError(f"{path}, line {line}: a file cannot hold 'config'. Repeat --config on the command line.")
        if key in seen:
            raise UserError(f"{path}, line {line}: '{key}' is already set on line {seen[key]}. Merge the two.")
        seen[key] = line
    if not seen:
        raise UserError(f"--config: {path} holds no settings.")
    return seen


def _with_length_rule(arguments: list[str], keys: Collection[str]) -> list[str]:
    """Steps win over epochs, so a source that gives only epochs has to clear the steps of those before it."""
    return arguments + ["--train.steps=null"] * ("train.epochs" in keys and "train.steps" not in keys)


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
        prog=program, usage=usage, description=summary, formatter_class=_Help, exit_on_error=False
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
        _refuse_unknown_flags(parser, names, program)
        files = [_find_config(name, recipes) for name in getattr(configs, "config", None) or []]
        sources = [([f"--config={file}"], _keys_in(file)) for file in files]
        sources.append((flags, [flag[2:] for flag in names]))
        parsed = parser.parse_args([word for source in sources for word in _with_length_rule(*source)])
        values = parser.instantiate(parsed)
    except argparse.ArgumentError as error:
        raise UserError(f"{_plain_types(str(error))}\nSee `{program} --help`.") from None
    settings = settings_type(**{field.name: values[field.name] for field in fields(settings_type)})
    resolve_settings(settings)
    return settings


def _refuse_unknown_flags(parser: jsonargparse.ArgumentParser, flags: Sequence[str], program: str) -> None:
    known = parser._option_string_actions
    for flag in flags:
        if flag not in known:
            nested = [name for name in known if name.endswith("." + flag[2:])]
            close = nested or get_close_matches(flag, known, n=1)
            hint = f"Did you mean {' or '.join(close)}?" if close else f"See `{program} --help`."
            raise UserError(f"There is no setting {flag}. {hint}")
