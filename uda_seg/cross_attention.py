"""Cross-domain attention (Section 3.2), as a rule for any backbone."""

from itertools import compress

import torch
from torch import Tensor

from beit_adapt.models.backbone import Projection, SelfAttention


class CrossDomainAttention(SelfAttention):
    """The backbone is given [source, mixed] on the batch axis, and returns [source, mixed, t2s, s2t].

    t2s starts from the source's embedding and adds Attention(q_mixed, k_source, v_source) in each block; s2t is its
    mirror image. Neither is projected: they have their own residual and MLP, and borrow q, k and v.
    """

    def __init__(self, batch: int, t2s: bool, s2t: bool, stop_query_gradient: bool) -> None:
        self.batch, self.stop_query_gradient = batch, stop_query_gradient
        self.streams = ["source", "mixed", *compress(["t2s", "s2t"], [t2s, s2t])]
        # The images that lend their start, keys and values to a cross stream.
        self.lenders = slice(0 if t2s else batch, 2 * batch if s2t else batch)

    def open_streams(self, tokens: Tensor) -> Tensor:
        return torch.cat([tokens, tokens[self.lenders]])

    def projected_streams(self, tokens: Tensor) -> Tensor:
        return tokens[: 2 * self.batch]

    def attend(self, projection: Projection) -> Tensor:
        queries = projection.q.detach() if self.stop_query_gradient else projection.q
        swapped = projection._replace(q=queries.roll(self.batch, dims=0)).images(self.lenders)
        own, cross = super().attend(projection), super().attend(swapped)
        # Joined in the layout that the block reads next, which saves a copy.
        return torch.cat([own.transpose(1, 2), cross.transpose(1, 2)]).transpose(1, 2)
