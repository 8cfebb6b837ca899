"""Advice on what takes a run's time besides its steps."""

import math

from trainperf.analysis.findings import Finding, short_line
from trainperf.records.applied import Applied
from trainperf.records.whole_run import HookCost, WholeRun

_MIN_SHARE = 0.1
# Advice to do something less often aims at this share of the run.
_TARGET_SHARE = 0.05


def overhead_findings(run: WholeRun, ran: Applied) -> list[Finding]:
    """Each gain is an upper bound: that of removing the cost entirely."""
    total, parts = run.seconds, run.parts()
    advice = {
        "validation": _validation,
        "epoch start": _epoch_start,
        "checkpoints": _checkpoints,
        "logging": _logging,
    }
    findings = []
    for part, advise in advice.items():
        if (share := parts[part] / total) > _MIN_SHARE:
            restarts_workers = part == "epoch start" and ran.workers and not ran.persistent_workers
            overrides = ["persistent_workers=true"] if restarts_workers else []
            findings.append(
                Finding(message=advise(run, ran, share), overrides=overrides, part=part, gain=_max_gain(share))
            )
    if parts["callbacks"] / total > _MIN_SHARE:
        findings += _callbacks(run)
    return findings


def _max_gain(share: float) -> float:
    return 1 / (1 - min(share, 0.99))


def _reduction_factor(share: float) -> int:
    """The factor by which to do something less often, so that it takes _TARGET_SHARE of the run."""
    return math.ceil(share / (1 - min(share, 0.99)) / _TARGET_SHARE)


def _validation(run: WholeRun, ran: Applied, share: float) -> str:
    counts = run.counts
    text = f"Validation takes {share:.0%} of the run: {run.validation_batches:,} batches in {run.loop.validation:.3g} s"
    if counts.validations > counts.epochs:
        every = counts.steps // counts.validations
        return f"{text}, every {every:,} steps. Raise the Trainer's val_check_interval, or set limit_val_batches."
    every = min(counts.epochs, _reduction_factor(share) * (counts.epochs // counts.validations))
    if counts.validations == 1:
        return f"{text}. Set the Trainer's limit_val_batches."
    return f"{text}, {counts.validations:,} times. Try Trainer(check_val_every_n_epoch={every}), or limit_val_batches."


def _epoch_start(run: WholeRun, ran: Applied, share: float) -> str:
    text = f"Starting and ending epochs takes {share:.0%} of the run: {run.loop.epoch:.3g} s each"
    text += f", for {run.steps_per_epoch:,} steps." if run.steps_per_epoch else "."
    if run.reloads_loaders:
        return f"{text} The Trainer's reload_dataloaders_every_n_epochs rebuilds the loaders: raise it."
    if ran.workers and not ran.persistent_workers:
        return f"{text} The workers restart each time. Keep them with DataLoader(persistent_workers=True)."
    return f"{text} Look at the sampler's or the dataset's __iter__, and at what is logged with on_epoch=True."


def _checkpoints(run: WholeRun, ran: Applied, share: float) -> str:
    each = f"{run.checkpoint_mb:,.3g} MB in {run.checkpoint_s:.3g} s, about {run.counts.checkpoints:,.0f} times"
    return (
        f"Writing checkpoints takes {share:.0%} of the run: {each}. Raise ModelCheckpoint's every_n_epochs or "
        "every_n_train_steps, or give it save_weights_only=True if you never resume."
    )


def _logging(run: WholeRun, ran: Applied, share: float) -> str:
    text = f"The loggers take {share:.0%} of the run"
    if run.logging.step * run.counts.steps < run.logging.seconds(run.counts) / 2:
        return f"{text}, most of it at the end of each epoch. Log fewer values with on_epoch=True."
    more = max(50, run.log_every_n_steps * _reduction_factor(share))
    return f"{text}, at log_every_n_steps={run.log_every_n_steps}. Try Trainer(log_every_n_steps={more})."


def _callbacks(run: WholeRun) -> list[Finding]:
    """A finding for each class whose hooks take a notable share of the run, or else for the costliest one."""
    by_class: dict[str, list[HookCost]] = {}
    for hook in sorted(run.hooks, key=lambda hook: -hook.pace.seconds(run.counts)):
        by_class.setdefault(hook.name.partition(".")[0], []).append(hook)
    shares = {name: sum(h.pace.seconds(run.counts) for h in hooks) / run.seconds for name, hooks in by_class.items()}
    findings = []
    for name in [name for name in shares if shares[name] > _MIN_SHARE] or [max(shares, key=lambda n: shares[n])]:
        top, share = by_class[name][0], shares[name]
        line = None if top.is_progress_bar else short_line(top.line)
        if top.is_progress_bar:
            text = f"The progress bar takes {share:.0%} of the run. "
            text += f"Try {name}(refresh_rate=50) as a callback, or Trainer(enable_progress_bar=False)."
        else:
            place = f" at {line}" if line else ""
            text = f"{name}'s hooks take {share:.0%} of the run, most of all {top.name}{place}. Do that less often."
        findings.append(Finding(message=text, part="callbacks", module=top.name, line=line, gain=_max_gain(share)))
    return findings
