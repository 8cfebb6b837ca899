"""Make PyTorch training faster without making it worse."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainperf.analysis.comparison import Comparison
    from trainperf.analysis.diagnose import Diagnosis
    from trainperf.analysis.tuning import Tuning
    from trainperf.api import bench, compare, diagnose, run, tune
    from trainperf.errors import ConfigError, Unsupported
    from trainperf.integrations.lightning.attach import attach
    from trainperf.integrations.lightning.callback import ApplySettings
    from trainperf.integrations.lightning.checkpoints import export_weights
    from trainperf.integrations.lightning.trainer import Trainer
    from trainperf.measure.layout import describe_layout
    from trainperf.measure.meter import Meter
    from trainperf.records.trial import Result
    from trainperf.settings import Settings
    from trainperf.techniques.order import optimize

__version__ = "0.2.0"
__all__ = [
    "ApplySettings",
    "Comparison",
    "ConfigError",
    "Diagnosis",
    "Meter",
    "Result",
    "Settings",
    "Trainer",
    "Tuning",
    "Unsupported",
    "attach",
    "bench",
    "compare",
    "describe_layout",
    "diagnose",
    "export_weights",
    "optimize",
    "run",
    "tune",
]

# Loaded on first use, so that the command line does not wait for torch.
_HOMES = {
    "ApplySettings": "integrations.lightning.callback",
    "Comparison": "analysis.comparison",
    "ConfigError": "errors",
    "Diagnosis": "analysis.diagnose",
    "Meter": "measure.meter",
    "Result": "records.trial",
    "Settings": "settings",
    "Trainer": "integrations.lightning.trainer",
    "Tuning": "analysis.tuning",
    "Unsupported": "errors",
    "attach": "integrations.lightning.attach",
    "bench": "api",
    "compare": "api",
    "describe_layout": "measure.layout",
    "diagnose": "api",
    "export_weights": "integrations.lightning.checkpoints",
    "optimize": "techniques.order",
    "run": "api",
    "tune": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainperf' has no attribute {name!r}")
    return getattr(import_module(f"trainperf.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
