"""What Hydra's `--cfg` and `--info` show, less credentials."""

from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainperf._utils.yaml_file import leaves
from trainperf.config import resolving, schema
from trainperf.config.compose import Composer
from trainperf.config.overrides import first_of
from trainperf.errors import ConfigError, did_you_mean
from trainperf.settings import DEFAULTS
from trainperf.tracking.secrets import hide, secrets_in

_CONFIG_HEADING = "Config\n******\n"


def as_yaml(composer: Composer, arguments: list[str], part: str, package: str | None, resolve: bool) -> str:
    """Of a sweep, the first trial."""
    overrides = [first_of(override) for override in composer.parse(arguments)]
    config = composer.compose(overrides)
    origins, job = composer.origins(config, overrides), resolving.unresolved(config)
    resolving.check_keys(job, origins, composer.command)
    secrets = secrets_in(dict(leaves(job)))
    resolving.begin_job(config, 0, False, composer.resolver_cache)
    if resolve:
        job = resolving.resolved(config, origins, composer.resolver_cache)
    job |= {key: DEFAULTS[key] for key in resolving.absent_settings(job)}
    if composer.command:
        job["recipe"] = {key: job["recipe"].get(key) for key in schema.FOR_COMMANDS}
    if (composer.command or job["recipe"].get("name") == "custom") and "${data" not in str(job):
        del job["data"]
    content: Any = hide(job) if part != "hydra" else {}
    if part != "job":
        content = {"hydra": _hydras_part(config, resolve, secrets)} | content
    if package in (None, "_global_"):
        return _dump(content)
    for key in str(package).split("."):
        if not isinstance(content, dict) or key not in content:
            advice = did_you_mean(key, map(str, content)) if isinstance(content, dict) else ""
            raise ConfigError(f"Cannot show {package}: the config has no such key.{advice}")
        content = content[key]
    return f"# @package {package}\n{_dump(content)}" if isinstance(content, dict | list) else f"{content}\n"


def _hydras_part(config: DictConfig, resolve: bool, secrets: list[str]) -> Any:
    try:
        content: Any = OmegaConf.to_container(config.hydra, resolve=resolve, enum_to_str=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"Cannot resolve {error.full_key}: {str(error).splitlines()[0]}") from None
    del content["help"], content["hydra_help"]
    # These repeat the command line, where a credential is not under a key of its own.
    for text in content["overrides"]["task"]:
        key, _, value = text.partition("=")
        if hide({key: value}) != {key: value}:
            secrets = [*secrets, text]
    return hide(content, sorted(secrets, key=len, reverse=True))


def info(composer: Composer, arguments: list[str], topic: str) -> str:
    config = as_yaml(composer, arguments, "job", None, resolve=False)
    text = composer.hydra.info(topic, [first_of(override) for override in composer.parse(arguments)])
    before, heading, _ = text.partition(_CONFIG_HEADING)
    return before + heading + (config if heading else "")


def _dump(content: Any) -> str:
    return OmegaConf.to_yaml(OmegaConf.create(content))
