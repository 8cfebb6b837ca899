"""The file operations by which projects keep checkpoints, in a process that has the guard on and no torch."""

import subprocess
import sys

SCRIPT = """
import glob, os, pickle, shutil, tempfile
from pathlib import Path
from trainperf.sandbox.checkpoints import strictly
from trainperf.sandbox.protect import protect

def prepare_data():
    Path("features.pt").write_text("data")

protect("../trial")
with strictly():
    Path("run/best.pt").write_text("new")
    with open("run/old.pth", "a") as file:
        file.write(" and more")
    assert (Path("run/best.pt").read_text(), Path("alias/old.pth").read_text()) == ("new", "old and more")

    os.remove("run/latest.pt")
    os.symlink("best.pt", "run/latest.pt")
    os.link("run/best.pt", "run/linked.pt")
    shutil.copy2("run/latest.pt", "run/copy.pt")
    shutil.move("run/old.pth", "run/older.pth")
    with tempfile.NamedTemporaryFile("w", delete=False, dir="../trial") as file:
        file.write("moved in")
    shutil.move(file.name, "run/moved.pt")
    Path("run/part").write_text("atomic")
    os.replace("run/part", "run/atomic.ckpt")
    names = ["atomic.ckpt", "best.pt", "copy.pt", "latest.pt", "linked.pt", "moved.pt", "older.pth"]
    assert sorted(os.listdir("run")) == sorted(glob.glob("*", root_dir="run")) == names
    contents = ["atomic", "new", "new", "new", "new", "moved in", "old and more"]
    assert [Path("run", name).read_text() for name in names] == contents
    assert not os.path.exists("run/old.pth")

    shutil.rmtree("checkpoints")
    assert not os.path.exists("checkpoints/step/state.json")
    os.makedirs("checkpoints/next")
    with open("checkpoints/next/state.pkl", "wb") as file:
        pickle.dump(open, file)
    assert [path.name for path in Path("checkpoints").rglob("*")] == ["next", "state.pkl"]
    os.rename("run", "run.bak")
    assert Path("run.bak/best.pt").read_text() == "new" and not os.path.exists("run")

    Path("notes.txt").write_text("really written")
    prepare_data()
"""


def test_checkpoints_change_only_in_the_trials_view(tmp_path):
    project = tmp_path / "project"
    for name in ("run/best.pt", "run/old.pth", "checkpoints/step/state.json"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text("old")
    (project / "run/latest.pt").symlink_to("old.pth")
    (project / "alias").symlink_to("run")
    (tmp_path / "trial").mkdir()

    def files():
        return {str(path.relative_to(project)): path.is_file() and path.read_text() for path in project.rglob("*")}

    before = files()
    ran = subprocess.run([sys.executable, "-c", SCRIPT], cwd=project, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert files() == before | {"notes.txt": "really written", "features.pt": "data"}
