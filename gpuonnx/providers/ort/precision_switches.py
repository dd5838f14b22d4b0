"""How to make each execution provider compute float32 nodes in float32."""

from gpuonnx.providers.ort.device_selection import short_name

_SWITCHES = {
    "coreml": 'provider_options={"ModelFormat": "MLProgram", "MLComputeUnits": "CPUAndGPU"}',
    "cuda": 'provider_options={"use_tf32": 0}',
    "openvino": 'provider_options={"precision": "FP32"}',
    "qnn": 'provider_options={"enable_htp_fp16_precision": 0}',
    "tensorrt": 'NVIDIA_TF32_OVERRIDE=0 in the environment, and "trt_fp16_enable" and "use_tf32" off',
}


def full_precision_switch(provider: str) -> str:
    """Empty where none is known."""
    return _SWITCHES.get(short_name(provider), "")
