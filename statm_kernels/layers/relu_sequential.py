"""A ReLU after a layer, fused with it while the layer is unmodified.

The ReLU is never part of the layer, where an adapter that wraps the layer would be added after it.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import overload

from torch import Tensor, nn

from statm_kernels.runtime.compat import submodules
from statm_kernels.runtime.unmodified import is_unmodified


def then_relu(layer: nn.Module, x: Tensor) -> Tensor:
    """`layer(x).relu()`. A class that can fuse the two defines `forward_relu`; its subclasses do not inherit that."""
    kind = type(layer)
    if "forward_relu" in kind.__dict__ and is_unmodified(layer, kind):
        return kind.__dict__["forward_relu"](layer, x)
    # A hook may hold on to the output, so only an unmodified layer's is overwritten.
    return layer(x).relu_() if is_unmodified(layer, nn.Conv2d) else layer(x).relu()


class ReLUSequential(nn.Sequential):
    """Layers in a row, some followed by a ReLU. The ReLUs take no index, so state dicts number the layers alone.

    Args:
        layers: as for `nn.Sequential`.
        relu_after: the indices of the layers that a ReLU follows.
    """

    def __init__(self, *layers: nn.Module, relu_after: Iterable[int]) -> None:
        super().__init__(*layers)
        self.relu_after = {str(index) for index in relu_after}  # the layers' names, which a slice keeps

    def forward(self, x: Tensor) -> Tensor:
        for name, layer in zip(submodules(self), self, strict=True):
            x = then_relu(layer, x) if name in self.relu_after else layer(x)
        return x

    @overload
    def __getitem__(self, index: slice) -> "ReLUSequential": ...

    @overload
    def __getitem__(self, index: int) -> nn.Module: ...

    def __getitem__(self, index: int | slice) -> nn.Module:
        if not isinstance(index, slice):
            return super().__getitem__(index)
        part = ReLUSequential(relu_after=())
        for name, layer in list(submodules(self).items())[index]:
            part.add_module(name, layer)
        part.relu_after = self.relu_after & set(submodules(part))
        return part

    def __delitem__(self, index: int | slice) -> None:
        with self._renumbering():
            super().__delitem__(index)

    def insert(self, index: int, module: nn.Module) -> "ReLUSequential":
        with self._renumbering():
            return super().insert(index, module)

    def extra_repr(self) -> str:
        return f"relu_after={sorted(map(int, self.relu_after))}"

    @contextmanager
    def _renumbering(self) -> Iterator[None]:
        """Keeps each ReLU with its layer."""
        before_relu = [submodules(self)[name] for name in self.relu_after]
        yield
        self.relu_after = {name for name, layer in submodules(self).items() if layer in before_relu}
