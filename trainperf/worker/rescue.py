"""Let a script construct its Trainer although it asks for GPUs that are not here, so that settings can move it."""

from typing import TYPE_CHECKING, Any

from trainperf.errors import Unsupported
from trainperf.hook.imports import around

if TYPE_CHECKING:
    from trainperf.settings import Settings

_REFUSAL = "trainperf_refusal"


def rescue_construction(package: Any) -> None:
    """Such a Trainer gets as many CPU ranks as it asked for GPUs, which keeps the project's global batch."""

    @around(package.Trainer, "__init__")
    def construct(original: Any, trainer: Any, *args: Any, **arguments: Any) -> None:
        try:
            original(trainer, *args, **arguments)
        except (package.utilities.exceptions.MisconfigurationException, TypeError) as refusal:
            on_cpu = {"accelerator": "cpu", "devices": _count(arguments.get("devices", "auto"))}
            try:
                original(trainer, *args, **arguments | on_cpu)
            except Exception:  # the devices were not the trouble
                raise refusal from None
            asked = ", ".join(f"{key}={arguments[key]!r}" for key in on_cpu if key in arguments)
            setattr(trainer, _REFUSAL, asked)


def _count(devices: Any) -> int:
    if isinstance(devices, str) and "," in devices:
        return len([index for index in devices.split(",") if index.strip()])
    if isinstance(devices, int | str):
        return max(1, int(devices)) if str(devices).isdigit() else 1
    return len(devices) if hasattr(devices, "__len__") else 1


def missing_devices(trainer: Any) -> str | None:
    """The arguments that Lightning refused, if the trainer was rescued."""
    return getattr(trainer, _REFUSAL, None)


def settings_for(trainer: Any, settings: "Settings") -> "Settings":
    """A rescued trainer must not stay on the CPU unless the settings say so."""
    if not (asked := missing_devices(trainer)) or settings.accelerator != "auto":
        return settings
    if "accelerator" not in settings.given() and "devices" not in settings.given():
        raise Unsupported(
            f"The command's Trainer asks for {asked}, which this machine lacks. Try accelerator=cpu, or devices=1."
        )
    import torch

    stays_on_cpu = "accelerator" in settings.given() and not torch.cuda.device_count()
    return settings if stays_on_cpu else settings.with_changes(accelerator="gpu")
