"""Output that cannot end a run: the log's disk may fill up, and the terminal or a `tee` may go."""

import sys
from io import BufferedWriter, FileIO, TextIOWrapper
from typing import Any, TextIO


class _Lossy(FileIO):
    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError:
            return len(content)  # or it would stay in the buffer, and fail every later flush


def _lossy(stream: TextIO) -> TextIO:
    stream.flush()
    file = BufferedWriter(_Lossy(stream.fileno(), "w", closefd=False))
    return TextIOWrapper(file, stream.encoding, "backslashreplace", line_buffering=True)


def drop_unwritable_output() -> None:
    """Streams that the calling program has replaced are left to it."""
    if sys.stdout is sys.__stdout__ is not None:
        sys.stdout = _lossy(sys.__stdout__)
    if sys.stderr is sys.__stderr__ is not None:
        sys.stderr = _lossy(sys.__stderr__)
