"""Training images that cannot be read are named once each, and borne up to a share of their set."""

import math
from collections import defaultdict

from beit_adapt.console import warn
from beit_adapt.errors import UserError


class DamageLog:
    def __init__(self, max_share: float) -> None:
        self.max_share = max_share
        self.causes: dict[str, set[str]] = defaultdict(set)

    def report(self, causes: list[str], set_name: str, size: int) -> None:
        known = self.causes[set_name]
        for cause in sorted(set(causes) - known):
            known.add(cause)
            warn(f"Replaced by another image: {cause}")
        if len(known) > math.ceil(self.max_share * size):
            raise UserError(
                f"{len(known)} of {size} {set_name} images cannot be read, which is over "
                f"--train.max_damaged_share {self.max_share}. Raise that, or mend the files named above under the same "
                "names. Without them, the run must start again in another --out."
            )
