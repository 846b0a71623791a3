"""Placements: where each sequence's rows lie in a stored tensor, one file each."""

from collections.abc import Mapping

from torch import Tensor

from attncheck.inputs.placements.base import Placement, RowMap
from attncheck.inputs.placements.gappy import Gappy
from attncheck.inputs.placements.indexed import Indexed
from attncheck.inputs.placements.left_padded import LeftPadded
from attncheck.inputs.placements.packed import Packed
from attncheck.inputs.placements.padded import Padded
from attncheck.inputs.placements.paged import Paged

__all__ = ["STORAGES", "Placement", "RowMap", "placement_for"]

# For each word of the `storage` axis, the placement of the queries and of the keys.
STORAGES: dict[str, tuple[Placement, Placement]] = {
    "dense": (Placement("q"), Placement("k")),
    "padded": (Placement("q"), Padded("k")),
    "packed": (Packed("q"), Packed("k")),
    "gappy": (Placement("q"), Gappy("k")),
    "paged": (Placement("q"), Paged("k")),
    "packed_paged": (Packed("q"), Paged("k")),
    "indexed": (Placement("q"), Indexed("k")),
    "left_padded": (Placement("q"), LeftPadded("k")),
}


def placement_for(side: str, metadata: Mapping[str, Tensor]) -> Placement:
    """Returns the placement that a call's metadata describes, for its queries ("q") or its keys ("k")."""
    candidates = (kind(side) for kind in (Paged, Gappy, Packed, Padded))
    return next((placement for placement in candidates if placement.marker in metadata), Placement(side))
