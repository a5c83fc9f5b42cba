from types import SimpleNamespace

import pytest

from ov_frontend.runtime.backend import device as device_module
from ov_frontend.runtime.backend.device import Device

DYNAMIC_QUANTIZATION = "NPU_COMPILER_DYNAMIC_QUANTIZATION"
MODE_PARAMETERS = "NPU_COMPILATION_MODE_PARAMS"


def resolve_on_fake_npu(monkeypatch, platform, writable_keys, config=None):
    values = {"DEVICE_ARCHITECTURE": platform, "NPU_MAX_TILES": 5}
    values["SUPPORTED_PROPERTIES"] = dict.fromkeys(values, "RO") | dict.fromkeys(writable_keys, "RW")
    monkeypatch.setattr(device_module, "get_core", lambda: SimpleNamespace(get_property=lambda _, key: values[key]))
    monkeypatch.setattr(device_module, "list_devices", lambda: {"NPU": "AI Boost"})
    return Device.for_inference("NPU", "auto", config=config).resolve_properties({})


@pytest.mark.parametrize(("platform", "expected_tiles"), [("3720", None), ("4000", "5"), ("5010", "5")])
def test_properties_depend_on_platform(monkeypatch, platform, expected_tiles):
    properties = resolve_on_fake_npu(monkeypatch, platform, [DYNAMIC_QUANTIZATION, MODE_PARAMETERS, "NPU_TILES"])
    assert properties[DYNAMIC_QUANTIZATION] == "YES"
    assert properties.get("NPU_TILES") == expected_tiles
    assert ("optimization-level=3" in properties[MODE_PARAMETERS].split()) == (platform == "4000")


def test_unsupported_properties_are_omitted_and_config_overrides(monkeypatch):
    assert resolve_on_fake_npu(monkeypatch, "4000", ["NPU_TILES"], {"NPU_TILES": 2}) == {"NPU_TILES": 2}
