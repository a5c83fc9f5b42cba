"""Writes IRs of the string ops that OpenVINO Tokenizers adds.

Creating those ops through OpenVINO needs the extension library, which is tied to one release. Writing XML does not.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

_ELEMENT_TYPES = {"bool": "boolean", "uint8": "u8", "int32": "i32", "int64": "i64", "float32": "f32"}


class LayerPort(NamedTuple):
    layer: int
    number: int


class StringIR:
    def __init__(self, name: str) -> None:
        self._net = ElementTree.Element("net", name=name, version="11")
        self._layers, self._edges = (ElementTree.SubElement(self._net, tag) for tag in ("layers", "edges"))
        self._weights = bytearray()

    def add_op(
        self, op_type: str, inputs: Sequence[Any], n_outputs: int = 1, opset: int = 0, **attributes: Any
    ) -> list[LayerPort]:
        """Add an op and return its output ports. An input that is not a `Port` becomes a constant.

        `opset` 0 selects an op of the extension.
        """
        sources = [value if isinstance(value, LayerPort) else self._add_constant(value) for value in inputs]
        index = len(self._layers)
        version = f"opset{opset}" if opset else "extension"
        layer = _add_element(self._layers, "layer", id=index, name=f"{op_type}_{index}", type=op_type, version=version)
        _add_element(layer, "data", **attributes)
        input_element = _add_element(layer, "input")
        output_element = _add_element(layer, "output")
        for number, source in enumerate(sources):
            _add_element(input_element, "port", id=number)
            endpoints = {"from-layer": source.layer, "from-port": source.number, "to-layer": index, "to-port": number}
            _add_element(self._edges, "edge", **endpoints)
        outputs = [LayerPort(index, len(sources) + number) for number in range(n_outputs)]
        for output in outputs:
            _add_element(
                output_element, "port", id=output.number, precision="UNSPECIFIED"
            )  # the op infers the element type
        return outputs

    def add_standard_op(self, op_type: str, *inputs: Any, opset: int = 1, **attributes: Any) -> LayerPort:
        """Add a standard OpenVINO op with one output, and return that port."""
        return self.add_op(op_type, inputs, 1, opset, **attributes)[0]

    def add_input(self, name: str, element_type: str, rank: int) -> LayerPort:
        return self._set_port_name(
            self.add_standard_op("Parameter", shape=",".join("?" * rank), element_type=element_type), name
        )

    def add_output(self, name: str, port: LayerPort) -> None:
        self.add_op("Result", [self._set_port_name(port, name)], 0, 1)

    def save_files(self, path: Path, rt_info: Mapping[str, Any]) -> None:
        rt_info_element = _add_element(self._net, "rt_info")
        for name, value in rt_info.items():
            _add_element(rt_info_element, name, value=value)
        ElementTree.ElementTree(self._net).write(path, "utf-8", xml_declaration=True)
        path.with_suffix(".bin").write_bytes(self._weights)

    def _set_port_name(self, port: LayerPort, name: str) -> LayerPort:
        self._layers[port.layer].findall(f"output/port[@id='{port.number}']")[0].set("names", name)
        return port

    def _add_constant(self, value: Any) -> LayerPort:
        """Add a constant. A string becomes its UTF-8 bytes, and Python integers become i32."""
        array = np.frombuffer(value.encode(), "u1") if isinstance(value, str) else value
        array = array if isinstance(array, np.ndarray | np.generic) else np.array(value, "i4")
        self._weights += bytes(-len(self._weights) % 8)
        location = {"offset": len(self._weights), "size": array.nbytes}
        self._weights += array.tobytes()
        shape = ",".join(map(str, array.shape))
        return self.add_standard_op("Const", element_type=_ELEMENT_TYPES[array.dtype.name], shape=shape, **location)


def pack_strings(texts: Iterable[bytes]) -> list[NDArray[Any]]:
    """Return `texts` in the layout of the string ops: begin offsets, end offsets and the concatenated bytes."""
    texts = list(texts)
    offsets = np.cumsum([0, *map(len, texts)], dtype="i4")
    return [offsets[:-1], offsets[1:], np.frombuffer(b"".join(texts), "u1")]


def _add_element(parent: ElementTree.Element, tag: str, **attributes: Any) -> ElementTree.Element:
    attribute_texts = {
        key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in attributes.items()
    }
    return ElementTree.SubElement(parent, tag, attribute_texts)
