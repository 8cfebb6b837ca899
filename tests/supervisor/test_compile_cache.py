import os
from pathlib import Path

from filelock import FileLock
from helpers import trial
from torch._inductor import codecache


def test_a_trial_that_is_killed_as_it_links_does_not_spoil_the_compiler_s_cache(work, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    killed, linking, whole = (Path(codecache.get_path(f"c{name}", "main.so")[2]) for name in ("aa1", "aa2", "aa3"))
    killed.parent.mkdir()
    for library, content in ((killed, ""), (linking, ""), (whole, "ELF")):
        library.write_text(content)
    with FileLock(os.path.join(codecache.get_lock_dir(), "caa2.lock")):
        assert work(trial("faulty", args={"fault": "SIGKILL"}, max_epochs=3)).status == "crashed"
    assert [library.exists() for library in (killed, linking, whole)] == [False, True, True]
