"""The properties that an NPU compiles with. They are those that OpenVINO's own LLM pipeline, NPUW, sends."""

_HIGH_PRECISION_NORMS = "compute-layers-with-higher-precision=Sqrt,Power,ReduceMean,Add_RMSNorm"
_PLATFORM_PARAMETERS = {"4000": " optimization-level=3", "6010": " performance-hint-override=latency"}
_PLATFORMS_WITH_ALL_TILES = ("4000", "5010", "5020")


def get_npu_properties(platform: str | None = None, max_tiles: int | None = None) -> dict[str, str]:
    """Return the properties for the NPU whose DEVICE_ARCHITECTURE is `platform`, and NPU_MAX_TILES is `max_tiles`.

    Without arguments, return those that apply to every NPU.
    """
    properties = {
        # Without it, the compiler decompresses a weight that is a model input in a separate, slow operation.
        "NPU_COMPILER_DYNAMIC_QUANTIZATION": "YES",
        "NPU_COMPILATION_MODE_PARAMS": _HIGH_PRECISION_NORMS + _PLATFORM_PARAMETERS.get(platform or "", ""),
    }
    if max_tiles and platform in _PLATFORMS_WITH_ALL_TILES:
        properties["NPU_TILES"] = str(max_tiles)
    return properties
