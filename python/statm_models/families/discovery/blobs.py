"""The connected pieces of a mask on the grid of patches."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# Of a point that is spread evenly over one patch.
_PATCH_VARIANCE = 1 / 12
# A blob holds the patches of which its group has this share. Leaving out the rim parts objects that nearly touch.
_CORE_SHARE = 0.75


class Blob(NamedTuple):
    """Some patches of one frame."""

    places: Tensor  # int64 [n, 2], each patch's row and column
    features: Tensor  # [n, C]

    @property
    def area(self) -> int:
        """In patches."""
        return len(self.places)

    @property
    def centre(self) -> Tensor:
        """[2], as a row and a column."""
        return self.places.float().mean(dim=0)

    @property
    def variance(self) -> Tensor:
        """[2], of the rows and of the columns."""
        return self.places.float().var(dim=0, correction=0) + _PATCH_VARIANCE

    @property
    def appearance(self) -> Tensor:
        """[C], the mean feature at unit length."""
        return functional.normalize(self.features.mean(dim=0), dim=0)


def find_blobs(mask: Tensor, features: Tensor, min_area: float) -> list[Blob]:
    """The pieces of a group's soft `mask` [rows, columns], largest first. `features` is [rows, columns, C]."""
    from scipy import ndimage  # here, as importing a family needs only torch

    numbers = torch.from_numpy(ndimage.label((mask > _CORE_SHARE).numpy())[0])
    areas = numbers.flatten().bincount().tolist()
    pieces = [numbers == number for number, area in enumerate(areas) if number > 0 and area >= min_area]
    blobs = [Blob(piece.nonzero(), features[piece]) for piece in pieces]
    return sorted(blobs, key=lambda blob: -blob.area)
