"""Only `quantization.QuantizationConfig` is here. This package is independent of SiliconFlow."""
