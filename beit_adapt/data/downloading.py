"""One file from a URL or a `pipe:` command, through webdataset."""

from multiprocessing.connection import wait
from typing import BinaryIO

from beit_adapt.processes import kill_family

SILENT_SECONDS = 120
CHUNK_BYTES = 1 << 20
CURL_FAULTS = {
    6: "its host is not known",
    7: "its host takes no connection on that port",
    18: "the connection broke",
    22: "the server has no such file, or refuses it",
    28: "the server did not answer in time",
    60: "the server's certificate is not trusted",
}


def download(url: str, file: BinaryIO) -> None:
    """Raises an OSError that gives the cause in words. curl alone would wait for ever on a silent connection."""
    from webdataset import gopen  # slow to import

    with gopen(url, "rb") as pipe:
        pipe.ignore_errors = True  # its own message is the command as Python prints it
        try:
            while (ready := wait([pipe.stream], SILENT_SECONDS)) and (chunk := pipe.stream.read1(CHUNK_BYTES)):
                file.write(chunk)
            if not ready:
                raise TimeoutError(f"nothing came for {SILENT_SECONDS} seconds")
        except BaseException:
            kill_family(pipe.proc.pid)
            raise
    if pipe.status:
        faults = CURL_FAULTS if url.startswith("http") else {}
        raise OSError(faults.get(pipe.status, f"the download ended with status {pipe.status}"))
