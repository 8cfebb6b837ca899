"""What a process sees in the sandbox, and what it leaves. These load no torch, so each takes a fraction of a second."""

import os
import random
import runpy
import shutil
import socket
import sqlite3
import sys
import tempfile
from pathlib import Path

import h5py
import lmdb
import numpy as np
import ordinary_user
import pyarrow.parquet
import pytest

from trainperf.sandbox.native import LARGE_FILE_BYTES

RANDOM_OPERATIONS = Path(__file__).with_name("scripts") / "random_operations.py"
both_mechanisms = pytest.mark.parametrize("mechanism", ["overlay", "landlock"])
both_users = pytest.mark.parametrize("user", ["current", "ordinary"])
# The rest of a script after this runs as a trial that was forked from it.
FORK_A_TRIAL = """
import os, pathlib
from trainperf.sandbox import layers, process, state
folder = pathlib.Path(state.Sandbox.current().folder)
process.enter_trial(folder, layers.new_layer(folder))
"""


@both_users
@both_mechanisms
def test_random_operations_give_what_they_really_give_and_change_nothing(mechanism, machine):
    seeds = range(40)
    for seed in seeds:
        runpy.run_path(RANDOM_OPERATIONS)["fill"](machine.project / str(seed), random.Random(seed))
    load = f"import runpy; play = runpy.run_path({str(RANDOM_OPERATIONS)!r})['play']\n"
    first, second = (f"for seed in {seeds}: play(seed, {count})\n" for count in (30, 31))
    before = machine.files()
    sandboxed = machine.in_sandbox(mechanism, load + first + FORK_A_TRIAL + second)
    assert machine.files() == before
    assert sandboxed.splitlines() == machine.run(sys.executable, "-c", load + first + second).splitlines()
    assert machine.files() != before


@both_users
@both_mechanisms
def test_native_libraries_read_back_what_they_wrote(mechanism, machine):
    with h5py.File(machine.project / "results.h5", "w") as file:
        file["old"] = [1]
    with lmdb.open(str(machine.project / "results.lmdb")) as database, database.begin(write=True) as transaction:
        transaction.put(b"old", b"1")
    with sqlite3.connect(machine.project / "scores.db") as database:
        database.execute("create table scores as select 1 as score")
    np.zeros(4, "uint8").tofile(machine.project / "embeddings.dat")
    before = machine.files()
    script = """
import h5py, lmdb, numpy as np, os, sqlite3
os.makedirs("new")
with h5py.File("results.h5", "a") as file, h5py.File("new/more.h5", "w") as more:
    file["new"] = more["new"] = [2]
assert list(h5py.File("results.h5")) == ["new", "old"] and list(h5py.File("new/more.h5", "r")) == ["new"]
for name, keys in (("results.lmdb", [b"new", b"old"]), ("new/more.lmdb", [b"new"])):
    with lmdb.open(name) as database, database.begin(write=True) as transaction:
        transaction.put(b"new", b"2")
    assert [key for key, _ in lmdb.open(name, readonly=True).begin().cursor()] == keys
with sqlite3.connect("scores.db") as database:
    database.execute("update scores set score = 2")
assert sqlite3.connect("file:scores.db?mode=ro", uri=True).execute("select * from scores").fetchall() == [(2,)]
np.memmap("embeddings.dat")[:] = 7
assert list(np.fromfile("embeddings.dat", "uint8")) == [7] * 4
"""
    machine.in_sandbox(mechanism, script, FORK_A_TRIAL + script)
    assert machine.files() == before


@both_users
@both_mechanisms
def test_no_other_writer_gets_through(mechanism, machine):
    machine.write({"out/best.pt": "old", "out/last.pt": "old", "../home/.cache/project/best.pt": "old"})
    (machine.project / "link").symlink_to(machine.home)
    before = machine.files()
    script = """
import ctypes, os, subprocess
libc = ctypes.CDLL(None)
libc.unlink(b"out/last.pt"), libc.truncate(b"out/best.pt", 0), libc.mkdir(b"made", 0o777), libc.rename(b"out", b"moved")
subprocess.run("echo new > link/notes; echo new > ~/.cache/project/best.pt; rm -rf out moved", shell=True)
print(sorted(set(os.listdir()) - {"trainperf-runs"}), os.path.exists("link/notes"))
"""
    seen = machine.in_sandbox(mechanism, script).splitlines()[-1]
    assert seen == ("['link', 'made'] True" if mechanism == "overlay" else "['link', 'out'] False")
    assert machine.files() == before and (machine.home / ".cache/project/best.pt").read_text() == "old"


