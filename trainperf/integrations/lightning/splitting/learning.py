"""Choose the samples for the experiment on a loss, and have the ranks agree on what it showed."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from trainperf.data.shares import Share
from trainperf.data.spans import Span, experiment_spans
from trainperf.integrations.lightning.loaders import Loaders
from trainperf.integrations.lightning.partial_use import RanksDiverged
from trainperf.integrations.lightning.splitting.experiment import Rules, learn_rules
from trainperf.integrations.lightning.splitting.pieces import Cutter, with_tensors_copied
from trainperf.integrations.lightning.splitting.terms import Kind

# Further sets of samples to try, as long as none has had a loss.
_SPARE_ATTEMPTS = 3
# Halves of this many samples have two each. A step that calls `squeeze` fails on one.
_WITHOUT_SINGLES = 4


def learn_from_batch(
    loaders: Loaders, cutter: Cutter, step: Callable[[Any], Any], batch: Any, share: Share, attempts: range
) -> Rules | None:
    """Every rank must call it. None if no rank could make the experiment. Each attempt takes other samples."""
    world, module, arrival = loaders.world, loaders.trainer.lightning_module, loaders.arrival
    # The ranks make as many passes as each other, since a pass may hold collectives.
    fewest = min(world.gather(share.samples))
    micro, attempt = loaders.micro, attempts.start
    learned: list[Rules] = []

    def make(span: Span) -> Any:
        return with_tensors_copied(cutter.cut(batch, arrival, share.samples, span))

    while attempt < attempts.stop + _SPARE_ATTEMPTS and (spans := experiment_spans(fewest, micro, attempt)):
        rules, failed = None, False
        try:
            with _precision_for_comparing(loaders.trainer):
                batches = [(functools.partial(make, span), span[1] - span[0]) for span in spans]
                rules = learn_rules(module, step, batches, shapes_vary=loaders.collates_itself)
        except RanksDiverged:
            raise
        except Exception:  # if the fault is the step's own, the real pass raises it again
            failed = True
        outcomes = world.gather((rules, failed))
        learned += [rules for rules, _ in outcomes if rules]
        if learned and (attempt + 1 >= attempts.stop or any(failed for _, failed in outcomes)):
            break
        if not any(failed for _, failed in outcomes):
            attempt += 1
        elif spans[0][1] - spans[0][0] < _WITHOUT_SINGLES <= fewest and cutter.slices:
            micro = _WITHOUT_SINGLES
        elif cutter.slices and loaders.collates_itself:
            # A step that packs sequences expects its longest to fill the padding.
            cutter.slices, micro, attempt = False, loaders.micro, attempts.start
        else:
            break
    for rules in learned:
        rules.per_call = set.intersection(*(each.per_call for each in learned))
    return joined_rules(learned) if learned else None


def _precision_for_comparing(trainer: Any) -> contextlib.AbstractContextManager[Any]:
    """Without autocast where the weights allow, so that rounding hides nothing."""
    if all(param.dtype == torch.float32 for param in trainer.lightning_module.parameters()):
        return contextlib.nullcontext()
    return trainer.precision_plugin.train_step_context()


def joined_rules(learned: list[Rules]) -> Rules:
    """The first that tells terms apart, with what the others saw and it did not: terms, and counts that vary."""
    rules = next((each for each in learned if each.by_term), learned[0])
    for other in learned:
        if other.by_term == rules.by_term and other.node == rules.node:
            varying = [key for key in other.counted if rules.kinds.get(key) is Kind.SAMPLES]
            rules.kinds = other.kinds | rules.kinds | dict.fromkeys(varying, Kind.COUNTED)
        rules.summed |= other.summed
        rules.carried |= other.carried
        rules.problem = rules.problem or other.problem
    return rules
