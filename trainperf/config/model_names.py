"""Check `recipe.model` before any trial starts, without loading torch into this process."""

import contextlib
import functools
import subprocess
import sys
from importlib import metadata

from trainperf._utils.files import cache_home, read_json, write_json
from trainperf.errors import ConfigError, TrainperfError, did_you_mean

_LIST_MODELS = {"torchvision": "torchvision.models.list_models(torchvision.models)", "timm": "timm.list_models()"}
# The recipes whose `model` is one of these libraries'.
IMAGE_CLASSIFIERS = [f"trainperf.recipes.{name}:build" for name in ("convnet", "resnet", "vit")]


def check_model_name(name: str) -> None:
    if ":" in name:  # timm's `hf-hub:OWNER/NAME` and `local-dir:FOLDER`
        return
    if not model_names("torchvision"):  # the recipe says how to install it
        return
    if name in model_names("torchvision") or name.removeprefix("timm/").partition(".")[0] in model_names("timm"):
        return
    if model_names("timm"):
        problem = "neither torchvision nor timm has such a model."
    else:
        problem = "torchvision has no such model, and timm is not installed (the `timm` extra)."
    advice = did_you_mean(name, [*model_names("torchvision"), *model_names("timm")])
    raise ConfigError(f"recipe.model={name} is not valid: {problem}{advice}")


@functools.cache
def model_names(library: str) -> list[str]:
    """Importing the library takes seconds, so its answer is cached for each version."""
    try:
        file = cache_home() / "models" / f"{library}-{metadata.version(library)}.json"
    except metadata.PackageNotFoundError:
        return []
    if not (names := read_json(file)):
        script = f"import {library}; print(*{_LIST_MODELS[library]})"
        listed = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True)
        if listed.returncode:
            raise TrainperfError(f"Cannot import {library}: {listed.stderr.strip().rpartition(chr(10))[2]}")
        names = listed.stdout.split()
        with contextlib.suppress(TrainperfError):  # a cache that cannot be written only costs time
            write_json(file, names)
    return names
