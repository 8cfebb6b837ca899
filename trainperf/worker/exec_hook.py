"""The hook under `trainperf exec`: it attaches each Lightning Trainer as it first runs, and watches any other loop."""

import atexit
import contextlib
import functools
import os
import sys
from typing import Any

from trainperf._utils import versions
from trainperf._utils.patch import wrap
from trainperf.bootstrap.imports import (
    import_or_exit,
    pause_gc_in_large_imports,
    when_imported,
    when_lightning_is_imported,
)
from trainperf.bootstrap.shared_seed import seed_script
from trainperf.worker import cpu_fallback

_RUNS = ("fit", "validate", "test", "predict")
# The id of the outermost Python process. Only that one warns, and not the ranks that it starts as torchrun does.
_OUTERMOST = "TRAINPERF_OUTERMOST"
_MARK = "trainperf_exec"
_has_attached = False
_running: list[Any] = []


def install(
    settings: dict[str, Any], tuned: dict[str, Any] | None, options: dict[str, Any], command_pid: int, marker: str
) -> None:
    """`options` are further arguments of `attach`. An inner process creates the file `marker` once it has attached."""
    outermost = int(os.environ.setdefault(_OUTERMOST, str(os.getpid())))
    if settings:
        pause_gc_in_large_imports()
    until_training = contextlib.ExitStack()
    if "devices" in settings:
        seed_script(until_training)

    def begin(obstacle: str | None = None) -> None:
        global _has_attached
        warning = obstacle or versions.untested(versions.imported())
        if warning and not _has_attached and os.environ.get("LOCAL_RANK", "0") == "0":
            print(warning, file=sys.stderr)
        _has_attached = True
        until_training.close()
        if os.getpid() != outermost and os.path.exists(f"/proc/{outermost}"):
            with contextlib.suppress(OSError), open(marker, "a"):
                pass

    def attach_once(trainer: Any) -> None:
        if getattr(trainer, _MARK, False) or _is_nested_run(trainer):
            return
        setattr(trainer, _MARK, True)
        begin()
        with import_or_exit("trainperf._utils.rng").preserve_rng():  # importing a library can draw numbers
            _attach(trainer, settings, tuned, options)

    def begin_loop(loop: Any) -> None:
        until_training.close()
        if settings or options["memory_budget"]:
            loop.on_first_batch.append(begin)  # a script may make an optimizer, and then only evaluate
            _configure(loop, settings, tuned, options)
        else:
            begin()

    def watch(_: Any) -> None:
        try:
            from trainperf.integrations.torch.watcher import watch
        except Exception as error:  # this program may never have been meant to train
            print(f"trainperf cannot be imported by {sys.executable}: {error}.", file=sys.stderr)
        else:
            watch(begin_loop)

    def patch(package: Any) -> None:
        if reason := versions.why_lightning_is_too_old(package):
            say = functools.partial(begin, f"{reason}. The command runs as it is written, without the settings.")
            wrap(None, package.Trainer, "fit")(functools.partial(_run, lambda _: say()))
            return
        if "accelerator" in settings or "devices" in settings:
            cpu_fallback.install_cpu_fallback(package)
        for name in _RUNS:
            wrap(None, package.Trainer, name)(functools.partial(_run, attach_once))

    when_imported("torch", watch)
    when_lightning_is_imported(patch)
    if os.getpid() == outermost:
        atexit.register(_warn_if_unused, outermost, command_pid, marker)


def _run(attach_once: Any, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    attach_once(trainer)
    _running.append(trainer)
    try:
        return original(trainer, *args, **kwargs)
    finally:
        _running.pop()


def _is_nested_run(trainer: Any) -> bool:
    """A Trainer within another's run, such as a probe that a callback fits, is not what the settings were tuned for."""
    return bool(_running) and trainer not in _running


@functools.cache
def _shared_by_trainers() -> tuple[Any, Any]:
    from trainperf.core.reporting import Reporter
    from trainperf.core.scope import Scope

    return Scope(), Reporter(prints=True)


def _parse(given: dict[str, Any], tuned: dict[str, Any] | None, options: dict[str, Any]) -> tuple[Any, Any]:
    """The settings, and the memory budget."""
    from trainperf._utils.values import Bytes
    from trainperf.settings import Settings
    from trainperf.settings_file import TunedFile

    budget = options["memory_budget"] and Bytes(options["memory_budget"])
    return Settings(**given, _tuned=tuned and TunedFile(**tuned)), budget


def _configure(loop: Any, given: dict[str, Any], tuned: dict[str, Any] | None, options: dict[str, Any]) -> None:
    settings, budget = _parse(given, tuned, options)
    loop.scope, loop.reporter = _shared_by_trainers()
    # No logger would get the figures, but the probe also shows whether these settings have had an effect.
    loop.monitor.probes = bool(budget or {"attention", "checkpointing", "compile"} & settings.changed().keys())
    loop.is_measured = bool(budget)
    loop.configure(settings, options["blocks"], budget, skips_failures=True)
    atexit.register(functools.partial(_say_outcome, loop, os.getpid()))


def _say_outcome(loop: Any, pid: int) -> None:
    if os.getpid() == pid:
        loop.say_outcome()


def _attach(trainer: Any, given: dict[str, Any], tuned: dict[str, Any] | None, options: dict[str, Any]) -> None:
    attach_what_works = import_or_exit("trainperf.integrations.lightning.attach").attach_what_works
    from trainperf.errors import ConfigError

    try:
        asked, budget = _parse(given, tuned, options)
        settings = cpu_fallback.settings_for(trainer, asked)
        # These stand for the script's own choices, which Lightning could not make here.
        required = settings.given().keys() - asked.given().keys()
        required |= {"accelerator"} if cpu_fallback.missing_devices(trainer) else set()
        attachment = attach_what_works(trainer, settings, required, options["blocks"], budget)
    except ConfigError as error:
        sys.exit(f"trainperf: {error}")
    attachment.scope, attachment.reporter = _shared_by_trainers()


def _warn_if_unused(outermost: int, command_pid: int, marker: str) -> None:
    if os.getpid() != outermost:  # a forked child
        return
    with contextlib.suppress(OSError):
        os.remove(marker)
        return
    # A shell script may run other Python programs too, which were never meant to train.
    could_train = outermost == command_pid or "torch" in sys.modules
    if could_train and not _has_attached:
        print("trainperf: the command never trained a model, so no setting was applied.", file=sys.stderr)
