"""Seeded random file operations below the current folder. It prints what each gave, and then all that is there."""

import glob
import os
import random
import shutil
import tempfile
from pathlib import Path

NAMES = ("a", "b", "c")


def fill(folder, rng, depth=2):
    folder.mkdir()
    for name in NAMES:
        kind = rng.choice(["file", "folder", "folder", "link", "none"] if depth else ["file", "none"])
        if kind == "file":
            (folder / name).write_text(f"old {name}")
        elif kind == "folder":
            fill(folder / name, rng, depth - 1)
        elif kind == "link":
            (folder / name).symlink_to(rng.choice(NAMES))


def write(path, mode, text):
    with open(path, mode) as file:
        return file.write(text)


def write_atomically(path, text):
    with tempfile.NamedTemporaryFile("w", dir=os.path.dirname(path), delete=False) as file:
        file.write(text)
    try:
        os.replace(file.name, path)
    except OSError:
        os.unlink(file.name)
        raise


def inside(folder, other):
    before = os.getcwd()
    os.chdir(folder)
    try:
        write(other, "a", "from inside")
        return os.path.relpath(os.getcwd(), before), sorted(os.listdir())
    finally:
        os.chdir(before)


OPERATIONS = {
    "write": lambda p, q, text: write(p, "w", text),
    "append": lambda p, q, text: write(p, "a", text),
    "create": lambda p, q, text: write(p, "x", text),
    "update": lambda p, q, text: write(p, "r+", text),
    "atomic": lambda p, q, text: write_atomically(p, text),
    "read": lambda p, q, text: Path(p).read_text(),
    "kind": lambda p, q, text: (
        os.path.exists(p),
        os.path.isdir(p),
        os.path.islink(p),
        os.path.realpath(p)[len(os.getcwd()) :],
    ),
    "list": lambda p, q, text: sorted((entry.path, entry.is_dir(follow_symlinks=False)) for entry in os.scandir(p)),
    "glob": lambda p, q, text: sorted(glob.glob(f"{p}/*/*")),
    "mkdir": lambda p, q, text: os.mkdir(p),
    "makedirs": lambda p, q, text: os.makedirs(p, exist_ok=True),
    "unlink": lambda p, q, text: os.unlink(p),
    "rmdir": lambda p, q, text: os.rmdir(p),
    "rmtree": lambda p, q, text: shutil.rmtree(p),
    "rename": lambda p, q, text: os.rename(p, q),
    "copy": lambda p, q, text: shutil.copy2(p, q),
    "symlink": lambda p, q, text: os.symlink(q[-1], p),
    "truncate": lambda p, q, text: os.truncate(p, 2),
    "chmod": lambda p, q, text: (os.chmod(p, 0o750), os.path.isdir(p) or oct(os.stat(p).st_mode)),
    "inside": lambda p, q, text: inside(p, q[-1]),
}


def play(seed, count):
    rng = random.Random(f"{seed} {count}")
    for number in range(count):
        first, second = ("/".join([str(seed), *rng.choices(NAMES, k=rng.randint(1, 3))]) for _ in range(2))
        name = rng.choice(sorted(OPERATIONS))
        try:
            outcome = OPERATIONS[name](first, second, f"<{number}>")
        except OSError:
            outcome = "refused"
        print(seed, name, first, second, outcome)
    for folder, folders, names in sorted(os.walk(str(seed))):
        for path in sorted(Path(folder, name) for name in folders + names):
            print(path, os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_text())
