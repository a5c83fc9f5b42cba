import pytest

import ov_frontend as ovf
from ov_frontend.runtime.backend import device as device_module
from ov_frontend.runtime.backend.device import Device
from tests.support.tiny_models import write_tiny_model

LAPTOP_DEVICES = {
    "CPU": "Intel Core Ultra",
    "GPU.0": "Intel Graphics",
    "GPU.1": "Intel Arc",
    "GPU.2": "Other",
    "NPU": "AI Boost",
}


@pytest.mark.parametrize(
    ("requested", "expected_name", "is_static"),
    [
        ("npu", "NPU", True),
        ("GPU", "GPU", False),
        ("GPU.1", "GPU.1", False),
        ("AUTO", "GPU.1", False),
        ("AUTO:NPU, CPU", "NPU", True),
        ("AUTO:GPU.5,CPU", "CPU", False),
    ],
)
def test_device_name_is_resolved(monkeypatch, requested, expected_name, is_static):
    monkeypatch.setattr(device_module, "list_devices", lambda: LAPTOP_DEVICES)
    device = Device.for_inference(requested, "auto")
    assert (device.name, device.static) == (expected_name, is_static)


@pytest.mark.parametrize(
    ("available_devices", "requested", "hint"),
    [
        ({"CPU": ""}, "NPU", "NPU driver"),
        ({"CPU": ""}, "AUTO:GPU", "OpenCL driver"),
        (LAPTOP_DEVICES, "GPU.3", "numbered"),
    ],
)
def test_missing_device_does_not_fall_back_to_cpu(monkeypatch, available_devices, requested, hint):
    monkeypatch.setattr(device_module, "list_devices", lambda: available_devices)
    with pytest.raises(ovf.DeviceError, match=f"{hint}.*finds CPU"):
        ovf.load("never-read.gguf", device=requested)


def test_npu_rejects_exact_precision(monkeypatch):
    monkeypatch.setattr(device_module, "list_devices", lambda: LAPTOP_DEVICES)
    with pytest.raises(ovf.DeviceError, match="computes in f16"):
        Device.for_inference("NPU", "exact")


def test_device_receives_only_applicable_properties(tmp_path, caplog):
    path = write_tiny_model(tmp_path / "m.gguf")
    model = ovf.load(path, config={"NPU_TURBO": True, "INFERENCE_NUM_THREADS": 1})
    assert model.compiled.get_property("INFERENCE_NUM_THREADS") == 1
    assert "NPU_TURBO" in caplog.text
    with pytest.raises(ovf.DeviceError, match="NO_SUCH_KEY"):
        ovf.load(path, config={"NO_SUCH_KEY": 1})
