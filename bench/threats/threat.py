"""What every threat says: what it is called, what it contains, and how it is searched."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import TYPE_CHECKING, ClassVar, Self

from bench.threats.limits import PIXELS, Limits

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from bench.attacks.aims import Aim
    from bench.attacks.attack_model import AttackModel
    from bench.attacks.hunt import Hunt

CIFAR_VALUES = 3 * 32 * 32
_MOST_VALUES_OF_A_TINY_IMAGE = 16 * 16
_MNIST_VALUES = 28 * 28
_MOST_VALUES_OF_A_SMALL_IMAGE = 3 * 128 * 128


@dataclass(frozen=True)
class UsualSizes:
    """The field's usual size of a threat, by the kind of data. CIFAR's serves wherever none is listed."""

    cifar: float
    mnist: float | None = None
    imagenet: float | None = None
    tiny: float | None = None  # This is for images such as the 8×8 digits.
    table: float | None = None

    def on(self, values: int, limits: Limits) -> float:
        """Return the size for examples of this many values."""
        if limits.table:
            return self.table or self.cifar
        if values > _MOST_VALUES_OF_A_SMALL_IMAGE:
            return self.imagenet or self.cifar
        if values <= _MOST_VALUES_OF_A_TINY_IMAGE:
            return self.tiny or self.cifar
        return (self.mnist if values == _MNIST_VALUES else None) or self.cifar


@dataclass(frozen=True)
class Threat(ABC):
    """For each clean input `x`, the set of inputs that an attack may put in its place.

    `eps` is the set's size, in a unit that the kind of threat chooses. PGD searches the set with `steps` steps of
    size `step`. Under a `targeted` threat, the labels that an attack is given are the classes to reach.
    Tensors hold one example in each row.
    """

    norm: str = field(init=False)  # Each kind sets this on its class. It is the value of --norm.
    eps: float
    step: float
    steps: int
    targeted: bool = False
    limits: Limits = PIXELS
    shift: float | None = None  # The second size of a threat that moves the whole image, in pixels.

    symbol: ClassVar[str]
    spellings: ClassVar[tuple[str, ...]] = ()
    usual_sizes: ClassVar[UsualSizes]
    cifar_step: ClassVar[float]  # PGD's step at CIFAR's usual size.
    # The name under which AutoAttack, torchattacks and RobustBench know this kind, if they do.
    name_among_peers: ClassVar[str | None] = None
    # AutoAttack's Square starts from this many tiles down an image.
    square_tiles: ClassVar[int] = 1
    # A network can learn to defeat PGD under such a threat, so validation and the fast attack search further.
    pgd_is_weak: ClassVar[bool] = False
    # Where an attack must also choose which values to change, it searches these multiples of the size first.
    wider_sizes: ClassVar[tuple[float, ...]] = ()
    # What runs under PGD's name, in words, if the threat has a search of its own. It may hold {steps}.
    in_place_of_pgd: ClassVar[str | None] = None
    # Whether `search` and `hunt` take the place of gradient steps.
    has_search: ClassVar[bool] = False

    # What it is called, and its defaults. Nothing in this part needs torch.

    @property
    def label(self) -> str:
        """Name the threat in full, as in "ℓ∞ ε = 8/255"."""
        return f"{self.symbol} {self.size_label}"

    @property
    def size_label(self) -> str:
        """Name the size and any limits, as in "ε = 8/255" or "ε = 0.01, inputs in [-1, 1]"."""
        return ", ".join([self._size_in_words(), *self.limits.words])

    def _size_in_words(self) -> str:
        return f"ε = {spelled_number(self.eps)}"

    @property
    def peer_name(self) -> str | None:
        """Give the name that other libraries have for this very threat. They know neither masks nor tables."""
        return None if self.limits.mask or self.limits.table else self.name_among_peers

    @classmethod
    def usual_eps(cls, values: int, limits: Limits) -> float:
        """Return the field's usual size for examples of this many values."""
        return cls.usual_sizes.on(values, limits)

    @classmethod
    def usual_step(cls, eps: float, limits: Limits) -> float:
        """Return PGD's usual step in a set of this size."""
        return cls.cifar_step

    def with_shift(self, shift: float | None, values: int) -> Self:
        """Return the threat with this shift, or for None the usual one, if its kind has a shift at all."""
        return self

    def check(self) -> None:  # noqa: B027
        """Raise a `UsageError` if a user cannot have meant this size or step."""

    def check_inputs(self, shape: tuple[int, ...], laid_out: bool = False) -> None:  # noqa: B027
        """Raise a `UsageError` if it has no meaning for examples of this shape, or in another --layout."""

    def warning(self) -> str | None:
        """Return a sentence for the user if the size is allowed but hardly makes sense."""
        return None

    def scaled(self, factor: float) -> Self:
        """Return the same kind of threat at `factor` times the size."""
        return replace(self, eps=factor * self.eps)

    def in_steps(self, steps: int) -> Self:
        """Return the threat with this many steps of the usual size."""
        return replace(self, step=self.usual_step(self.eps, self.limits), steps=steps)

    def unmasked(self) -> Self:
        """Return the threat with every value free to move."""
        return replace(self, limits=self.limits.unmasked())

    def as_ball(self, values: int) -> Threat:
        """Return a ball with no mask, for work that needs small gradient steps and is no attack of this threat.

        Such work is looking for masked gradients, and easing an input in Friendly Training.
        """
        from bench.threats import make_threat

        return make_threat("linf", values=values, limits=self.limits.unmasked())

    # What it contains.

    def contains(self, point: Tensor, x: Tensor) -> Tensor:
        """Say which points are allowed. It is measured in fp64, and a point that holds NaN is never allowed."""
        device = x.device
        if device.type == "mps":  # Apple's GPUs have no fp64.
            point, x = point.cpu(), x.cpu()
        if self.limits.mask:
            self.limits.mask.require_known(x)
        point, x = point.double(), x.double()
        in_range = (self.limits.confine(point, x) == point).flatten(1).all(1)
        return (in_range & self._allows(point, x)).to(device)

    def _allows(self, point: Tensor, x: Tensor) -> Tensor:
        return self.distance(point, x) <= self.eps

    @abstractmethod
    def distance(self, point: Tensor, x: Tensor) -> Tensor:
        """Return for each example the smallest `eps` that would allow its point."""

    def described(self, point: Tensor, x: Tensor) -> list[str]:
        """Say in a word or two how each example was changed, for the caption of a picture."""
        from bench.settings import radius_like

        return [radius_like(distance, self.eps) for distance in self.distance(point, x).tolist()]

    @abstractmethod
    def largest_eps(self, x: Tensor) -> float:
        """Return the size beyond which the set grows no further, for examples shaped like these."""

    def clip(self, point: Tensor) -> Tensor:
        """Bring every value into the inputs' range. Nothing outside this package knows that range."""
        return self.limits.clip(point)

    def succeeds(self, logits: Tensor, y: Tensor) -> Tensor:
        """Say on which examples these logits are what the attack is after."""
        return logits.argmax(1) == y if self.targeted else logits.argmax(1) != y

    # How it is searched. Every gradient attack is made of `start`, `stride` and `project`.

    @property
    @abstractmethod
    def radius(self) -> float:
        """How far the edge of the set is from `x`, in moves of size one. The attacks scale their steps by it."""

    @property
    def passes(self) -> int:
        """The passes through the network, forward or backward, that training's attack spends on one example."""
        return 2 * self.steps

    @abstractmethod
    def start(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        """Draw a random perturbation for each example."""

    @abstractmethod
    def direction(self, gradient: Tensor) -> Tensor:
        """Return the steepest move of size one. An undefined gradient moves nothing."""

    @abstractmethod
    def project(self, point: Tensor, x: Tensor) -> Tensor:
        """Return an allowed input near `point`."""

    def stride(self, gradient: Tensor, x: Tensor) -> Tensor:
        """Return the move for a step of size one, which `project` will follow."""
        return self.direction(gradient)

    def single_step(self, point: Tensor, gradient: Tensor, x: Tensor) -> Tensor:
        """Return where an attack of only one step goes from `point`."""
        return self.project(point.add(self.stride(gradient, x), alpha=2 * self.radius), x)

    def linear_best(self, gradient: Tensor, x: Tensor) -> Tensor:
        """Return the allowed input that would be best if the model were linear, or one near it."""
        return self.project(x.add(self.stride(gradient, x), alpha=2 * self.radius), x)

    def linear_gain(self, gradient: Tensor, x: Tensor) -> Tensor:
        """Return how much a linear function with this gradient can rise within the set. It may err upward."""
        return (self.linear_best(gradient, x) - x).mul_(gradient).flatten(1).sum(1)

    def random_point(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        return self.project(x + self.start(x, generator), x)

    def random_corner(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        """Draw an allowed input that is as far from `x` as the set goes."""
        return self.project(x + self.radius * self.direction(self.start(x, generator)), x)

    def stirred(self, x: Tensor, generator: Generator) -> Tensor:
        """Draw an input, allowed or not, that moves each unit of a network about as far as an attack could."""
        return self.random_corner(x, generator)

    def repainted(self, point: Tensor, x: Tensor, window: Tensor, signs: Tensor) -> Tensor:
        """Propose a random search's next point, by pushing a window of `point` the way that `signs` say."""
        return self.project(point + 2 * self.radius * self.direction(window * signs), x)

    # A threat that plain gradient steps search badly writes these two, and sets `has_search`.

    def search(self, attack_model: AttackModel, x: Tensor, start: Tensor, aim: Aim) -> Tensor:
        """Take PGD's place in training, validation and PGD's figure: return an allowed input with a high score.

        All its luck comes from `start`, a random perturbation, so that a GPU can replay it as a graph.
        """
        raise NotImplementedError

    def hunt(self, hunt: Hunt) -> None:
        """Take the place of the fast, deep and targeted attacks: search for breaks, which `hunt` verifies and keeps."""
        raise NotImplementedError


def spelled_number(value: float) -> str:
    """Write a number as a user would type it, in 255ths where that is exact and shorter."""
    if abs(value) < 1000 and len(repr(value)) > 10:
        levels = Fraction(value * 255).limit_denominator(100)
        if float(levels) / 255 == value:
            return f"{float(levels):g}/255"
    return str(value)
