"""Number the versions of the code, the data and the shapes among stored runs, in the order in which they turn up."""

from collections import defaultdict

from trainperf.analysis.differences import INPUT_KINDS, workload
from trainperf.analysis.shapes import shape_difference
from trainperf.records.trial import Result


class Versions:
    def __init__(self) -> None:
        self._known: dict[object, list[dict[str, str]]] = defaultdict(list)
        # For each workload and version of its inputs, the first run with each set of shapes.
        self._first_runs: dict[object, list[Result]] = defaultdict(list)

    def of(self, run: Result) -> dict[str, str]:
        """As config keys, such as `code_version=2`. The first version of each workload needs no name."""
        names = {}
        for kind in INPUT_KINDS:
            versions, digests = self._known[kind, frozenset(workload(run).items())], run.inputs.get(kind, {})
            # Only files that both recorded are compared, so a run without digests joins the first version.
            fitting = (i for i, known in enumerate(versions) if known | digests == digests | known)
            if (number := next(fitting, len(versions))) == len(versions):
                versions.append({})
            versions[number] |= digests
            if number:
                names[f"{kind}_version"] = str(number + 1)
        if run.shapes:
            firsts = self._first_runs[frozenset((workload(run) | names).items())]
            alike = (i for i, first in enumerate(firsts) if not shape_difference(first, run))
            if (number := next(alike, len(firsts))) == len(firsts):
                firsts.append(run)
            if number:
                names["shapes_version"] = str(number + 1)
        return names
