"""The `beit-adapt` command: a table of commands, each imported only when it runs."""

import gc
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from io import TextIOWrapper
from pkgutil import resolve_name
from typing import Any, NamedTuple

from beit_adapt.errors import Stopped, UserError
from beit_adapt.parsing import parse_settings
from beit_adapt.streams import drop_unwritable_output

USER_ERROR_STATUS = 2
STOPPED_STATUS = os.EX_TEMPFAIL
LOST_RANK = r"gloo.*(Connection (closed|reset) by peer|Broken pipe)"  # torch has no class for it


class Command(NamedTuple):
    settings: str
    function: str
    summary: str
    positionals: tuple[str, ...] = ()
    recipes: str | None = None
    spreads: bool = False
    """Over a launcher's ranks, as every command with recipes does. The others are left to the first rank."""

    def parse(self, name: str, arguments: Sequence[str]) -> Any:
        program = f"beit-adapt {name}"
        return parse_settings(
            resolve_name(self.settings), arguments, program, self.summary, self.positionals, self.recipes
        )


COMMANDS = {
    "demo": Command(
        "beit_adapt.settings:DemoSettings",
        "beit_adapt.demo:run",
        "Take a small drawn world through every stage.",
    ),
    "inspect": Command(
        "uda_seg.settings:InspectSettings",
        "uda_seg.inspection:run",
        "Show what a data set holds, and what is wrong with it.",
        positionals=("data",),
    ),
    "shard": Command(
        "beit_adapt.settings:ShardSettings",
        "beit_adapt.data.sharding:run",
        "Pack an image folder into shuffled webdataset shards.",
        positionals=("images",),
    ),
    "tokenizer": Command(
        "pretrain.settings:TokenizerSettings",
        "pretrain.tokenizer_task:run",
        "Train a DALL-E tokenizer on your images.",
        recipes="tokenizer",
    ),
    "tokens": Command(
        "pretrain.settings:TokenCacheSettings",
        "pretrain.tokenizing:run",
        "Tokenise a set number of views of each image ahead of pretraining.",
        recipes="pretrain",
    ),
    "pretrain": Command(
        "pretrain.settings:PretrainSettings",
        "pretrain.task:run",
        "Pretrain BEiT by masked-image modelling.",
        recipes="pretrain",
    ),
    "finetune": Command(
        "finetune.settings:FinetuneSettings",
        "finetune.task:run",
        "Fine-tune a classifier at a low and then a high resolution.",
        recipes="finetune",
    ),
    "visda": Command(
        "openset_eval.settings:VisdaSettings",
        "openset_eval.challenge:run",
        "Score a model or a submission on an open-set target, and adapt to it.",
        spreads=True,
    ),
    "uda": Command(
        "uda_seg.settings:AdaptationSettings",
        "uda_seg.task:run",
        "Adapt a segmenter from a labelled source to an unlabelled target.",
        recipes="uda_seg",
    ),
    "evaluate": Command(
        "uda_seg.settings:EvaluateSettings",
        "uda_seg.evaluation:run",
        "Measure a segmenter's IoU on labelled images.",
        positionals=("model", "data"),
        spreads=True,
    ),
    "predict": Command(
        "beit_adapt.settings:PredictSettings",
        "beit_adapt.prediction:run",
        "Write a segmenter's masks or a classifier's predictions.",
        positionals=("model", "images"),
    ),
    "submit": Command(
        "uda_seg.settings:SubmitSettings",
        "uda_seg.submissions:run",
        "Write the zip for the Cityscapes or ACDC test server.",
        positionals=("model", "data"),
    ),
    "summarize": Command(
        "uda_seg.settings:SummarySettings",
        "uda_seg.summary:run",
        "Sum several adaptation runs up as mean and spread per class.",
        positionals=("runs",),
    ),
    "compare": Command(
        "beit_adapt.settings:CompareSettings",
        "beit_adapt.reports.writing:compare",
        "Put the reports of several runs side by side in one page.",
        positionals=("runs",),
    ),
    "attention": Command(
        "uda_seg.settings:AttentionFigureSettings",
        "uda_seg.attention_figure:run",
        "Draw one pixel's attention over a source and a target image, for several models.",
        positionals=("models",),
    ),
    "export": Command(
        "beit_adapt.settings:ExportSettings",
        "beit_adapt.models.exporting:run",
        "Write a model as ONNX, or in timm's or transformers' format.",
        positionals=("model",),
    ),
}


def usage() -> str:
    rows = "\n".join(f"  {name:<10} {command.summary}" for name, command in COMMANDS.items())
    return f"usage: beit-adapt COMMAND [--help] ...\n\n{rows}"


@cache
def _imported(function: str) -> Callable[[Any], None]:
    """torch's modules are never garbage. Searching them takes a quarter of a start and exit, and stalls steps."""
    gc.disable()
    try:
        return resolve_name(function)
    finally:
        gc.freeze()
        gc.enable()


def run_command(arguments: Sequence[str]) -> None:
    """Run one command line, raising the errors that `main` reports."""
    # The deepspeed launcher adds this flag; the rank is read from the environment.
    name, *rest = [argument for argument in arguments if not argument.startswith("--local_rank=")] or ["--help"]
    if name in ("-h", "--help"):
        print(usage())
        return
    if name == "--version":
        print(resolve_name("importlib.metadata:version")("beit-adapt"))
        return
    if name not in COMMANDS:
        raise UserError(f"There is no command '{name}'.\n{usage()}")
    command, is_first = COMMANDS[name], "LOCAL_RANK" not in os.environ or os.environ.get("RANK", "0") == "0"
    settings = command.parse(name, rest)
    if getattr(settings, "out", None):  # otherwise the output is the result
        drop_unwritable_output()
    if is_first or command.spreads or command.recipes:
        _imported(command.function)(settings)


@contextmanager
def exiting_on_errors() -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(USER_ERROR_STATUS)
    except RuntimeError as error:
        if not re.search(LOST_RANK, str(error)):
            raise
        print("error: Another rank has ended or is out of reach. The cause is in its node's log.", file=sys.stderr)
        sys.exit(USER_ERROR_STATUS)
    except Stopped as stop:
        print(stop, file=sys.stderr)
        sys.exit(STOPPED_STATUS)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


@exiting_on_errors()
def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the log cannot encode must not end a run
    run_command(sys.argv[1:] if arguments is None else arguments)
