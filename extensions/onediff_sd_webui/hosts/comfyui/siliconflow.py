"""The nodes that workflows saved with SiliconFlow's OneDiff name. Their inputs keep their names and their order."""

from typing import Any

import folder_paths
import nodes

from ...engines.registry import AUTO
from ...modes.registry import levels_in
from ...reporting import notify
from ..deep_cache import level_for
from . import companions, models
from .session import SESSION
from .wishes import Wish

MAX_LABEL_LENGTH = 255
SEARCH_ALIASES = ("speed up", "faster", "compile", "accelerate", "optimize", "performance")
# The button Measure sends it, so no saved workflow holds it. Each new value makes ComfyUI run the node again.
MEASURE = {"measure": ("STRING",)}
_NO_LABEL = "(any that fits)"
_BOOSTER = {"custom_booster": ("CUSTOM_BOOSTER",)}
IGNORED = {"tooltip": "Kept so that saved workflows load. It changes nothing."}
_INPLACE = {"inplace": ("BOOLEAN", {"default": True, "label_on": "yes", "label_off": "no", **IGNORED})}
_NOTE = {"docs_link": ("STRING", {"multiline": True, "default": "", **IGNORED})}
Inputs = dict[str, Any]


def _number(default: int, least: int, most: int, about: dict[str, str] = IGNORED) -> tuple[str, dict[str, Any]]:
    return "INT", {"default": default, "min": least, "max": most, **about}


def _wish(booster: Wish | None, node: str | None, measure: str = "") -> Wish:
    return (booster or Wish()).shown_on(node, measures=bool(measure))


class Node:
    CATEGORY, FUNCTION = "OneDiff/More", "run"
    RETURN_TYPES: tuple[str, ...] = ()
    DEPRECATED = True  # which keeps it out of the search
    can_measure = False

    @classmethod
    def inputs(cls) -> tuple[Inputs, Inputs]:
        """The required ones, and the optional ones."""
        raise NotImplementedError

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        required, optional = cls.inputs()
        hidden = {"node": "UNIQUE_ID", **(MEASURE if cls.can_measure else {})}
        return {"required": required, "optional": optional, "hidden": hidden}


class ModelSpeedup(Node):
    DESCRIPTION = "For workflows made with SiliconFlow's nodes. In a new one, use the node OneDiff."
    RETURN_TYPES, can_measure = ("MODEL",), True

    @classmethod
    def inputs(cls) -> tuple[Inputs, Inputs]:
        return {"model": ("MODEL",)}, {**_BOOSTER, **_INPLACE}

    def run(
        self, model: Any, custom_booster: Wish | None = None, node: str | None = None, measure: str = "", **_: Any
    ) -> tuple[Any]:
        return (models.sped_up(model, _wish(custom_booster, node, measure)),)


class VaeSpeedup(Node):
    DESCRIPTION = "Compiles the VAE to give the same picture faster. Put it between the loader and VAE Decode."
    SEARCH_ALIASES = SEARCH_ALIASES
    CATEGORY, RETURN_TYPES, can_measure = "OneDiff", ("VAE",), True
    DEPRECATED = False

    @classmethod
    def inputs(cls) -> tuple[Inputs, Inputs]:
        return {"vae": ("VAE",)}, {**_BOOSTER, **_INPLACE}

    def run(
        self, vae: Any, custom_booster: Wish | None = None, node: str | None = None, measure: str = "", **_: Any
    ) -> tuple[Any]:
        return (companions.sped_up_vae(vae, _wish(custom_booster, node, measure)),)


class ControlnetSpeedup(Node):
    RETURN_TYPES, DEPRECATED = ("CONTROL_NET",), False

    @classmethod
    def inputs(cls) -> tuple[Inputs, Inputs]:
        return {"control_net": ("CONTROL_NET",)}, {**_INPLACE, **_BOOSTER}

    def run(
        self, control_net: Any, custom_booster: Wish | None = None, node: str | None = None, **_: Any
    ) -> tuple[Any]:
        return (companions.sped_up_control(control_net, _wish(custom_booster, node)),)


class CheckpointLoader(Node):
    RETURN_TYPES = ("MODEL", "CLIP", "VAE")

    @classmethod
    def inputs(cls) -> tuple[Inputs, Inputs]:
        return {
            "ckpt_name": (folder_paths.get_filename_list("checkpoints"),),
            "vae_speedup": (["disable", "enable"],),
        }, _BOOSTER

    def run(self, ckpt_name: str, vae_speedup: str, custom_booster: Wish | None = None, node: str | None = None) -> Any:
        model, clip, vae = self.load(ckpt_name)
        if vae_speedup == "enable":
            vae = companions.sped_up_vae(vae, _wish(custom_booster, node))
        return models.sped_up(model, _wish(custom_booster, node)), clip, vae

    def load(self, ckpt_name: str) -> Any:
        return nodes.CheckpointLoaderSimple().load_checkpoint(ckpt_name)[:3]


