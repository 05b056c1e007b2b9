"""Stable Diffusion's parts at full size, and Flux at its full width, for the benchmark."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diffusers
import safetensors
import torch
from torch import Tensor, nn

SD15, SDXL, VAE, FLUX = "sd15", "sdxl", "vae", "flux"
_FLUX_TEXT = (512, 4096)
_TEXT_WIDTHS = {SD15: 768, SDXL: 2048}
_CONFIGS: dict[str, dict[str, Any]] = {
    SD15: {"sample_size": 64, "cross_attention_dim": 768},
    SDXL: {
        "sample_size": 128,
        "block_out_channels": (320, 640, 1280),
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        "transformer_layers_per_block": (1, 2, 10),
        "attention_head_dim": (5, 10, 20),
        "cross_attention_dim": 2048,
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    },
    FLUX: {},
    VAE: {
        "block_out_channels": (128, 256, 512, 512),
        "down_block_types": ("DownEncoderBlock2D",) * 4,
        "up_block_types": ("UpDecoderBlock2D",) * 4,
        "layers_per_block": 2,
    },
}
# In the same layouts, for trying the benchmark itself in seconds.
_NARROW: dict[str, dict[str, Any]] = {
    SD15: {"block_out_channels": (32, 32, 64, 64), "layers_per_block": 1},
    SDXL: {"block_out_channels": (32, 32, 64), "attention_head_dim": 2, "transformer_layers_per_block": 1},
    VAE: {"block_out_channels": (32,) * 4, "layers_per_block": 1},
    FLUX: {"num_attention_heads": 1},
}
_ALIGNMENT = 64  # values
_FIRST_TEXT_PROJECTIONS = [
    f"model.diffusion_model.input_blocks.{n}.1.transformer_blocks.0.attn2.to_k.weight" for n in (1, 4)
]


class Part(nn.Module):
    """One model, taking and giving plain tensors, as exporters want."""

    def __init__(self, name: str, narrow: bool = False, depth: int = 19) -> None:
        """It has no weights until `map_weights`. `depth`: Flux's double blocks, each with two single ones."""
        super().__init__()
        self.name = name
        depths = {"num_layers": depth, "num_single_layers": 2 * depth} if name == FLUX else {}
        with torch.device("meta"):
            whole = _class_of(name)(**{**_CONFIGS[name], **depths, **(_NARROW[name] if narrow else {})})
        self.model = whole.decoder if name == VAE else whole
        self.eval().requires_grad_(False)

    def forward(self, latents: Tensor, *conditions: Tensor) -> Any:
        if self.name == VAE:
            return self.model(latents)
        timestep, text, *added = conditions
        if self.name == FLUX:
            return self.model(latents, text, added[0], timestep, *added[1:], return_dict=False)[0]
        added_conditions = dict(zip(("text_embeds", "time_ids"), added, strict=True)) if added else None
        return self.model(latents, timestep, text, added_cond_kwargs=added_conditions, return_dict=False)[0]

    def inputs(self, size: int, step: int) -> list[Tensor]:
        """As in sampling: new latents and a new timestep on each step, the same for cond and uncond, and one prompt."""
        latents = torch.randn(1, 4, size // 8, size // 8, generator=torch.Generator().manual_seed(step))
        if self.name == VAE:
            return [latents]
        prompt = torch.Generator().manual_seed(0)
        if self.name == FLUX:  # which has no uncond
            places = torch.cartesian_prod(*(torch.arange(float(side)) for side in (1, size // 16, size // 16)))
            tokens = torch.randn(1, len(places), 64, generator=torch.Generator().manual_seed(step))
            texts = torch.randn(1, *_FLUX_TEXT, generator=prompt), torch.randn(1, 768, generator=prompt)
            return [tokens, torch.tensor([1 - step % 50 / 50]), *texts, places, torch.zeros(_FLUX_TEXT[0], 3)]
        text = torch.randn(2, 77, _TEXT_WIDTHS[self.name], generator=prompt)
        common = [latents.repeat(2, 1, 1, 1), torch.full((2,), 999.0 - 19 * step % 999), text]
        sizes = torch.tensor([[size, size, 0.0, 0.0, size, size]] * 2)
        return [*common, torch.randn(2, 1280, generator=prompt), sizes] if self.name == SDXL else common

    def write_weights(self, file: Path, dtype: torch.dtype, device: torch.device, checkpoint: str | None) -> None:
        """Into a scratch file, which the contenders' processes map, and so hold in memory only once."""
        given = _read(self.name, checkpoint, dtype) if checkpoint else {}
        generator = torch.Generator(device).manual_seed(0)  # a CPU takes minutes to draw those of Flux
        with file.open("wb") as out:
            for name, shape, length in self._layout():
                bound = shape[1:].numel() ** -0.5 if len(shape) > 1 else 0.05
                centre = len(shape) == 1 and name.endswith("weight")
                values = given.pop(name) if checkpoint else torch.empty(shape, device=device)
                if not checkpoint:
                    values.uniform_(centre - bound, centre + bound, generator=generator)
                out.write(values.to(dtype).cpu().flatten().view(torch.uint8).numpy().data)
                out.write(bytes((length - shape.numel()) * dtype.itemsize))

    def map_weights(self, file: Path, dtype: torch.dtype, device: torch.device) -> None:
        """Writes to them stay in this process."""
        layout = list(self._layout())
        lengths = [length for _, _, length in layout]
        pieces = torch.from_file(str(file), shared=False, size=sum(lengths), dtype=dtype).split(lengths)
        weights = {
            # Each with a storage of its own, or exporters and compilers would take them all for one tensor.
            name: torch.from_numpy(piece[: shape.numel()].view(torch.uint8).numpy()).view(dtype).view(shape).to(device)
            for (name, shape, _), piece in zip(layout, pieces, strict=True)
        }
        self.model.load_state_dict(weights, assign=True)
        self.requires_grad_(False)

    def merge_a_lora(self) -> None:
        """In place, as the WebUI does, into every attention projection and 3x3 convolution."""
        generator = torch.Generator().manual_seed(1)
        for name, weight in self.model.named_parameters():
            if name.endswith("weight") and (".to_" in name or weight.shape[2:] == (3, 3)):
                up, down = (
                    torch.randn(side, 4, generator=generator).to(weight) for side in (len(weight), weight[0].numel())
                )
                weight += (up @ down.T).view_as(weight) * (0.03 * weight[0].numel() ** -0.5)

    def _layout(self) -> Iterator[tuple[str, torch.Size, int]]:
        for name, weight in self.model.state_dict().items():
            yield name, weight.shape, -(-weight.numel() // _ALIGNMENT) * _ALIGNMENT


def family_of(checkpoint: Path) -> str:
    """Raises ValueError, naming the cause, for any file but a whole SD1 or SDXL checkpoint."""
    if not checkpoint.is_file():
        raise ValueError(f"there is no file {checkpoint}")
    try:
        with safetensors.safe_open(str(checkpoint), "pt") as file:
            names = set(file.keys())
            widths = [file.get_slice(name).get_shape()[-1] for name in _FIRST_TEXT_PROJECTIONS if name in names]
            stem = "model.diffusion_model.input_blocks.0.0.weight"
            takes_latents_alone = stem in names and file.get_slice(stem).get_shape() == [320, 4, 3, 3]
    except (safetensors.SafetensorError, OSError) as error:
        raise ValueError(f"{checkpoint} is not a whole safetensors file ({error})") from None
    for family, width in _TEXT_WIDTHS.items():
        if width in widths and takes_latents_alone and "first_stage_model.decoder.conv_in.weight" in names:
            return family
    raise ValueError(f"{checkpoint} is not an SD1 or SDXL checkpoint with a VAE (a LoRA, or an inpainting model?)")


def _class_of(name: str) -> Any:
    return getattr(diffusers, {VAE: "AutoencoderKL", FLUX: "FluxTransformer2DModel"}.get(name, "UNet2DConditionModel"))


def _read(name: str, checkpoint: str, dtype: torch.dtype) -> dict[str, Tensor]:
    with tempfile.TemporaryDirectory() as config:  # or diffusers would download one
        with torch.device("meta"):
            _class_of(name)(**_CONFIGS[name]).save_config(config)
        whole = _class_of(name).from_single_file(checkpoint, config=config, torch_dtype=dtype, local_files_only=True)
    return dict((whole.decoder if name == VAE else whole).state_dict())
