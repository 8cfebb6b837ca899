"""The output of `--cfg` and `--info`, with credentials hidden."""

from typing import Any

from omegaconf import DictConfig, OmegaConf

from trainperf._utils.yaml_file import leaves
from trainperf.config import resolve, schema, unused_keys
from trainperf.config.compose import Composer
from trainperf.config.overrides import first_of
from trainperf.errors import ConfigError, did_you_mean
from trainperf.tracking.secrets import hide, secrets_in

_CONFIG_HEADING = "Config\n******\n"


def config_yaml(composer: Composer, words: list[str], part: str, package: str | None, resolved: bool) -> str:
    """For a sweep, the config of its first trial."""
    overrides = [first_of(override) for override in composer.parse(words)]
    config = composer.compose(overrides)
    origins, job = composer.origins(config, overrides), resolve.unresolved_job(config)
    unused_keys.check_keys(job, origins, composer.command)
    secrets = secrets_in(dict(leaves(job)))
    resolve.begin_job(config, 0, False, composer.resolver_cache)
    if resolved:
        job = resolve.resolved_job(config, origins, composer.resolver_cache)
    job |= resolve.unset_settings(job)
    if composer.command:
        job["recipe"] = {key: job["recipe"].get(key) for key in schema.COMMAND_RECIPE_KEYS}
    if (composer.command or job["recipe"].get("name") == "custom") and "${data" not in str(job):
        del job["data"]
    content: Any = hide(job) if part != "hydra" else {}
    if part != "job":
        content = {"hydra": _hydra_part(config, resolved, secrets)} | content
    if package in (None, "_global_"):
        return _dump(content)
    for key in str(package).split("."):
        if not isinstance(content, dict) or key not in content:
            advice = did_you_mean(key, map(str, content)) if isinstance(content, dict) else ""
            raise ConfigError(f"Cannot show {package}: the config has no such key.{advice}")
        content = content[key]
    return f"# @package {package}\n{_dump(content)}" if isinstance(content, dict | list) else f"{content}\n"


def _hydra_part(config: DictConfig, resolved: bool, secrets: list[str]) -> Any:
    content = resolve.resolved_hydra(config) if resolved else resolve.to_plain(config.hydra)
    del content["help"], content["hydra_help"]
    # These repeat the command line, where a credential is not under a key of its own.
    for text in content["overrides"]["task"]:
        key, _, value = text.partition("=")
        if hide({key: value}) != {key: value}:
            secrets = [*secrets, text]
    return hide(content, sorted(secrets, key=len, reverse=True))


def info(composer: Composer, words: list[str], topic: str) -> str:
    config = config_yaml(composer, words, "job", None, resolved=False)
    text = composer.hydra.info(topic, [first_of(override) for override in composer.parse(words)])
    before, heading, _ = text.partition(_CONFIG_HEADING)
    return before + heading + (config if heading else "")


def _dump(content: Any) -> str:
    return OmegaConf.to_yaml(OmegaConf.create(content))