@both_users
@both_mechanisms
def test_devices_shared_memory_sockets_and_caches_work(mechanism, machine):
    with socket.socket(socket.AF_UNIX) as database:
        database.bind(address := str(machine.top / "database.sock"))
        database.listen()
        script = f"""
import multiprocessing.shared_memory, os, pathlib, pickle, socket, subprocess, tempfile
from trainperf.sandbox.create import compile_cache
print("gone", file=open("/dev/null", "w"))
multiprocessing.shared_memory.SharedMemory(create=True, size=8).unlink()
socket.socket(socket.AF_UNIX).connect({address!r})
subprocess.run(["cp", "/proc/self/status", tempfile.mkdtemp()], check=True)
for cache in (compile_cache(), pathlib.Path.home() / ".cache/huggingface/hub", pathlib.Path.home() / ".cache/torch/hub"):
    subprocess.run(["touch", cache / "kept"], check=True)
class Reader:
    open = open
assert pickle.loads(pickle.dumps(Reader().open)) is open and os.stat in os.supports_dir_fd
"""
        machine.in_sandbox(mechanism, FORK_A_TRIAL + script)
    assert len(list(machine.top.rglob("kept"))) == 3
    assert [path.name.partition("_")[0] for path in machine.temp.iterdir()] == ["torchinductor"]


@both_mechanisms
def test_prepared_data_reaches_later_starts_and_what_training_wrote_does_not(mechanism, machine):
    first = """
import os, pathlib
from trainperf.sandbox.layers import preparing_data
with preparing_data():
    os.makedirs("data")
    for name in ("data/train.csv", "best.pt"):
        pathlib.Path(name).write_text("prepared")
for name in ("best.pt", "last.ckpt"):
    pathlib.Path(name).write_text("after training")
"""
    later = "import glob; print(open('data/train.csv').read(), glob.glob('*.*'))"
    assert machine.in_sandbox(mechanism, first, later, FORK_A_TRIAL + later).splitlines() == ["prepared []"] * 2
    assert not (machine.project / "data").exists()


@both_users
@both_mechanisms
def test_writes_can_be_discarded_within_a_trial_that_runs_threads(mechanism, machine):
    script = """
import threading
from pathlib import Path
start_thread = lambda: threading.Thread(target=threading.Event().wait, daemon=True).start()
Path("best.pt").write_text("trained")
start_thread()
for name in "aba":
    with process.discarding_writes(name):
        start_thread()
        print(Path("best.pt").read_text())
        Path("best.pt").write_text("checked")
        print(Path("best.pt").read_text())
print(Path("best.pt").read_text())
"""
    assert machine.in_sandbox(mechanism, FORK_A_TRIAL + script).split() == ["trained", "checked"] * 2 + [
        "checked",
        "checked",
        "trained",
    ]


@both_mechanisms
def test_a_large_dataset_that_is_opened_for_update_is_not_copied(mechanism, machine):
    with lmdb.open(str(machine.project / "images")) as database, database.begin(write=True) as transaction:
        transaction.put(b"0", b"picture")
    with h5py.File(machine.project / "signals.h5", "w") as file:
        file["signal"] = [3]
    for name in ("tokens.bin", "images/data.mdb", "signals.h5"):
        with (machine.project / name).open("ab") as file:
            file.truncate(LARGE_FILE_BYTES)
    script = """
import h5py, lmdb, numpy as np, subprocess
from trainperf.sandbox.state import Sandbox
tokens = np.memmap("tokens.bin", "uint16")
tokens[0] = 5
print(tokens[:2], lmdb.open("images").begin().get(b"0"), h5py.File("signals.h5", "r+")["signal"][0])
subprocess.run(["find", Sandbox.current().folder, "-size", "+1M"])
"""
    assert machine.in_sandbox(mechanism, script).strip() == "[5 0] b'picture' 3"
    assert np.fromfile(machine.project / "tokens.bin", "uint16", 1) == 0


@both_users
def test_a_dataset_is_read_directly_until_something_writes_there(machine):
    machine.write({f"{top}/{n % 20}/{n}.txt": str(n) for top in ("data", "more") for n in range(400)})
    before = machine.files()
    script = """
import os, shutil, subprocess
def is_direct_after_reading(top):
    assert [int(open(f"{top}/{n % 20}/{n}.txt").read()) for n in range(1, 400)] == list(range(1, 400))
    return bool(os.statvfs(top).f_flag & os.ST_RDONLY)
assert is_direct_after_reading("data")
print("new", file=open("data/0/0.txt", "w"), flush=True)
assert not is_direct_after_reading("data") and open("data/0/0.txt").read() == "new\\n"
assert is_direct_after_reading("more")
subprocess.run(["touch", "more/0/index"], check=True)
shutil.rmtree("more")
"""
    machine.in_sandbox("overlay", script, FORK_A_TRIAL + script)
    assert machine.files() == before


