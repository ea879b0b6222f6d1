"""A sum with its count, for means over an entire update and all ranks."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class Total(NamedTuple):
    """A sum of values, with their count.

    Attributes:
        sum: The sum, a scalar tensor.
        size: The number of values, an integer or a scalar tensor.
    """

    sum: Tensor
    size: Tensor | int

    @classmethod
    def of(cls, values: Tensor, mask: Tensor | None = None) -> Total:
        """Sum `values` in fp32, and count them.

        Args:
            values: A tensor of any shape.
            mask: True for the values to include, in the shape of `values`. None includes all.

        Returns:
            The sum and the count.
        """
        if mask is None:
            return cls(values.float().sum(), values.numel())
        return cls(values.float().where(mask, 0.0).sum(), mask.sum())

    def times(self, weight: float) -> Total:
        """Scale the sum.

        Args:
            weight: The factor.

        Returns:
            The scaled sum, with the same count.
        """
        return Total(self.sum * weight, self.size)

    def _detach(self) -> Total:
        return Total(self.sum.detach(), self.size)

    def mean(self) -> Tensor:
        """Compute the mean.

        Returns:
            `sum / size`, a scalar tensor.
        """
        return self.sum / self.size
