import pytest

from trainperf.records.trial import Options
from trainperf.supervisor.session import Session


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    """With an MLflow store of its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("session"))
        with Session(Options()) as opened:
            yield opened
