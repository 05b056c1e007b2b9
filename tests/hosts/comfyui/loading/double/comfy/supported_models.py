from torch import nn

from . import ops
from .ldm.small import Transformer


class _Flow:
    def calculate_input(self):
        pass

    timestep = calculate_denoised = calculate_input


class BaseModel(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.model_config, self.model_sampling, self.model_lowvram = config, _Flow(), False
        self.diffusion_model = Transformer(config.custom_operations or ops.disable_weight_init)

    def apply_model(self, x, t, c_crossattn, transformer_options):
        options = {**transformer_options, "prefetch_dynamic_vbars": self.current_patcher.is_dynamic()}
        return self.diffusion_model(x, t, context=c_crossattn, transformer_options=options)


class Small:
    def __init__(self, unet_config):
        self.custom_operations = None

    def set_inference_dtype(self, dtype, manual_cast_dtype):
        pass

    def get_model(self, state_dict):
        return BaseModel(self)
