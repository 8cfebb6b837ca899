"""Throughput, memory and quality of every recipe under each preset."""

from photos import photos
from training import command

PRESETS = ("baseline", "fast", "low_memory")
PHOTOS = "data=image_folder data.root={photos} data.size=64"
# For each recipe: what the table calls its workload, its overrides, and its optimizer steps.
WORKLOADS = {
    "convnet": ("digits", "", 220),
    "resnet": ("ResNet-18, photographs at 64 px", PHOTOS, 50),
    "image_classifier": ("pretrained ResNet-18, photographs at 64 px", PHOTOS, 50),
    "vit": ("digits", "", 66),
    "gpt": ("the Python reference", "data.val_bytes=20000", 50),
    "segmentation": ("U-Net, drawn shapes", "", 100),
    "text_classifier": (
        "pretrained MiniLM, generated reviews",
        "recipe.model=sentence-transformers/all-MiniLM-L6-v2",
        25,
    ),
    "causal_lm": ("DistilGPT2 by LoRA, numbers to spell", "recipe.model=distilbert/distilgpt2 recipe.lora_rank=8", 25),
}


def table(workloads=WORKLOADS):
    print("| Recipe | Workload | Preset | Samples/s | Peak MB | Quality |\n|---|---|---|---|---|---|")
    for recipe, (title, overrides, steps) in workloads.items():
        words = [word.format(photos=photos()) if "{" in word else word for word in overrides.split()]
        words += [f"preset={','.join(PRESETS)}", f"max_steps={steps}", "check=false", "save=none"]
        heading = f"`{recipe}` | {title}, {steps} steps"
        for preset, trial in zip(PRESETS, command("run", "-m", f"recipe={recipe}", *words)["trials"], strict=True):
            if trial["status"] != "ok":
                raise SystemExit(f"{recipe}, {preset}: {trial['status']}: {trial['reason']}")
            found, metric = trial["metrics"], trial["metric"]
            figures = f"{found['speed/samples_per_s']:,.1f} | {found['memory/peak_mb']:,.0f} | {found[metric]:.3f}"
            print(f"| {heading} | `{preset}` | {figures} {metric.removeprefix('val/')} |", flush=True)
            heading = "|"
