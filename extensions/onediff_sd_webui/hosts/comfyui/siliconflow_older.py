"""The nodes that SiliconFlow's older workflows name. Most are one of `siliconflow.py`'s with a booster built in."""

import importlib
from typing import Any

import folder_paths
import nodes

from .session import SESSION
from .siliconflow import IGNORED, CheckpointLoader, ControlnetSpeedup, DeepCacheBooster, Inputs, ModelSpeedup, Node
from .wishes import Wish

_SWITCH = ["enable", "disable"]
_STATIC = {"static_mode": (_SWITCH, IGNORED)}


class DeepCacheSpeedup(ModelSpeedup):
    @classmethod
    def inputs(cls) -> tuple[Inputs, Inputs]:
        return {"model": ("MODEL",), **_STATIC, **DeepCacheBooster.inputs()[0]}, {}

    def run(self, model: Any, cache_interval: int, **others: Any) -> tuple[Any]:  # type: ignore[override]
        return super().run(model, *DeepCacheBooster().run(cache_interval), **others)


class SVDSpeedup(ModelSpeedup):
    @classmethod
    def inputs(cls) -> tuple[Inputs, Inputs]:
        ignored = {"inplace": ([False, True], IGNORED), "cache_name": ("STRING", {"default": "svd", **IGNORED})}
        return {"model": ("MODEL",)}, {**ignored, "custom_booster": ("CUSTOM_BOOSTER",)}

    @classmethod
    def VALIDATE_INPUTS(cls, inplace: Any = False) -> bool:
        """Some workflows hold "enable" there."""
        return True


class BatchSizePatcher(ModelSpeedup):
    """Every batch size gets a graph anyway."""

    @classmethod
    def inputs(cls) -> tuple[Inputs, Inputs]:
        return {"model": ("MODEL",), "latent_image": ("LATENT", IGNORED)}, {}


class OlderControlNetSpeedup(ControlnetSpeedup):
    DEPRECATED = True

    @classmethod
    def inputs(cls) -> tuple[Inputs, Inputs]:
        return {"control_net": ("CONTROL_NET",), **_STATIC}, {}


class DeepCacheLoader(CheckpointLoader):
    @classmethod
    def inputs(cls) -> tuple[Inputs, Inputs]:
        return {**super().inputs()[0], **_STATIC, **DeepCacheBooster.inputs()[0]}, {}

    def run(  # type: ignore[override]
        self, ckpt_name: str, vae_speedup: str, cache_interval: int, node: str | None = None, **_: Any
    ) -> Any:
        return super().run(ckpt_name, vae_speedup, *DeepCacheBooster().run(cache_interval), node)


class Int8Loader(CheckpointLoader):
    @classmethod
    def inputs(cls) -> tuple[Inputs, Inputs]:
        return super().inputs()[0], {}

    def run(self, ckpt_name: str, vae_speedup: str, node: str | None = None, **_: Any) -> Any:  # type: ignore[override]
        return super().run(ckpt_name, vae_speedup, Wish(modes={"int8": True}), node)


class AdvancedInt8Loader(Int8Loader):
    @classmethod
    def inputs(cls) -> tuple[Inputs, Inputs]:
        checkpoint, ignored = (
            {"ckpt_name": (folder_paths.get_filename_list("checkpoints"),)},
            (["(none needed)"], IGNORED),
        )
        switches = {"compile": (_SWITCH, IGNORED), "vae_speedup": (_SWITCH[::-1],)}
        return {**checkpoint, "model_path": ignored, **switches}, {}

    @classmethod
    def VALIDATE_INPUTS(cls, model_path: Any) -> bool:
        return True


class VideoInt8Loader(AdvancedInt8Loader):
    RETURN_TYPES = ("MODEL", "CLIP_VISION", "VAE")

    def load(self, ckpt_name: str) -> Any:
        return (
            importlib.import_module("comfy_extras.nodes_video_model")
            .ImageOnlyCheckpointLoader()
            .load_checkpoint(ckpt_name)[:3]
        )


class PromptWithoutItsStyle(Node):
    RETURN_TYPES, RETURN_NAMES = ("CONDITIONING", "CONDITIONING"), ("positive", "negative")

    @classmethod
    def inputs(cls) -> tuple[Inputs, Inputs]:
        texts = dict.fromkeys(("text_positive", "text_negative"), ("STRING", {"multiline": True}))
        switches = dict.fromkeys(("log_prompt", "style_positive", "style_negative"), ("BOOLEAN", IGNORED))
        return {**texts, "style": (["(none)"], IGNORED), "clip": ("CLIP",)}, switches

    @classmethod
    def VALIDATE_INPUTS(cls, style: Any) -> bool:
        return True

    def run(self, text_positive: str, text_negative: str, clip: Any, node: str | None = None, **_: Any) -> Any:
        remark = "No style was added, since OneDiff has none of the original's. Write it into the prompt."
        SESSION.display.show([] if node is None else [node], remark)
        return tuple(nodes.CLIPTextEncode().encode(clip, text)[0] for text in (text_positive, text_negative))


class ImageDifference(Node):
    OUTPUT_NODE = True

    @classmethod
    def inputs(cls) -> tuple[Inputs, Inputs]:
        ignored = {
            "ssim_threshold": ("STRING", IGNORED),
            "raise_if_diff": (_SWITCH, IGNORED),
            "image_id": ("STRING", IGNORED),
        }
        return {"images1": ("IMAGE",), "images2": ("IMAGE",)}, ignored

    @classmethod
    def VALIDATE_INPUTS(cls, raise_if_diff: Any = None) -> bool:
        return True

    def run(self, images1: Any, images2: Any, node: str | None = None, **_: Any) -> Any:
        if images1.shape != images2.shape:
            raise ValueError("the two inputs must hold as many images, of the same size")
        difference = (images1.cpu() - images2.cpu()).abs()
        SESSION.display.show(
            [] if node is None else [node], f"Colours differ by {255 * difference.max():.0f} of 255 at most."
        )
        return nodes.PreviewImage().save_images(difference)


NODES: dict[str, tuple[type, str]] = {
    "ModuleDeepCacheSpeedup": (DeepCacheSpeedup, "Model Step Cache (OneDiff)"),
    "SVDSpeedup": (SVDSpeedup, "SVD Speedup"),
    "BatchSizePatcher": (BatchSizePatcher, "Batch Size Patcher"),
    "ControlNetSpeedup": (OlderControlNetSpeedup, "ControlNet Speedup (older)"),
    "OneDiffDeepCacheCheckpointLoaderSimple": (DeepCacheLoader, "Load Checkpoint with Step Cache (OneDiff)"),
    "OneDiffQuantCheckpointLoaderSimple": (Int8Loader, "Load Checkpoint with int8 (OneDiff)"),
    "OneDiffQuantCheckpointLoaderSimpleAdvanced": (AdvancedInt8Loader, "Load Checkpoint with int8, Advanced (OneDiff)"),
    "ImageOnlyOneDiffQuantCheckpointLoaderAdvanced": (VideoInt8Loader, "Load Video Checkpoint with int8 (OneDiff)"),
    "CLIPTextEncodePromptStyle": (PromptWithoutItsStyle, "Encode Both Prompts (OneDiff)"),
    "ShowImageDiff": (ImageDifference, "Show the Difference (OneDiff)"),
}
