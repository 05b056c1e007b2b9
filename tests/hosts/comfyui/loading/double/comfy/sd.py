def load_lora_for_models(model, clip, lora, strength_model, strength_clip):
    clone, layers = model.clone(), {key.partition(".lora_")[0] for key in lora}
    clone.patches = {x: (strength_model * lora[f"{x}.lora_up.weight"], lora[f"{x}.lora_down.weight"]) for x in layers}
    return clone, clip