@pytest.mark.skipif(not shutil.which("unshare"), reason="needs util-linux")
def test_a_project_with_a_mount_inside_and_separators_in_its_name(machine):
    machine.project = machine.project.rename(machine.top / "a,b:c d")
    machine.write({"best.pt": "old", "../disk/data.txt": "old", "data/.keep": ""})
    before = machine.files()
    script = "for name in ('best.pt', 'data/data.txt'): open(name, 'a').write('er'); print(open(name).read())"
    mounting = ["unshare", "-rm", "sh", "-c", 'mount --bind ../disk data && exec "$@"', "-"]
    text = machine.run(*mounting, sys.executable, RANDOM_OPERATIONS.with_name("sandboxed.py"), "auto", script)
    assert text.split() == ["older", "older"] and machine.files() == before


@both_mechanisms
def test_modules_and_the_standard_library_see_what_was_written(mechanism, machine):
    machine.write({"version.py": "number = 1", "common/config": "old", "links/.keep": "", "data/a": "a"})
    (machine.project / "links/config").symlink_to("../common/config")
    before = machine.files()
    script = """
import bz2, inspect, os, runpy, shutil, subprocess, tempfile
from pathlib import Path
Path("version.py").write_text("number = 22")
import version
os.mkdir("generated")
Path("generated/model.py").write_text("def build(): ...")
import generated.model
assert version.number == 22 and inspect.getsource(generated.model.build) and runpy.run_path("generated/model.py")
for kind in ("zip", "gztar", "bztar"):
    shutil.unpack_archive(shutil.make_archive("archive", kind, "data"), kind)
    assert [path.read_text() for path in Path(kind).rglob("a")] == ["a"]
with tempfile.NamedTemporaryFile(dir="data"):
    assert len(os.listdir("data")) == 2
assert os.listdir("data") == ["a"]
Path("links/config").write_text("new")
assert [Path("links/config").read_text() for _ in range(3)] == ["new"] * 3
assert os.path.realpath(b"links/config").endswith(b"/common/config")
subprocess.run(["true"], cwd="generated", check=True)
"""
    machine.in_sandbox(mechanism, script)
    assert machine.files() == before


def test_arrow_files_and_tokenizers_are_read_back_under_landlock(machine):
    (machine.home / "bucket").mkdir()
    pyarrow.parquet.write_table(pyarrow.table({"label": [1]}), machine.home / "bucket/table.parquet")
    before = machine.files()
    script = """
import os, pandas, pyarrow.fs, pyarrow.parquet, tokenizers
pandas.DataFrame({"label": [1, 2]}).to_parquet("~/labels.parquet")
assert len(pandas.read_parquet("~/labels.parquet")) == pyarrow.parquet.ParquetFile("~/labels.parquet").metadata.num_rows
elsewhere = pyarrow.fs.SubTreeFileSystem(os.path.expanduser("~/bucket"), pyarrow.fs.LocalFileSystem())
assert len(pyarrow.parquet.read_table("table.parquet", filesystem=elsewhere)) == 1
with open("cache.arrow", "wb") as file:
    file.write(b"mapped")
assert pyarrow.memory_map("cache.arrow").read() == pyarrow.input_stream("cache.arrow").read() == b"mapped"
tokenizers.Tokenizer(tokenizers.models.WordLevel({"word": 0}, "word")).save("tokenizer.json")
assert tokenizers.Tokenizer.from_file("tokenizer.json").get_vocab() == {"word": 0}
"""
    machine.in_sandbox("landlock", script)
    assert machine.files() == before


# Before Linux 5.19, Landlock lets no file move to another folder.
OLD_LANDLOCK = """
from trainperf.sandbox import landlock, state
landlock._WRITE_RIGHTS = {1: landlock._WRITE_RIGHTS[1]}
landlock.enter(state.Sandbox.current())
"""


@pytest.mark.parametrize(("mechanism", "start"), [("overlay", ""), ("landlock", OLD_LANDLOCK)], ids=["overlay", "old"])
def test_files_move_and_link_between_any_folders(mechanism, start, machine):
    machine.write({"out/best.pt": "best", "../home/.cache/torch/hub/weights": "weights"})
    before = machine.files()
    script = """
import contextlib, os, pathlib
hub = pathlib.Path.home() / ".cache/torch/hub"
with contextlib.suppress(FileNotFoundError):
    os.replace("missing", hub / "weights")
os.link(hub / "weights", "out/weights")
os.rename("out", "earlier")
os.replace("earlier/best.pt", hub / "best.pt")
print(os.listdir("earlier"), sorted(os.listdir(hub)), (hub / "best.pt").read_text(), os.path.exists("out"))
"""
    assert machine.in_sandbox(mechanism, start + script).strip() == "['weights'] ['best.pt', 'weights'] best False"
    assert machine.files() == before


