"""The sandbox from outside: choose its mechanism, and start commands in it."""

import contextlib
import getpass
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from trainperf._utils.files import cache_home, expanded
from trainperf.bootstrap import plan
from trainperf.errors import ConfigError
from trainperf.sandbox.layers import new_layer
from trainperf.sandbox.state import Sandbox, is_within

_MAIN = "import sys; sys.path.insert(0, sys.argv[1]); from trainperf.sandbox.launch import main; main(sys.argv[2:])"
# Put in front of a command, it starts that in the sandbox, under the same process id. It loads no site-packages.
LAUNCH = [sys.executable, "-I", "-S", "-c", _MAIN, str(Path(__file__).parents[2])]
_HUGGING_FACE_CACHES = ("hub", "datasets", "modules", "xet")
_CACHE_NAMES = re.compile(r"cache|huggingface|triton|extensions|(?<![a-z])(hf|hub|xet|nv|kernels)(?![a-z])")
# What a denied write looks like in an error, and the way out, for each mechanism.
_DENIALS = {
    "overlay": (
        ("Read-only file system", "Value too large for defined data type", "Permission denied"),
        "The sandbox may have denied that write. Try sandbox=landlock.",
    ),
    "landlock": (
        ("Permission denied", "Operation not permitted", "cannot be opened", "readonly database"),
        "The sandbox denies writes by programs and native code that it cannot divert. Run that step once without "
        "trainperf, or give sandbox=off to let the trials change your files.",
    ),
}


def create_sandbox(choice: str, folder: Path, trials: Path) -> Sandbox:
    """`choice` is the value of the `sandbox` key. Raises ConfigError if nothing can protect the user's files."""
    writable = [str(folder), *_caches()]
    problems = []
    for mechanism in ("overlay", "landlock") if choice == "auto" else (choice,):
        sandbox = Sandbox(mechanism, str(folder), str(trials), writable)
        if mechanism in ("python", "off"):
            return sandbox
        environment = environment_for(sandbox.with_layer(new_layer(folder)))
        done = subprocess.run(LAUNCH, env=environment, capture_output=True, text=True, errors="replace")
        if not done.returncode:
            return sandbox
        problems.append(f"{mechanism}: {''.join(done.stderr.strip().splitlines()[-1:]) or 'it was killed'}")
    raise ConfigError(
        f"No trial was run, because this machine cannot keep one from changing your files ({'; '.join(problems)}). "
        "To accept that risk, give sandbox=python, which diverts only what Python itself writes."
    )


def environment_for(sandbox: Sandbox) -> dict[str, str]:
    """For `LAUNCH`: this process's own, with the sandbox and the hook."""
    environment = plan.hooked_environment() | sandbox.environment()
    if sandbox.mechanism in ("landlock", "python"):  # compilers and other programs need a folder that they can write
        os.makedirs(temporary := f"{sandbox.folder}/tmp", exist_ok=True)
        environment |= {"TMPDIR": temporary, "TORCHINDUCTOR_CACHE_DIR": str(compile_cache())}
        for variable, folder in _build_folders().items():
            if not is_within(os.path.realpath(folder), sandbox.writable):
                environment[variable] = temporary
    return environment


def advice_on(sandbox: Sandbox, error: str) -> str:
    """A sentence to add to a trial's failure if the sandbox may have caused it, and else nothing."""
    if "No space left on device" in error and sandbox.mechanism != "off":
        return f" What a trial writes is kept in {os.path.dirname(sandbox.folder)}. If that is full, set TMPDIR."
    signs, advice = _DENIALS.get(sandbox.mechanism, ((), ""))
    return f" {advice}" if any(sign in error for sign in signs) else ""


def compile_cache() -> Path:
    """Where torch keeps its compiled kernels."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    return _folder("TORCHINDUCTOR_CACHE_DIR", Path(tempfile.gettempdir(), f"torchinductor_{user}"))


def _caches() -> Iterator[str]:
    """Downloads and compiled kernels are really written, so that the real run finds them too.

    Not all of ~/.cache: some projects keep their checkpoints there.
    """
    home = _folder("XDG_CACHE_HOME", "~/.cache")
    hugging_face, torch = _folder("HF_HOME", home / "huggingface"), _folder("TORCH_HOME", home / "torch")
    downloads = [_folder(f"HF_{name.upper()}_CACHE", hugging_face / name) for name in _HUGGING_FACE_CACHES]
    made = [cache_home(), compile_cache(), *filter(_is_named_as_cache, [torch / "hub", *downloads])]
    for folder in made:
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
    kernels = [_folder("CUDA_CACHE_PATH", "~/.nv"), home / "torch" / "kernels", *_build_folders().values()]
    for path in map(os.path.realpath, [*made, *filter(_is_named_as_cache, kernels)]):
        holds_more = any(is_within(os.path.realpath(other), path) for other in (".", expanded("~")))
        if os.path.isdir(path) and os.access(path, os.W_OK) and not holds_more:
            yield path


def _is_named_as_cache(folder: Path) -> bool:
    """With HF_DATASETS_CACHE=/scratch/me or HF_HOME=/data, the folder may well hold results or datasets too."""
    return bool(_CACHE_NAMES.search("/".join(folder.parts[-2:]).lower()))


def _build_folders() -> dict[str, Path]:
    """Where compilers write and native code loads what they wrote, each by the variable that moves it."""
    triton = _folder("TRITON_CACHE_DIR", _folder("TRITON_HOME", "~") / ".triton")
    extensions = _folder("TORCH_EXTENSIONS_DIR", _folder("XDG_CACHE_HOME", "~/.cache") / "torch_extensions")
    # torch.compile chooses a folder for Triton only if TRITON_CACHE_DIR is not set.
    moves_triton = "TRITON_CACHE_DIR" if os.environ.get("TRITON_CACHE_DIR") else "TRITON_HOME"
    return {moves_triton: triton, "TORCH_EXTENSIONS_DIR": extensions}


def _folder(variable: str, default: str | Path) -> Path:
    return expanded(os.environ.get(variable) or default)
