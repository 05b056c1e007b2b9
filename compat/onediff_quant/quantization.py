"""The argument of `apply_online_quant`."""

import types
from typing import Any


class QuantizationConfig(types.SimpleNamespace):
    """Takes any setting. None has an effect, since the mode int8 chooses its layers itself."""

    @classmethod
    def from_settings(cls, **settings: Any) -> "QuantizationConfig":
        return cls(**settings)