@both_users
@both_mechanisms
def test_later_starts_find_a_dataset_as_its_preparation_left_it(mechanism, machine):
    machine.write({"val/images/cat.jpg": "", "tiles/outdated.png": ""})
    before = machine.files()
    script = """
import glob, os, shutil
from trainperf.sandbox.layers import preparing_data
with preparing_data():
    if not os.path.exists("val/cat"):
        os.renames("val/images/cat.jpg", "val/cat/cat.jpg")
        os.mkdir("val/dog")
        shutil.rmtree("tiles")
        os.mkdir("tiles")
print(sorted(glob.glob("*/*")))
"""
    assert machine.in_sandbox(mechanism, script, FORK_A_TRIAL + script).splitlines() == ["['val/cat', 'val/dog']"] * 2
    assert machine.files() == before


@pytest.mark.parametrize("user", ["ordinary"])
def test_folders_below_those_of_another_user_or_group_can_be_written(machine):
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        os.chmod(scratch, 0o755)
        for name in ("users/me/out", "users/me/cache", "users/me/old/run", "lab/shared", "linked/me"):
            os.makedirs(f"{scratch}/{name}")
        for folder in (*Path(scratch).glob("*/me"), *Path(scratch).glob("users/me/**")):
            os.chown(folder, ordinary_user.USER, ordinary_user.USER)
        os.chown(f"{scratch}/lab/shared", ordinary_user.USER, 77)
        (machine.project / "logs").symlink_to(f"{scratch}/linked/me")
        before = sorted(Path(scratch).rglob("*"))
        script = f"""
import os, pathlib, shutil, subprocess
subprocess.run(["touch", "logs/log"], check=True)
os.chdir({scratch!r})
for name in ("users/me/out/a", "users/me/cache/a", "lab/shared/a"):
    pathlib.Path(name).write_text("new")
shutil.rmtree("users/me/old")
os.mkdir("users/me/new")
assert sorted(os.listdir("users/me")) == ["cache", "new", "out"] and open("users/me/out/a").read() == "new"
try:
    os.mkdir("users/someone")
except OSError:
    print("refused")
"""
        assert machine.in_sandbox("overlay", script, FORK_A_TRIAL + script).split() == ["refused"] * 2
        assert sorted(Path(scratch).rglob("*")) == before


def test_compilers_get_folders_that_they_can_write_under_landlock(machine):
    machine.environment = {name: value for name, value in machine.environment.items() if "TRITON" not in name}
    script = """
import subprocess
subprocess.run('mkdir -p "$TRITON_HOME/.triton/cache" "$TORCH_EXTENSIONS_DIR/kernel"', shell=True, check=True)
"""
    machine.in_sandbox("landlock", script)
    assert not (machine.home / ".triton").exists()


def test_workers_that_begin_to_write_into_a_directly_read_dataset_at_once_all_succeed(machine):
    machine.write({f"{top}/{n}.txt": "" for top in range(10) for n in range(20)})
    script = """
import multiprocessing, os
def write(barrier, top):
    barrier.wait()
    open(f"{top}/{os.getpid()}.npy", "w").close()
for top in range(10):
    for n in range(400):
        open(f"{top}/{n % 20}.txt").close()
    assert os.statvfs(str(top)).f_flag & os.ST_RDONLY
    barrier = multiprocessing.Barrier(6)
    workers = [multiprocessing.get_context("fork").Process(target=write, args=(barrier, top)) for _ in range(6)]
    [worker.start() for worker in workers], [worker.join() for worker in workers]
    assert len(os.listdir(str(top))) == 26
"""
    machine.in_sandbox("overlay", script)


@both_mechanisms
def test_a_cache_variable_does_not_lay_open_a_folder_that_holds_more(mechanism, machine):
    machine.write({"../disk/me/best.pt": "old", "../disk/datasets/labels.csv": "old"})
    disk = machine.top / "disk"
    machine.environment |= {"TRITON_CACHE_DIR": str(disk / "me"), "HF_HOME": str(disk)}
    names = [str(disk / name) for name in ("me/best.pt", "datasets/labels.csv", "hub/model")]
    machine.in_sandbox(mechanism, f"for name in {names}: print('new', end='', file=open(name, 'w'), flush=True)")
    assert [Path(name).read_text() for name in names] == ["old", "old", "new"]


def test_the_sandboxs_own_work_does_not_rule_a_cache_out(machine):
    machine.write({f"data/{number}.txt": "text" for number in range(20)})
    script = """
from trainperf.data.cache.dependencies import track_dependencies
with track_dependencies() as found:
    for number in range(300):
        open(f"data/{number % 20}.txt").close()
assert not found.unknown and len(found.files) == 20, found
"""
    machine.in_sandbox("overlay", script)
