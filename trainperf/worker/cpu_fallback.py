"""Let a script construct its Trainer although it asks for GPUs that are not here, so that settings can move it."""

from typing import TYPE_CHECKING, Any

from trainperf._utils.patch import wrap
from trainperf.errors import Unsupported

if TYPE_CHECKING:
    from trainperf.settings import Settings

# An attribute of a Trainer that fell back to the CPU: the arguments that the script gave it.
_ASKED = "trainperf_asked"


def install_cpu_fallback(package: Any) -> None:
    """Such a Trainer gets as many CPU ranks as it asked for GPUs, which keeps the project's global batch."""

    @wrap(None, package.Trainer, "__init__")
    def construct(original: Any, trainer: Any, *args: Any, **arguments: Any) -> None:
        try:
            original(trainer, *args, **arguments)
        except (package.utilities.exceptions.MisconfigurationException, TypeError) as refusal:
            on_cpu = {"accelerator": "cpu", "devices": _count(arguments.get("devices", "auto"))}
            try:
                original(trainer, *args, **arguments | on_cpu)
            except Exception:  # so the devices were not the cause
                raise refusal from None
            setattr(trainer, _ASKED, {key: str(arguments[key]) for key in (*on_cpu, "precision") if key in arguments})


def _count(devices: Any) -> int:
    if isinstance(devices, str) and "," in devices:
        return len([index for index in devices.split(",") if index.strip()])
    if isinstance(devices, int | str):
        return max(1, int(devices)) if str(devices).isdigit() else 1
    return len(devices) if hasattr(devices, "__len__") else 1


def missing_devices(trainer: Any) -> str | None:
    """The arguments that Lightning refused, if the trainer fell back to the CPU."""
    asked = getattr(trainer, _ASKED, {})
    return " ".join(f"{key}={asked[key]}" for key in ("accelerator", "devices") if key in asked) or None


def settings_for(trainer: Any, settings: "Settings") -> "Settings":
    """A trainer that fell back to the CPU stays there only if the settings say so."""
    asked, given = missing_devices(trainer), settings.given()
    if not asked or settings.accelerator == "cpu":
        return settings
    if "accelerator" not in given and "devices" not in given:
        raise Unsupported(
            f"The command's Trainer asks for {asked}, which this machine lacks. Try accelerator=cpu, or devices=1."
        )
    import torch

    if settings.accelerator == "auto":
        if "accelerator" in given and not torch.cuda.device_count():
            return settings
        settings = settings.with_changes(accelerator="gpu")
    # On the CPU, Lightning has put bf16 in the place of fp16.
    if "precision" not in given and getattr(trainer, _ASKED).get("precision") in ("16", "16-mixed"):
        settings = settings.with_changes(precision="fp16")
    return settings
