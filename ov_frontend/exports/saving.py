"""Prepares a model for saving, so that its weights keep their element types when it is loaded."""

from functools import cache

import openvino as ov

from op_table.numerics import DECOMPRESSION_KEY
from ov_frontend.runtime.backend.device import get_core

_IR_WITH_DECOMPRESSION_ATTRIBUTE = b"""<net name="marked" version="11"><layers>
<layer id="0" name="x" type="Parameter" version="opset1"><data shape="" element_type="f16"/>
<rt_info><attribute name="decompression" version="0"/></rt_info><output><port id="0" precision="FP16"/></output></layer>
<layer id="1" name="y" type="Result" version="opset1"><input><port id="0"/></input></layer>
</layers><edges><edge from-layer="0" from-port="0" to-layer="1" to-port="0"/></edges></net>"""


def prepare_for_saving(model: ov.Model) -> ov.Model:
    """Replace the decompression markers in `model` with OpenVINO's attribute, and return `model`.

    Only that attribute is serialized. Without it, 16-bit weights would load as f32.
    """
    for node in model.get_ops():
        if DECOMPRESSION_KEY in node.get_rt_info():
            node.set_rt_info(_load_decompression_attribute(), DECOMPRESSION_KEY)
    return model


@cache
def _load_decompression_attribute() -> ov.OVAny:
    """Return OpenVINO's decompression attribute. The Python API cannot construct one, so it is read from an IR."""
    return get_core().read_model(_IR_WITH_DECOMPRESSION_ATTRIBUTE).get_parameters()[0].get_rt_info()[DECOMPRESSION_KEY]
