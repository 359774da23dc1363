"""Types for settings that carry their own check, so that a wrong value is named before any heavy work."""

import math
import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_type_hints

from beit_adapt.errors import UserError
from beit_adapt.models.architectures import ARCHITECTURES
from beit_adapt.run_layout import REPORT_FILE, RESULTS_FILE, SETTINGS_FILE

WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".pkl", ".ckpt")
OPENAI_TOKENIZER = "dall-e"


@dataclass(frozen=True)
class Check:
    """Annotates a setting with a function that returns its resolved value, or raises ValueError with the cause."""

    resolve: Callable[[Any], Any]

    def __repr__(self) -> str:
        return "Check()"


def _must_be(wanted: str, holds: Callable[[float], bool]) -> Check:
    def resolve(value: float) -> float:
        if not (math.isfinite(value) and holds(value)):
            raise ValueError(f"must be {wanted}, not {value}")
        return value

    return Check(resolve)


def is_url(address: str) -> bool:
    return re.match(r"(https?|gs)://|pipe:", address) is not None


def is_hub_name(name: str) -> bool:
    """`owner/model`, unless it reads as a mistyped path."""
    looks_local = name.endswith(WEIGHT_SUFFIXES) or Path(name).parent.exists()
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None and not looks_local


def at_home(path: str | Path) -> Path:
    """`Path.expanduser` would raise on a name such as ~draft, which is no user's."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _existing(path: Path) -> Path:
    """A link keeps its own name and place, since a store such as git-annex or a hub's cache gives files others."""
    path = at_home(path)
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    return path.resolve() if path.name == ".." else path.parent.resolve() / path.name


def _file(path: Path) -> Path:
    if _existing(path).is_dir():
        raise ValueError(f"{path} is a folder, but a file is needed")
    return _existing(path)


def _output(path: Path) -> Path:
    path = at_home(path).resolve()
    nearest = next(parent for parent in (path, *path.parents) if parent.exists())
    if not nearest.is_dir():
        raise ValueError(f"{nearest} is a file, but a folder is needed")
    if not os.access(nearest, os.W_OK):
        raise ValueError(f"{nearest} cannot be written. Choose another folder")
    return path


def _results_folder(path: Path) -> Path:
    folder = _output(path)
    if (folder / SETTINGS_FILE).exists():
        raise ValueError(f"{path} is a run, with results of its own. Choose another folder")
    if (folder / RESULTS_FILE).exists() and not (folder / REPORT_FILE).exists():
        raise ValueError(f"{path} holds a results.json that would be lost. Choose another folder")
    return folder


def _model(name: str) -> str:
    if name in ARCHITECTURES:
        return name
    if at_home(name).exists():
        return str(_existing(Path(name)))
    if is_hub_name(name):
        return name
    raise ValueError(
        f"{name} does not exist. Give a run, a model folder, a checkpoint file, a Hugging Face name such as "
        f"facebook/dinov2-small, or one of {', '.join(ARCHITECTURES)}"
    )


def _data(address: str) -> str:
    return address if is_url(address) else str(_existing(Path(address)))


def _tokenizer(name: str) -> str:
    return name if name == OPENAI_TOKENIZER else str(_existing(Path(name)))


Count = Annotated[int, _must_be("at least 1", lambda value: value >= 1)]
Whole = Annotated[int, _must_be("at least 0", lambda value: value >= 0)]
Positive = Annotated[float, _must_be("above 0", lambda value: value > 0)]
Weight = Annotated[float, _must_be("at least 0", lambda value: value >= 0)]
Share = Annotated[float, _must_be("between 0 and 1", lambda value: 0 <= value <= 1)]
Existing = Annotated[Path, Check(_existing)]
File = Annotated[Path, Check(_file)]
Output = Annotated[Path, Check(_output)]
Place = Annotated[Path, Check(lambda path: at_home(path).absolute())]
ResultsFolder = Annotated[Path, Check(_results_folder)]
ModelName = Annotated[str, Check(_model)]
DataAddress = Annotated[str, Check(_data)]
TokenizerName = Annotated[str, Check(_tokenizer)]
Precision = Literal["auto", "fp32", "bf16", "fp16"]


def _checks(hint: Any) -> Iterator[Check]:
    for argument in get_args(hint):
        yield from [argument] if isinstance(argument, Check) else _checks(argument)


def _apply(check: Check, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(check.resolve(item) for item in value)
    return None if value is None else check.resolve(value)


def resolve_settings(settings: Any, prefix: str = "--", positionals: Collection[str] = ()) -> None:
    """Check every setting in place and make paths absolute, then call each group's own `check` if it has one."""
    hints = get_type_hints(type(settings), include_extras=True)
    for field in fields(settings):
        value = getattr(settings, field.name)
        name = field.name.upper() if field.name in positionals else prefix + field.name
        if is_dataclass(value):
            resolve_settings(value, f"{name}.")
        elif value is None and type(None) not in get_args(hints[field.name]):
            raise UserError(f"{name}: needs a value.")
        elif check := next(_checks(hints[field.name]), None):
            try:
                setattr(settings, field.name, _apply(check, value))
            except ValueError as cause:
                raise UserError(f"{name}: {cause}.") from None
    if hasattr(settings, "check"):
        settings.check()
