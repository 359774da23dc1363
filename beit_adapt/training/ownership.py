"""One live run to a folder."""

import fcntl
import uuid
from pathlib import Path
from typing import IO

from beit_adapt.errors import UserError
from beit_adapt.publishing import published

LOCK_FILE, OWNER_FILE = ".lock", ".owner"


class Ownership:
    """The lock keeps a second run out. Where locks do not reach other nodes, the signature makes the first give way."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.signature = folder, uuid.uuid4().bytes
        self.lock_file: IO[str] | None = None

    def lock(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self.lock_file = (self.folder / LOCK_FILE).open("w")
        try:
            # Unlike flock, this is not inherited by loader processes, which may outlive a killed trainer.
            fcntl.lockf(self.lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise UserError(f"Another run is using {self.folder}. Stop it, or choose another --out.") from None
        except OSError as error:
            raise UserError(f"--out: {self.folder} cannot be locked ({error}). Choose a disk that has locks.") from None

    def sign(self) -> None:
        with published(self.folder / OWNER_FILE) as draft:
            draft.write_bytes(self.signature)

    def require(self) -> None:
        try:
            found = (self.folder / OWNER_FILE).read_bytes()
        except FileNotFoundError:
            raise UserError(
                f"{self.folder} was moved or deleted during the run. To continue from its last save, give its "
                "new place as --out."
            ) from None
        except OSError:  # the disk may come back, and a failed save says so
            return
        if found != self.signature:
            raise UserError(f"A later start has taken over the run in {self.folder}, so this one stops.")

    def close(self) -> None:
        if self.lock_file:
            self.lock_file.close()
