"""What a TensorFlow graph computes, whatever its nodes and functions happen to be called."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tuning.loop import tensorflow_internals
from tuning.loop.digests import digest_text, digest_values

# Attributes that hold only names, or a number that rises with each trace.
_LABELS = frozenset(("_user_specified_name", "_gradient_op_type", "_class", "shared_name"))


class Graph:
    """A traced step, and the tensors that it returns.

    Attributes:
        digest: Of its operations and constants. None if it calls Python.
        draws: Some kernel keeps a random stream, which would run on from one model to the next.
    """

    def __init__(self, graph: Any, outputs: Any) -> None:
        self._graph = graph
        self.captures = list(graph.external_captures)
        definition = graph.as_graph_def()
        self._library = {each.signature.name: each for each in definition.library.function}
        self._functions: dict[str, str] = {}
        self.draws, self._calls_python = False, bool(graph.deferred_external_captures)
        results = tf.nest.flatten(outputs, expand_composites=True)
        names = [each.name for each in (*graph.internal_captures, *filter(tf.is_tensor, results))]
        description = [
            self._describe(definition.node, [], names),
            repr(tf.nest.map_structure(lambda x: None if tf.is_tensor(x) else x, outputs)),
            *map(self._describe_capture, self.captures),
        ]
        self.digest = None if self._calls_python else digest_text(repr(description))

    def values_outside(self, inside: Iterable[Any]) -> list[Any] | None:
        """What the resources hold that are none of these handles; None if one cannot be read."""
        known = set(map(id, inside))
        values = []
        for handle, placeholder in zip(self.captures, self._graph.internal_captures, strict=True):
            if handle.dtype == tf.resource and id(handle) not in known:
                values.append(_read(handle, placeholder))
        return None if any(value is None for value in values) else values

    def _describe_capture(self, tensor: Any) -> str:
        if tensor.dtype != tf.resource:
            return digest_values(tensor)
        return f"{tensorflow_internals.variable_spec(tensor)} {_as_if_local(tensor.device)}"

    def _describe(self, nodes: Any, arguments: list[str], results: list[str]) -> str:
        places = {name: i for i, name in enumerate([*arguments, *(node.name for node in nodes)])}

        def place(reference: str) -> tuple[bool, int, str]:
            name, _, output = reference.removeprefix("^").partition(":")
            return reference.startswith("^"), places[name], output

        parts = []
        for node in nodes:
            self._calls_python |= "PyFunc" in node.op
            self.draws |= "seed2" in node.attr and bool(node.attr["seed"].i or node.attr["seed2"].i)
            inputs = [place(each) for each in node.input if not each.startswith("^")]
            after = sorted(place(each) for each in node.input if each.startswith("^"))
            device = _as_if_local(node.device)
            parts.append((node.op, device, inputs, after, list(self._attributes(node))))
        return digest_text(repr([parts, list(map(place, results))]))

    def _attributes(self, node: Any) -> Iterator[tuple[str, Any]]:
        for name in sorted(node.attr.keys() - _LABELS):
            value = node.attr[name]
            if functions := [value.func] if value.HasField("func") else value.list.func:
                yield name, [self._function(each.name) for each in functions]
            else:
                yield name, digest_text(value.SerializeToString(deterministic=True))

    def _function(self, name: str) -> str:
        if name not in self._functions:
            function = self._library[name]
            arguments = [each.name for each in function.signature.input_arg]
            results = [function.ret[each.name] for each in function.signature.output_arg]
            self._functions[name] = self._describe(function.node_def, arguments, results)
        return self._functions[name]


def _as_if_local(device: str) -> str:
    """Each worker of a cluster has its own name for the same device."""
    return re.sub(r"/job:[^/]+/replica:\d+/task:\d+", "/job:localhost/replica:0/task:0", device)


def _read(handle: Any, placeholder: Any) -> Any:
    """A variable's value, or the keys and values of a lookup table, such as a vocabulary."""
    if spec := tensorflow_internals.variable_spec(handle):
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=spec.dtype).numpy()
    for reader in placeholder.consumers():
        if reader.type == "LookupTableFindV2":
            types = {"Tkeys": reader.get_attr("Tin"), "Tvalues": reader.get_attr("Tout")}
            keys, values = tf.raw_ops.LookupTableExportV2(table_handle=handle, **types)
            order = np.argsort(keys.numpy())
            return keys.numpy()[order], values.numpy()[order]
    return None
