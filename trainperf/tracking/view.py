"""The saved view that makes MLflow's page open on the comparison. Its format is MLflow's own, and undocumented."""

import json
from typing import Any

from trainperf.records import metrics

VIEW_NAME = "trainperf"
VIEW_TAG = f"mlflow.sharedViewState.{VIEW_NAME}"
_RUN_NAME = "attributes.`Run Name`"
MAX_QUALITIES = 4  # so that the view fits in a tag


def link(base: str, experiment_id: str) -> str:
    query = f"workflowType=machine_learning&viewStateShareKey={VIEW_NAME}"
    return f"{base.rstrip('/')}/#/experiments/{experiment_id}/runs?{query}"


def qualities_in(view: str | None) -> list[str]:
    """The quality metrics that a saved view plots."""
    try:
        return [chart["yaxis"]["key"] for chart in json.loads(view or "")["compareRunCharts"] if "yaxis" in chart]
    except (ValueError, LookupError, TypeError):  # there is none yet, or MLflow's page has saved its own over it
        return []


def saved_view(qualities: list[str]) -> str:
    """An experiment may hold several recipes, so each of their quality metrics has a column and a chart."""

    def chart(name: str, kind: str, **fields: Any) -> dict[str, Any]:
        return {"uuid": name, "type": kind, "metricSectionId": "trainperf", "isGenerated": False, **fields}

    def axis(key: str) -> dict[str, str]:
        return {"key": key, "type": "METRIC"}

    names = (metrics.SAMPLES_PER_S, metrics.PEAK_MB, *reversed(qualities))  # the latest recipe's is in view
    columns = {f"metrics.`{name}`": max(90, 9 * len(name)) for name in names}
    tradeoffs = [
        chart(f"tradeoff-{i}", "SCATTER", xaxis=axis(metrics.SAMPLES_PER_S), yaxis=axis(name), runsCountToCompare=100)
        for i, name in enumerate(qualities)
    ]
    others = ["params.`recipe`", "tags.`status`", "tags.`reason`"]
    widths = {_RUN_NAME: 300, "runDateAndNestInfo": 100} | columns
    return json.dumps(
        {
            "selectedColumns": [*columns, *others],
            "columnOrder": [*widths, *others],  # MLflow gives widths only to the columns that are listed here
            "columnWidths": widths,
            "runsHiddenMode": "SHOW_ALL",
            "orderByKey": f"metrics.`{metrics.SAMPLES_PER_S}`",
            "orderByAsc": False,
            "isAccordionReordered": True,
            "compareRunSections": [
                {"uuid": "trainperf", "name": "Comparison", "display": True, "isReordered": True, "columns": 1}
            ],
            "compareRunCharts": [
                *tradeoffs,
                chart("speed", "BAR", metricKey=metrics.SAMPLES_PER_S),
                chart("memory", "BAR", metricKey=metrics.PEAK_MB),
            ],
        }
    )
