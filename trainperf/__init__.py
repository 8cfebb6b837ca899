"""Make PyTorch training faster without making it worse."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainperf.analysis.comparison import Comparison as Comparison
    from trainperf.analysis.diagnose import Diagnosis as Diagnosis
    from trainperf.analysis.tuning import Tuning as Tuning
    from trainperf.api import bench as bench
    from trainperf.api import compare as compare
    from trainperf.api import diagnose as diagnose
    from trainperf.api import run as run
    from trainperf.api import tune as tune
    from trainperf.errors import ConfigError as ConfigError
    from trainperf.errors import Unsupported as Unsupported
    from trainperf.integrations.lightning.attach import attach as attach
    from trainperf.integrations.lightning.callback import ApplySettings as ApplySettings
    from trainperf.integrations.lightning.checkpoints import export_weights as export_weights
    from trainperf.integrations.lightning.trainer import Trainer as Trainer
    from trainperf.integrations.torch.optimize import Meter as Meter
    from trainperf.integrations.torch.optimize import optimize as optimize
    from trainperf.measure.layout import describe_layout as describe_layout
    from trainperf.recipes.loading import load_recipe as load_recipe
    from trainperf.records.trial import Result as Result
    from trainperf.settings import Settings as Settings

__version__ = "0.2.0"

# Each public name is imported on first use, so that the command line does not wait for torch.
_MODULES = {
    "ApplySettings": "trainperf.integrations.lightning.callback",
    "Comparison": "trainperf.analysis.comparison",
    "ConfigError": "trainperf.errors",
    "Diagnosis": "trainperf.analysis.diagnose",
    "Meter": "trainperf.integrations.torch.optimize",
    "Result": "trainperf.records.trial",
    "Settings": "trainperf.settings",
    "Trainer": "trainperf.integrations.lightning.trainer",
    "Tuning": "trainperf.analysis.tuning",
    "Unsupported": "trainperf.errors",
    "attach": "trainperf.integrations.lightning.attach",
    "bench": "trainperf.api",
    "compare": "trainperf.api",
    "describe_layout": "trainperf.measure.layout",
    "diagnose": "trainperf.api",
    "export_weights": "trainperf.integrations.lightning.checkpoints",
    "load_recipe": "trainperf.recipes.loading",
    "optimize": "trainperf.integrations.torch.optimize",
    "run": "trainperf.api",
    "tune": "trainperf.api",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'trainperf' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
