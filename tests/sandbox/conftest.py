import functools
import http.server
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import helpers
import ordinary_user
import pytest

HERE = Path(__file__).parent


@functools.cache
def can_change_user():
    return os.getuid() == 0 and not subprocess.run([sys.executable, ordinary_user.__file__, "true"]).returncode


class Machine:
    """A user's home, temporary folder and project, and a way to run commands as that user."""

    def __init__(self, top, user):
        self.top, self.user = top, user
        self.project, self.home, self.temp = folders = [top / name for name in ("project", "home", "tmp")]
        for folder in folders:
            folder.mkdir()
        unset = ("HF_HOME", "TORCH_HOME", "XDG_CACHE_HOME", "TRAINPERF_CACHE", "TORCHINDUCTOR_CACHE_DIR")
        self.environment = {name: value for name, value in os.environ.items() if name not in unset}
        self.environment |= {"HOME": str(self.home), "TMPDIR": str(self.temp), "WANDB_MODE": "disabled"}

    def write(self, files):
        for name, content in files.items():
            (path := self.project / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)

    def start(self, *words, **options):
        if self.user == "ordinary":
            subprocess.run(["chown", "-hR", f"{ordinary_user.USER}:{ordinary_user.USER}", self.top], check=True)
            words = (sys.executable, ordinary_user.__file__, *words)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(list(map(str, words)), cwd=self.project, env=self.environment, **pipes | options)

    def run(self, *words, status=0):
        process = self.start(*words)
        helpers.STARTED.append(process)
        text = process.communicate(timeout=300)[0]
        if "cannot keep one from changing your files" in text and status == 0:
            assert not os.environ.get("CI"), text
            pytest.skip(text)
        assert process.returncode == status, text
        return text

    def in_sandbox(self, mechanism, *scripts, status=0):
        """Each script runs as a Python of its own in a fresh layer, as one start of a command does."""
        return self.run(sys.executable, HERE / "scripts" / "sandboxed.py", mechanism, *scripts, status=status)

    def files(self):
        """All of the user's files, with their times and modes, apart from trainperf's own and the caches."""
        ours = ("trainperf-runs", "mlartifacts", "mlflow.db", ".cache", ".config", "torchinductor_", "trainperf-")
        paths = [
            path
            for path in self.top.rglob("*")
            if not any(part.startswith(ours) for part in path.parts[len(self.top.parts) :])
        ]
        return {
            str(path.relative_to(self.top)): os.readlink(path)
            if path.is_symlink()
            else path.is_dir() or (path.read_bytes(), path.stat().st_mtime_ns, path.stat().st_mode)
            for path in paths
        }


@pytest.fixture
def user():
    return "current"


@pytest.fixture
def machine(user):
    """Parametrize `user` with "ordinary" to drop root's privileges."""
    if user == "ordinary" and not can_change_user():
        pytest.skip("only root can become another user")
    # Not in pytest's folder, which only its owner may enter.
    with tempfile.TemporaryDirectory(dir="/tmp") as top:
        yield Machine(Path(top).resolve(), user)


@pytest.fixture
def server(machine):
    """On loopback. It answers any GET with `content`, and lists the requests that it got."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            requests.append(f"{self.command} {self.path}")
            self.send_response(200)
            self.send_header("Content-Length", "7")
            self.end_headers()
            self.wfile.write(b"content")

        do_GET = do_PUT = do_POST = do_DELETE = answer

        def log_message(self, *_): ...

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=(0.02,), daemon=True).start()
        address = f"http://127.0.0.1:{listening.server_port}"
        machine.environment |= {"SERVER": address, "HF_ENDPOINT": address}
        yield requests
        listening.shutdown()
