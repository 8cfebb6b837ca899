"""How a Result is stored in an MLflow run's params and tags, and read back. Stored runs depend on these names."""

import json
import re
from typing import Any

from trainperf._utils.values import format_value
from trainperf.errors import ConfigError
from trainperf.records.applied import parse_applied
from trainperf.records.notes import kind_of
from trainperf.records.serialization import SCHEMA
from trainperf.records.trial import Result

FORMAT_TAG, TASK_TAG, INPUTS_TAG = "trainperf.format", "trainperf.task", "trainperf.inputs"
_SUMMARY_TAG, _NOTES_TAG = "trainperf.summary", "trainperf.notes"
# The fields of a Result that each have a tag of JSON.
_FIELD_TAGS = {"inputs": INPUTS_TAG, "equivalence": "trainperf.equivalence", "shapes": "trainperf.shapes"}
# What `compare` needs beyond those. It is in a tag so that `compare` need not download an artifact for every run.
_SUMMARY_FIELDS = ("metric", "goal", "curve", "logs_percent", "no_effect", "switched_off", "given", "seed_digest")
# MLflow's limits.
MAX_NAME, _MAX_PARAM, _MAX_TAG = 250, 6000, 8000
_MAX_CURVE_POINTS, _MAX_NOTES = 50, 50


def mlflow_name(name: str) -> str:
    """A name that MLflow accepts and that no other name turns into: `acc@1` must not become `acc1`."""
    name = re.sub(r"[^\w./: -]|(?<![^/])\.|^/|/$|(?<=/)/", lambda m: f"_x{ord(m[0]):02x}_", name.replace("@", "_at_"))
    return name[:MAX_NAME]


def valid_unicode(text: str) -> str:
    """A file name need not be valid Unicode, and no store accepts text that is not."""
    return text.encode(errors="backslashreplace").decode()


def as_params(config: dict[str, Any], prefix: str = "") -> dict[str, str]:
    return {mlflow_name(prefix + key): valid_unicode(format_value(value))[:_MAX_PARAM] for key, value in config.items()}


def as_tags(result: Result) -> dict[str, str]:
    """Plain tags for people to read, and JSON ones for `from_run`."""
    content = result.to_json()
    tags = {
        "status": result.status,
        "reason": result.reason,
        "notes": " ".join(result.notes),
        "no_effect": "; ".join(f"{key}: {why}" for key, why in result.no_effect.items()),
        "switched_off": "; ".join(f"{key}: {why}" for key, why in result.switched_off.items()),
        "equivalence": result.equivalence and result.equivalence.verdict,
        _NOTES_TAG: _notes_tag(result),
    }
    tags |= {f"version.{name}": version for name, version in result.versions.items()}
    encoded = {tag: json.dumps(content[name]) for name, tag in _FIELD_TAGS.items() if content[name]}
    tags |= {tag: text for tag, text in encoded.items() if len(text) <= _MAX_TAG} | summary_tag(result)
    return {key: valid_unicode(str(value))[:_MAX_TAG] for key, value in tags.items() if value}


def summary_tag(result: Result) -> dict[str, str]:
    stride = max(1, -(-len(result.curve) // _MAX_CURVE_POINTS))
    summary = {name: getattr(result, name) for name in _SUMMARY_FIELDS} | {"curve": result.curve[::-stride][::-1]}
    return {_SUMMARY_TAG: json.dumps(summary)[:_MAX_TAG]}


def _notes_tag(result: Result) -> str:
    """Each note's kind and text. The longest texts are cut to fit the tag; result.json has them whole."""
    notes = [[kind_of(note).value, str(note)] for note in result.notes[:_MAX_NOTES]]
    while len(text := json.dumps(notes)) > _MAX_TAG:
        longest = max(notes, key=lambda note: len(note[1]))
        longest[1] = longest[1][: len(longest[1]) // 2] + "..."
    return text


def from_run(run: Any) -> Result:
    """The values in its `config` are text, as in an override."""
    tags, params = run.data.tags, run.data.params
    if int(tags[FORMAT_TAG]) > SCHEMA:
        raise ConfigError(f"The run {run.info.run_id} has format {tags[FORMAT_TAG]}. Upgrade trainperf to read it.")
    content = json.loads(tags.get(_SUMMARY_TAG, "{}"))
    content |= {name: json.loads(tags[tag]) for name, tag in _FIELD_TAGS.items() if tag in tags}
    # The first release stored only the notes' joined text.
    notes = json.loads(tags.get(_NOTES_TAG, "[]")) or ([[None, tags["notes"]]] if "notes" in tags else [])
    content |= {
        "schema": SCHEMA,
        "status": tags["status"],
        "reason": tags.get("reason"),
        "run_id": run.info.run_id,
        "label": run.info.run_name,
        "config": {key: value for key, value in params.items() if not key.startswith("applied.")},
        "applied": parse_applied(_under("applied.", params)),
        "notes": [text for _, text in notes],
        "note_kinds": [kind for kind, _ in notes],
        "metrics": run.data.metrics,
        "metric": content.get("metric") and mlflow_name(content["metric"]),
        "hardware": tags.get("hardware", ""),
        "versions": _under("version.", tags),
    }
    return Result.from_json(content)


def _under(prefix: str, named: dict[str, str]) -> dict[str, str]:
    return {key.removeprefix(prefix): value for key, value in named.items() if key.startswith(prefix)}
