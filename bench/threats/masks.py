"""A mask gives each value of an input its share of the threat's size."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from bench.errors import AttackError, UsageError

if TYPE_CHECKING:
    from torch import Tensor

_DIGITS_SHOWN = 6


@dataclass(frozen=True)
class Mask:
    """One array of shares for all examples, or one for each. Two masks are equal if their contents are.

    Attacks drop, repeat and reorder examples freely. So that none of them has to carry masks along, an example's
    mask is looked up by the bits of its clean input.
    """

    sha256: str
    name: str = field(default="", compare=False)
    least_share: float = field(default=1.0, compare=False)  # The smallest share that is not zero.
    # A mask that was read from a stored result has only its hash and its name.
    _greatest: Tensor | None = field(default=None, compare=False, repr=False)
    _by_example: _Lookup | None = field(default=None, compare=False, repr=False)

    @property
    def label(self) -> str:
        digits = self.sha256[:_DIGITS_SHOWN]
        return f"mask {self.name} ({digits})" if self.name else f"mask {digits}"

    def for_all(self, shares: Tensor) -> Mask:
        """Return this mask with its values. `shares` is shaped like one input."""
        return replace(self, least_share=_least(shares), _greatest=shares[None])

    def for_each(self, shares: Tensor, keys: Tensor) -> Mask:
        """Return this mask with one row of `shares` for each example. `keys` are the `fingerprints` of the inputs."""
        keys, order = keys.sort(stable=True)
        shares = shares[order]
        for twin in (keys[1:] == keys[:-1]).nonzero()[:, 0].tolist():
            if not shares[twin].equal(shares[twin + 1]):
                first, second = order[twin : twin + 2].tolist()
                raise UsageError(
                    f"Of the evaluated examples, numbers {first} and {second} are the same input, but --mask gives "
                    "them different masks. Give them the same mask, or evaluate them apart."
                )
        greatest = shares.amax(0, keepdim=True)
        return replace(self, least_share=_least(shares), _greatest=greatest, _by_example=_Lookup(keys, shares))

    def laid_out(self, layout: Callable[[Tensor], Tensor]) -> Mask:
        """Return a mask for all examples with its axes rearranged."""
        assert self._greatest is not None and not self._by_example
        return replace(self, _greatest=layout(self._greatest))

    def greatest_shares(self, like: Tensor) -> Tensor:
        assert self._greatest is not None
        return self._greatest.to(like.device)

    def shares(self, x: Tensor) -> Tensor:
        """Return the shares for the clean inputs `x`. A row that is none of the examples gets the greatest shares."""
        greatest = self.greatest_shares(x)
        if not self._by_example:
            return greatest
        rows, known = self._by_example.find(x)
        return self._by_example.shares.to(x.device)[rows].where(known.view(-1, *[1] * (x.ndim - 1)), greatest)

    def require_known(self, x: Tensor) -> None:
        """Refuse to judge points around an input whose mask is unknown."""
        if self._by_example and not self._by_example.find(x)[1].all():
            raise AttackError("--mask has one mask for each example, and this input is none of the examples.")


def _least(shares: Tensor) -> float:
    return float(shares.where(shares > 0, 1).min())


@dataclass(frozen=True, eq=False)
class _Lookup:
    keys: Tensor  # They are sorted.
    shares: Tensor

    def find(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return each input's row, and whether it has one."""
        import torch

        keys, wanted = self.keys.to(x.device), fingerprints(x)
        rows = torch.searchsorted(keys, wanted).clamp_max(len(keys) - 1)
        return rows, keys[rows] == wanted


def fingerprints(x: Tensor) -> Tensor:
    """Hash each input to 64 bits. Integer arithmetic gives the same hash on any device and in any batch."""
    import torch

    bits = x.detach().float().flatten(1).contiguous().view(torch.int32).long()
    return scrambled(bits + (torch.arange(bits.shape[1], device=x.device) << 32)).sum(1)


def scrambled(numbers: Tensor) -> Tensor:
    """Mix the bits of each 64-bit integer. The multipliers are the SplitMix64 generator's, and products wrap around."""
    mixed = numbers * -4658895280553007687
    mixed = (mixed ^ (mixed >> 29)) * -7723592293110705685
    return mixed ^ (mixed >> 32)
