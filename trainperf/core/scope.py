"""Which of the settings each run of a script gets. A trial tries the first `fit` and nothing else.

    Run                          Settings given by name       Settings from a file that `tune` wrote
    The first fit                all                          all
    A later fit                  all                          all for the same model, otherwise none
    An evaluation before a fit   all                          none
    An evaluation after a fit    not precision or layout      none

The settings that choose the hardware belong to the Trainer, and reach every run. See `uses_added_ranks` for the rest.
In a script's own loop, `integrations/torch/passes.py` tells an evaluation from the validation within a training.
"""

from dataclasses import dataclass, field

from torch import nn

from trainperf._utils.fingerprint import digest
from trainperf.records.rules import is_sharded
from trainperf.settings import Settings

RANK_KEYS = ("devices", "num_nodes", "strategy", "tensor_parallel")
_HARDWARE_KEYS = ("accelerator", *RANK_KEYS)
# They change the dtype or the strides of what a step returns to the script.
_VISIBLE_KEYS = ("precision", "channels_last")


@dataclass
class Scope:
    """The runs so far: of one Trainer under `attach`, and of the whole process under `exec`."""

    has_evaluated: bool = False
    # The first model that was trained, before and after its fit: `setup` and lazy layers add parameters.
    first_model: set[str] = field(default_factory=set)

    @property
    def has_fit(self) -> bool:
        return bool(self.first_model)

    def left_out(self, settings: Settings, model: nn.Module, is_training: bool) -> dict[str, str]:
        """The given keys that this run does not get, each with the reason."""
        tuned = [key for key in settings.tuned.keys if key not in _HARDWARE_KEYS] if settings.tuned else []
        reasons: dict[str, str] = {}
        if not is_training:
            reasons = dict.fromkeys(tuned, "it was tuned for training; give it by name to evaluate with it")
            if self.has_fit:
                reasons |= dict.fromkeys(_VISIBLE_KEYS, "what follows a fit runs as the script wrote it")
        elif not self.is_first_model(model):
            reasons = dict.fromkeys(tuned, "it was tuned for the first fit, and this one trains another model")
        return {key: reasons[key] for key in settings.given() if key in reasons}

    def uses_added_ranks(self, settings: Settings, stage: str) -> bool:
        """Whether a script for one device runs this `fit`, `validate`, `test` or `predict` on the settings' ranks.

        A sharded model may not fit on one device. Otherwise each rank would only repeat the whole evaluation.
        """
        return stage == "fit" or is_sharded(settings)

    def is_first_model(self, model: nn.Module) -> bool:
        return not self.has_fit or _signature(model) in self.first_model

    def add_first_model(self, model: nn.Module) -> None:
        self.first_model.add(_signature(model))


def _signature(model: nn.Module) -> str:
    shapes = sorted(list(weight.shape) for weight in model.parameters() if not nn.parameter.is_lazy(weight))
    return digest([type(model).__name__.removeprefix("FSDP"), shapes])