class ControlNetLoader(Node):
    RETURN_TYPES = ("CONTROL_NET",)

    @classmethod
    def inputs(cls) -> tuple[Inputs, Inputs]:
        return {"control_net_name": (folder_paths.get_filename_list("controlnet"),)}, _BOOSTER

    def run(self, control_net_name: str, custom_booster: Wish | None = None, node: str | None = None) -> tuple[Any]:
        (control,) = nodes.ControlNetLoader().load_controlnet(control_net_name)
        return (companions.sped_up_control(control, _wish(custom_booster, node)),)


class _GraphSaver(Node):
    """Graphs are saved as they are made. This only labels those that ran last, so the name is never a path."""

    OUTPUT_NODE = True

    def label(self, wish: Wish | None, name: str, node: str | None) -> dict[str, Any]:
        if len(name) > MAX_LABEL_LENGTH:
            raise ValueError(f"filename_prefix must have at most {MAX_LABEL_LENGTH} characters")
        name = name.encode(errors="replace").decode()  # JSON can carry half a character, which no reply could
        keys = wish.keys if wish else set()
        for key in keys:
            SESSION.graphs.note_use(key, name)
        if not keys:
            text = "Nothing was saved, since nothing of this was compiled. Connect it after a OneDiff or Speedup node."
        elif any(name in entry.about.labels and entry.key in keys for entry in SESSION.graphs.store.entries()):
            text = f"Saved as {name!r}."
        elif name:
            text = "Nothing was saved, since OneDiff's cache folder does not hold these graphs. Run the sampler again."
        else:
            text = "Nothing was saved, since the name is empty."
        SESSION.display.show([] if node is None else [node], text)
        return {}


class ModelGraphSaver(_GraphSaver):
    @classmethod
    def inputs(cls) -> tuple[Inputs, Inputs]:
        return {"samples": ("LATENT",), "model": ("MODEL",), "filename_prefix": ("STRING", {"default": "unet"})}, {}

    def run(self, model: Any, filename_prefix: str, node: str | None = None, **_: Any) -> dict[str, Any]:
        return self.label(models.wish_of(model), filename_prefix, node)


class VaeGraphSaver(_GraphSaver):
    @classmethod
    def inputs(cls) -> tuple[Inputs, Inputs]:
        return {"images": ("IMAGE",), "vae": ("VAE",), "filename_prefix": ("STRING", {"default": "vae"})}, {}

    def run(self, vae: Any, filename_prefix: str, node: str | None = None, **_: Any) -> dict[str, Any]:
        return self.label(companions.wish_of(vae), filename_prefix, node)


class _GraphLoader(Node):
    """Graphs are found by what they compute, so no name can load a wrong one."""

    @classmethod
    def VALIDATE_INPUTS(cls, graph: Any) -> bool:
        return True

    @classmethod
    def labels(cls) -> list[str]:
        return [_NO_LABEL, *sorted({label for entry in SESSION.graphs.store.entries() for label in entry.about.labels})]

    @classmethod
    def IS_CHANGED(cls, graph: Any = None, **_: Any) -> bool:
        """So that its remark goes once the name has been saved."""
        return graph in cls.labels()

    def wish_for(self, name: Any, node: str | None) -> Wish:
        if name in self.labels():
            return Wish().shown_on(node)
        remark = f"no graphs were saved as {str(name)[:MAX_LABEL_LENGTH]!a}, so those that fit are found or built"
        notify(remark)
        return Wish().shown_on(node, remark)


class ModelGraphLoader(_GraphLoader):
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def inputs(cls) -> tuple[Inputs, Inputs]:
        return {"model": ("MODEL",), "graph": (cls.labels(),)}, {}

    def run(self, model: Any, graph: Any, node: str | None = None) -> tuple[Any]:
        return (models.sped_up(model, self.wish_for(graph, node)),)


class VaeGraphLoader(_GraphLoader):
    RETURN_TYPES = ("VAE",)

    @classmethod
    def inputs(cls) -> tuple[Inputs, Inputs]:
        return {"vae": ("VAE",), "graph": (cls.labels(),)}, {}

    def run(self, vae: Any, graph: Any, node: str | None = None) -> tuple[Any]:
        return (companions.sped_up_vae(vae, self.wish_for(graph, node)),)


