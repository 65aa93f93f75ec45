"""How each of a model's weights is a matrix, if it is one."""

import gc
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import keras
from keras import ops

from keras_demon.tensors import Shape, Tensor, Variable, path_of

# Rank does not tell: attention's biases have rank 2, and a norm's scale may have any.
_NO_LINEAR_MAP = re.compile("bias|gamma|beta|alpha|scale|embedding|position|token", re.IGNORECASE)
_DEPTHWISE = (keras.layers.DepthwiseConv1D, keras.layers.DepthwiseConv2D)


class View(NamedTuple):
    """A weight's axes in the order (groups, inputs, outputs), merged into `shape`."""

    weight_shape: Shape
    order: tuple[int, ...]
    shape: Shape  # (fan_in, fan_out), after the number of groups if there are several.

    def of(self, x: Tensor) -> Tensor:
        """`x` is shaped like the weight, or like a stack of them."""
        if self.shape == self.weight_shape and self._is_in_order:
            return x
        stack = tuple(x.shape)[: len(x.shape) - len(self.order)]
        return ops.reshape(self._permute(x, self.order), stack + self.shape)

    def back(self, x: Tensor) -> Tensor:
        if self.shape == self.weight_shape and self._is_in_order:
            return x
        stack = tuple(x.shape)[: len(x.shape) - len(self.shape)]
        x = ops.reshape(x, stack + tuple(self.weight_shape[axis] for axis in self.order))
        return self._permute(x, [self.order.index(axis) for axis in range(len(self.order))])

    @property
    def _is_in_order(self) -> bool:
        return list(self.order) == sorted(self.order)

    def _permute(self, x: Tensor, order: Sequence[int]) -> Tensor:
        if self._is_in_order:
            return x
        start = len(x.shape) - len(order)
        return ops.transpose(x, [*range(start), *(start + axis for axis in order)])


def views_of(
    weights: Sequence[Variable], chosen: Mapping[str, int], with_output_layer: bool
) -> list[View | None]:
    """`chosen` gives, by a pattern in a path, the number of leading axes that are inputs."""
    layers = _layers_by_kernel() if any(len(weight.shape) > 2 for weight in weights) else {}
    views = [_view(weight, layers.get(id(weight))) for weight in weights]
    kernels = [i for i, weight in enumerate(weights) if _name(weight) == "kernel"]
    if kernels and not with_output_layer:
        views[kernels[-1]] = None
    for pattern, inputs in reversed(list(chosen.items())):
        matches = [i for i, weight in enumerate(weights) if re.search(pattern, path_of(weight))]
        if not matches:
            raise ValueError(
                f"The pattern {pattern!r} in `matrices` is in no trainable weight's path. "
                f"The first paths are {[path_of(weight) for weight in weights[:5]]}."
            )
        for index in matches:
            views[index] = _split(tuple(weights[index].shape), inputs)
    return views


def transposed(x: Tensor) -> Tensor:
    return x.mT if hasattr(x, "mT") else ops.swapaxes(x, -1, -2)  # The first is quicker on torch.


def _name(weight: Variable) -> str:
    return weight.name.rpartition("/")[2].partition(":")[0]


def _view(weight: Variable, layer: keras.Layer | None) -> View | None:
    shape = tuple(weight.shape)
    if _NO_LINEAR_MAP.search(_name(weight)):
        return None
    if isinstance(layer, keras.layers.EinsumDense):
        given, kernel, result = re.split(",|->", layer.equation)
        inputs = [axis for axis, letter in enumerate(kernel) if letter not in result]
        groups = [
            axis for axis, letter in enumerate(kernel) if letter in given and letter in result
        ]
        return _merge(shape, groups, inputs)
    is_depthwise = isinstance(layer, _DEPTHWISE) or _name(weight) == "depthwise_kernel"
    return _split(shape, len(shape) - 1 - is_depthwise)


def _split(shape: Shape, inputs: int) -> View | None:
    return _merge(shape, [], list(range(len(shape)))[:inputs])


def _merge(shape: Shape, groups: list[int], inputs: list[int]) -> View | None:
    outputs = [axis for axis in range(len(shape)) if axis not in groups + inputs]
    count, *sides = (math.prod(shape[axis] for axis in x) for x in (groups, inputs, outputs))
    if min(sides) < 2:
        return None
    return View(shape, (*groups, *inputs, *outputs), (count,) * (count > 1) + tuple(sides))


def _layers_by_kernel() -> dict[int, keras.Layer]:
    """Keras gives an optimizer bare variables, in `fit` and in a custom loop alike, and a variable
    does not know its layer. So these few kinds of layer are looked up among the live objects."""
    kinds = [keras.layers.EinsumDense, *_DEPTHWISE]
    for kind in kinds:
        kinds += kind.__subclasses__()
    wanted = set(map(id, kinds))
    layers = (candidate for candidate in gc.get_objects() if id(type(candidate)) in wanted)
    return {id(w): x for x in layers if x.built for w in x.weights if _name(w) == "kernel"}
