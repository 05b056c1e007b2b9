"""What is to be measured. It imports no torch, so the command line can list the choices."""

import dataclasses

from ...engines import registry as engines
from ...engines.registry import EAGER, REPLAY
from ...modes import registry as modes

IMAGE, FLUX = "image", "flux"
PARTS_OF_WORK = {"sd15": ("sd15",), "sdxl": ("sdxl",), "vae": ("vae",), IMAGE: ("sd15", "vae"), FLUX: (FLUX,)}
DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}

COMPILE, FROZEN, TUNED, OPENVINO, ONNX_RUNTIME = "compile", "compile-frozen", "compile-tuned", "openvino", "onnxruntime"
ENGINES = tuple(engines.ENGINES)
INDUCTOR, UNBUILT = "inductor", "inductor-unbuilt"  # the second does not wait for its build
OPENVINO_INT8 = "openvino-int8"
EXPORTERS = {
    OPENVINO: "openvino",
    ONNX_RUNTIME: "onnxruntime",
    OPENVINO_INT8: "nncf",
}  # with the package that each needs
PEERS = (OPENVINO, ONNX_RUNTIME, COMPILE, FROZEN, TUNED)
MODES = {
    name.replace("_", "-") + ("" if mode.is_switch else f"-{level}"): (mode, level)
    for name, mode in modes.MODES.items()
    for level in mode.levels[1:]
}
BASELINES = (EAGER, REPLAY, "native")
CONTENDERS = (EAGER, *ENGINES, *PEERS, *MODES, OPENVINO_INT8)
ON_REQUEST = ("oneflow", TUNED)  # on a CPU, each would take longer than all the others together
_WEIGHTS_PER_FLUX_DEPTH = 623_000_000


@dataclasses.dataclass(frozen=True)
class RacePlan:
    work: str
    device: str
    dtype: str
    size: int
    rounds: int
    steps: int  # of an image
    checkpoint: str | None = None
    family: str = "sd15"  # of an image's UNet
    patience: float = 3600  # seconds for one contender's start
    swaps: bool = True
    restarts: bool = True
    narrow: bool = False
    against: str = EAGER
    depth: int = 19  # Flux's double blocks, each with two single ones

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.family, "vae") if self.work == IMAGE else PARTS_OF_WORK[self.work]

    @property
    def title(self) -> str:
        names = {"sd15": "SD1.5", "sdxl": "SDXL"}
        image, flux = f"{names[self.family]} image of {self.steps} steps", f"Flux step of {3 * self.depth} blocks"
        what = {"vae": "VAE decode", IMAGE: image, FLUX: flux}.get(self.work)
        return f"{what or names[self.work] + ' step of batch 2'}, {self.size}x{self.size}, {self.dtype}"


def usual_plan(work: str, device: str, family: str = "sd15") -> RacePlan:
    if device == "cpu":
        return RacePlan(work, device, "fp32", size=512, rounds=3, steps=4, family=family)
    is_xl = work == "sdxl" or (work == IMAGE and family == "sdxl")
    size, dtype = 1024 if is_xl or work == FLUX else 512, "bf16" if work == FLUX else "fp16"
    return RacePlan(work, device, dtype, size, 5 if work == IMAGE else 30, steps=20, family=family)


def depth_that_fits(memory_bytes: int, dtype: str) -> int:
    """In a quarter of the memory, since a peer holds two more copies of the weights while it exports them."""
    return max(1, min(19, memory_bytes // 4 // (_WEIGHTS_PER_FLUX_DEPTH * (4 if dtype == "fp32" else 2))))


def usual_contenders(device: str) -> list[str]:
    left_out = ON_REQUEST if device == "cpu" else (TUNED, *EXPORTERS)
    return [name for name in CONTENDERS if name not in (*left_out, *MODES, OPENVINO_INT8)]


def headline_contenders(device: str) -> list[str]:
    """What most users get, and the peer that is fastest there."""
    return ["native", REPLAY, OPENVINO if device == "cpu" else COMPILE]