class ModelBooster(Node):
    RETURN_TYPES = ("CUSTOM_BOOSTER",)

    @classmethod
    def inputs(cls) -> tuple[Inputs, Inputs]:
        kinds = {"quantization": "Quantization", "deepcache": "DeepCache", "torchcompile": "TorchCompile"}
        return {}, {f"{name}_booster": (f"{kind}Booster",) for name, kind in kinds.items()}

    def run(self, node: str | None = None, **boosters: Wish | None) -> tuple[Wish]:
        wishes = list(filter(None, boosters.values()))
        engine = next((each.engine for each in wishes if each.engine != AUTO), AUTO)
        return (Wish(engine, {name: level for each in wishes for name, level in each.modes.items()}),)


class DeepCacheBooster(Node):
    RETURN_TYPES = ("DeepCacheBooster",)

    @classmethod
    def inputs(cls) -> tuple[Inputs, Inputs]:
        interval = _number(
            3, 1, 1000, {"tooltip": "The step cache: 1 is off, 2 light, 3 and 4 balanced, more is strong."}
        )
        places = {"cache_layer_id": _number(0, 0, 12), "cache_block_id": _number(1, 0, 12)}
        return {
            "cache_interval": interval,
            **places,
            "start_step": _number(0, 0, 1000),
            "end_step": _number(1000, 0, 1000),
        }, {}

    def run(self, cache_interval: int, **_: Any) -> tuple[Wish]:
        return (Wish(modes=levels_in({"step_cache": level_for(cache_interval)})),)


class QuantizationBooster(Node):
    RETURN_TYPES = ("QuantizationBooster",)

    @classmethod
    def inputs(cls) -> tuple[Inputs, Inputs]:
        return {
            "quantized_conv_percentage": _number(100, 0, 100),
            "quantized_linear_percentage": _number(100, 0, 100, {"tooltip": "Anything above 0 turns int8 on."}),
            "conv_compute_density_threshold": _number(100, 0, 2000),
            "linear_compute_density_threshold": _number(300, 0, 2000),
        }, {}

    def run(self, quantized_linear_percentage: int, **_: Any) -> tuple[Wish]:
        return (Wish(modes={"int8": True} if quantized_linear_percentage else {}),)


class NexfortBooster(Node):
    RETURN_TYPES = ("TorchCompileBooster",)

    @classmethod
    def inputs(cls) -> tuple[Inputs, Inputs]:
        switches = {"fullgraph": ([False, True], IGNORED), "dynamic": ([True, False], IGNORED)}
        return {**switches, "mode": (["default"], IGNORED), **_NOTE}, {}

    @classmethod
    def VALIDATE_INPUTS(cls, dynamic: Any, mode: Any) -> bool:
        return True

    def run(self, disable: bool = False, **_: Any) -> tuple[Wish]:
        return (Wish(AUTO if disable else "inductor"),)


class TorchCompileBooster(NexfortBooster):
    @classmethod
    def inputs(cls) -> tuple[Inputs, Inputs]:
        switches = {"fullgraph": ([False, True], IGNORED), "dynamic": ([None, True, False], IGNORED)}
        compiler = {"backend": (["inductor"],), "mode": (["default"], IGNORED), "disable": ([False, True],)}
        return {**switches, **compiler, **_NOTE}, {}


NODES: dict[str, tuple[type, str]] = {
    "OneDiffCheckpointLoaderSimple": (CheckpointLoader, "Load Checkpoint (OneDiff)"),
    "OneDiffControlNetLoader": (ControlNetLoader, "Load ControlNet Model (OneDiff)"),
    "ModelSpeedup": (ModelSpeedup, "Model Speedup"),
    "VaeSpeedup": (VaeSpeedup, "VAE Speedup"),
    "ControlnetSpeedup": (ControlnetSpeedup, "ControlNet Speedup"),
    "ModelGraphSaver": (ModelGraphSaver, "Model Graph Saver"),
    "VaeGraphSaver": (VaeGraphSaver, "VAE Graph Saver"),
    "ModelGraphLoader": (ModelGraphLoader, "Model Graph Loader"),
    "VaeGraphLoader": (VaeGraphLoader, "VAE Graph Loader"),
    "OneDiffModelBooster": (ModelBooster, "Combine Boosters (OneDiff)"),
    "OneFlowDeepcacheBooster": (DeepCacheBooster, "Step Cache Booster (OneDiff)"),
    "OneDiffOnlineQuantizationBooster": (QuantizationBooster, "int8 Booster (OneDiff)"),
    "OneDiffNexfortBooster": (NexfortBooster, "Nexfort Booster (OneDiff)"),
    "OneDiffTorchCompileBooster": (TorchCompileBooster, "Torch Compile Booster (OneDiff)"),
}
