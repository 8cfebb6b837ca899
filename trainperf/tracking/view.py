"""The saved view that makes MLflow's page open on the comparison. Its format is MLflow's own, and undocumented."""

import json
from typing import Any

from trainperf.records import metrics

VIEW_NAME = "trainperf"
VIEW_TAG = f"mlflow.sharedViewState.{VIEW_NAME}"


def link(base: str, experiment_id: str) -> str:
    query = f"workflowType=machine_learning&viewStateShareKey={VIEW_NAME}"
    return f"{base.rstrip('/')}/#/experiments/{experiment_id}/runs?{query}"


def saved_view(quality: str = metrics.VAL_ACCURACY) -> str:
    def chart(name: str, kind: str, **fields: Any) -> dict[str, Any]:
        return {"uuid": name, "type": kind, "metricSectionId": "trainperf", "isGenerated": False, **fields}

    def axis(key: str) -> dict[str, str]:
        return {"key": key, "type": "METRIC"}

    columns = [f"metrics.`{name}`" for name in (metrics.SAMPLES_PER_S, metrics.PEAK_MB, quality)]
    return json.dumps(
        {
            "selectedColumns": [*columns, "tags.`status`", "tags.`reason`"],
            "columnWidths": dict.fromkeys(columns, 175),
            "runsHiddenMode": "SHOW_ALL",
            "orderByKey": f"metrics.`{metrics.SAMPLES_PER_S}`",
            "orderByAsc": False,
            "isAccordionReordered": True,
            "compareRunSections": [
                {"uuid": "trainperf", "name": "Comparison", "display": True, "isReordered": True, "columns": 1}
            ],
            "compareRunCharts": [
                chart(
                    "tradeoff",
                    "SCATTER",
                    xaxis=axis(metrics.SAMPLES_PER_S),
                    yaxis=axis(quality),
                    runsCountToCompare=100,
                ),
                chart("speed", "BAR", metricKey=metrics.SAMPLES_PER_S),
                chart("memory", "BAR", metricKey=metrics.PEAK_MB),
            ],
        }
    )
