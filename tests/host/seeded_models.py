"""Writes small seeded checkpoints and LoRAs into a WebUI's data folder. Runs under that WebUI's own Python."""

import gzip
import json
import sys
from pathlib import Path

import open_clip
import torch
import transformers
from omegaconf import OmegaConf
from safetensors.torch import save_file

CLIP_WIDTH = 64
OPEN_CLIP = {"arch": "ViT-S-32-alt", "version": None, "layer": "penultimate", "device": "cpu"}
OPEN_CLIP_WIDTH = 256


def write_clip(folder):
    """A two-layer text encoder with CLIP's real vocabulary, which the open_clip package carries."""
    folder.mkdir(parents=True)
    vocabulary = {
        token.replace("<start_of_text>", "<|startoftext|>").replace("<end_of_text>", "<|endoftext|>"): number
        for token, number in open_clip.tokenizer.SimpleTokenizer().encoder.items()
    }
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_bytes(gzip.decompress(Path(open_clip.tokenizer.default_bpe()).read_bytes()))
    config = transformers.CLIPTextConfig(
        hidden_size=CLIP_WIDTH, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2
    )
    transformers.CLIPTextModel(config).save_pretrained(folder)


def shrunk(stock_config, family, clip):
    config = OmegaConf.load(stock_config)
    params = config.model.params
    params.first_stage_config.params.ddconfig.update(ch=32, ch_mult=[1, 1, 2, 2], num_res_blocks=1, attn_type="vanilla")
    unet = (params.network_config if family == "sdxl" else params.unet_config).params
    unet.update(model_channels=64, use_checkpoint=False)  # the narrowest at which Winograd is used
    if family == "sd1":
        unet.context_dim = CLIP_WIDTH
        params.cond_stage_config.params = {"version": str(clip), "device": "cpu"}
    elif family == "sd2":
        unet.update(context_dim=OPEN_CLIP_WIDTH, num_head_channels=32, use_fp16=False)
        params.cond_stage_config.params.update(OPEN_CLIP)
    else:
        unet.update(context_dim=CLIP_WIDTH + OPEN_CLIP_WIDTH, adm_in_channels=OPEN_CLIP_WIDTH + 1536)
        unet.update(num_head_channels=32, transformer_depth=[1, 1, 2], spatial_transformer_attn_type="softmax")
        first, second = (embedder.params for embedder in params.conditioner_config.params.emb_models[:2])
        first.update(version=str(clip), layer_idx=2, device="cpu")
        second.update(OPEN_CLIP)
    return config


def seeded_weights(model, seed):
    """No parameter is zero, or the UNet would output zeros. Each is exact in bf16, so converting loses nothing."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.dim() > 1:
                parameter.copy_(noise * parameter[0].numel() ** -0.5)
            else:
                parameter.copy_(noise * 0.1 + name.endswith("weight"))
            parameter.copy_(parameter.bfloat16().half())
    return {name: tensor.clone().contiguous() for name, tensor in model.state_dict().items()}


def lora_for(unet, seed):
    """Every linear layer and convolution in the blocks, so that derived weights go stale too."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, layer in unet.named_modules():
        if isinstance(layer, (torch.nn.Linear, torch.nn.Conv2d)) and "block" in name:
            key = "lora_unet_" + name.replace(".", "_")
            outputs, *inputs = layer.weight.shape
            down = torch.randn(4, *inputs, generator=generator) * layer.weight[0].numel() ** -0.5
            up = torch.randn(outputs, 4, *[1] * (len(inputs) - 1), generator=generator) * 0.1
            tensors.update({f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up})
    return tensors


def main(webui, data):
    ldm, sgm = webui / "repositories/stable-diffusion-stability-ai", webui / "repositories/generative-models"
    sys.path[:0] = [str(ldm), str(sgm)]
    from ldm.util import instantiate_from_config

    checkpoints, loras = data / "models/Stable-diffusion", data / "models/Lora"
    checkpoints.mkdir(parents=True)
    loras.mkdir(parents=True)
    write_clip(data / "clip")
    stock_configs = {
        "sd1": webui / "configs/v1-inference.yaml",
        "sd2": ldm / "configs/stable-diffusion/v2-inference-v.yaml",
        "sdxl": sgm / "configs/inference/sd_xl_base.yaml",
    }
    for family, stock_config in stock_configs.items():
        config = shrunk(stock_config, family, data / "clip")
        model = instantiate_from_config(config.model)
        OmegaConf.save(config, checkpoints / f"{family}.yaml")
        save_file(seeded_weights(model, 1), checkpoints / f"{family}.safetensors")
        for seed, name in enumerate("AB"):
            save_file(lora_for(model.model.diffusion_model, seed), loras / f"{family}-{name}.safetensors")
        if family == "sd1":
            # The WebUI loads into the same UNet only when two checkpoints share one config file, and only files of
            # one stem can. It tells the two formats apart by their ending, so this one must be in torch's own.
            torch.save({"state_dict": seeded_weights(model, 2)}, checkpoints / "sd1.ckpt")
            OmegaConf.save(config, checkpoints / "other-sd1.yaml")
            save_file(seeded_weights(model, 3), checkpoints / "other-sd1.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
