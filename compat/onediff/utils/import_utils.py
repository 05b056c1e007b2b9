"""Whether a script can import these packages. No backend here needs one of them."""

import functools
import importlib.util


def check_module_availability(module_name: str) -> bool:
    return importlib.util.find_spec(module_name) is not None


is_oneflow_available = functools.partial(check_module_availability, "oneflow")
is_nexfort_available = functools.partial(check_module_availability, "nexfort")
is_onediff_quant_available = functools.partial(check_module_availability, "onediff_quant")
