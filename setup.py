"""The requirements, fitted to the environment so that installing replaces no working torch, Lightning or NumPy 1."""

import subprocess
import sys

# torch and Lightning have no bounds here, since pip would enforce them by replacing what the user trains with.
# trainperf/_utils/versions.py checks them at run time.
REQUIREMENTS = [
    "cloudpickle",
    "filelock",
    "fsspec",
    "hydra-core>=1.3.2,<1.4",  # the command hooks into its composer
    "jinja2",
    "lightning",
    "matplotlib",
    "mlflow>=3.10",
    "numpy",
    "nvidia-ml-py",
    "omegaconf",
    "pillow",
    "platformdirs",
    "psutil",
    "pytorch-lightning",
    "pyyaml",
    "requests",
    "rich",
    "scikit-learn",
    "scipy",
    "simplejpeg",
    "sqlalchemy",
    "torch",
    "torchmetrics",
    "torchvision",
]


def installed(name: str) -> str:
    """Its version, or nothing. With -E, Python sees the environment that pip hides from a build."""
    script = f"from importlib.metadata import version; print(version({name!r}))"
    return subprocess.run([sys.executable, "-E", "-c", script], capture_output=True, text=True).stdout.strip()


def fitted_requirements() -> list[str]:
    requirements = list(REQUIREMENTS)
    if installed("torch") and not installed("torchvision"):
        requirements.remove("torchvision")  # pip would take the newest, and with it the one torch that it allows
    if installed("numpy").startswith("1."):
        requirements.append("numpy<2")  # or the newest pandas would bring NumPy 2, which older packages cannot load
    return requirements


if __name__ == "__main__":
    from setuptools import setup

    setup(install_requires=fitted_requirements())
