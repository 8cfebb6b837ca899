"""Nothing that a trial publishes reaches the server, which here is on loopback."""

import pytest


def test_fsspec_reads_the_server_and_writes_to_the_layer(machine, server):
    machine.write({"model.pt": "weights"})
    script = """
import fsspec, fsspec.asyn, os
top = os.environ["SERVER"]
remote = fsspec.filesystem("http")
remote.put_file("model.pt", f"{top}/put")
remote.put("model.pt", f"{top}/folder/")
remote.pipe_file(f"{top}/piped", b"piped")
fsspec.asyn.sync(remote.loop, remote._pipe_file, f"{top}/async", b"async")
with fsspec.open(f"{top}/opened", "w") as file:
    file.write("opened")
with fsspec.open(f"simplecache::{top}/cached", "wb") as file:
    file.write(b"cached")
remote.mv(f"{top}/piped", f"{top}/moved")
remote.rm(f"{top}/real")
print(*(remote.cat_file(f"{top}/{name}").decode() for name in ("put", "folder/model.pt", "moved", "async", "opened", "cached", "real")))
"""
    assert machine.in_sandbox("auto", script).split() == [
        "weights",
        "weights",
        "piped",
        "async",
        "opened",
        "cached",
        "content",
    ]
    assert server == ["GET /real"]


def test_a_remote_folder_shows_its_own_files_beside_the_trials(machine):
    script = """
import fsspec, pickle
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem
MemoryFileSystem.store["/run/old.ckpt"] = MemoryFile(None, "/run/old.ckpt", b"old")
remote = pickle.loads(pickle.dumps(fsspec.filesystem("memory")))
with remote.transaction, remote.open("/run/new.ckpt", "wb") as file:
    file.write(b"new")
with remote.open("/run/old.ckpt", "ab") as file:
    file.write(b"er")
print(sorted(remote.ls("/run", detail=False)), remote.cat("/run/old.ckpt"))
print({name: file.getvalue() for name, file in MemoryFileSystem.store.items()})
"""
    assert machine.in_sandbox("auto", script).splitlines() == [
        "['/run/new.ckpt', '/run/old.ckpt'] b'older'",
        "{'/run/old.ckpt': b'old'}",
    ]


def test_the_hubs_client_publishes_nothing(machine, server):
    script = """
import huggingface_hub as hub
name = hub.create_repo("me/model", token="none").repo_id
hub.upload_file(path_or_fileobj=b"weights", path_in_repo="model.pt", repo_id=name)
hub.HfApi().upload_folder(folder_path=".", repo_id=name, run_as_future=True).result()
hub.HfApi().delete_repo(name)
"""
    machine.in_sandbox("auto", script)
    assert not server


@pytest.mark.slow
def test_push_to_hub_publishes_nothing(machine, server):
    script = """
import transformers
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1))
model.push_to_hub("me/model"), model.config.push_to_hub("me/model")
"""
    machine.in_sandbox("auto", script)
    assert not server
