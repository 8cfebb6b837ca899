"""Connect a loader's fast paths to the run's ledger, so that either can end them."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainperf.errors import Unsupported, describe_error
from trainperf.records.applied import Ledger
from trainperf.records.notes import NoteKind


@dataclass
class Switches:
    ledger: Ledger  # the run's
    outcome: Ledger  # where this loader's is recorded. Only for the training loader is that the run's
    stage: str

    def refuse(self, key: str, message: str) -> None:
        """Raise, unless the run is to go on without the setting."""
        with self.outcome.attempt(key):
            raise Unsupported(message)

    def register(self, key: str, method: Callable[..., None], *args: Any) -> None:
        """Weakly, since loaders may be made anew for each epoch."""
        self.ledger.on_switch_off(key, functools.partial(_call_if_alive, weakref.WeakMethod(method), args))

    def report(self, key: str, reason: str) -> None:
        """A fast path has given a wrong sample or failed. It ends for all loaders."""
        if key in self.ledger.switched_off:
            return
        if self.stage != "train" and key in self.ledger.no_effect:  # only this loader had it
            self._note(key, reason)
        else:
            self.ledger.switch_off(
                key, reason if self.stage == "train" else f"in the data to {self.stage} on, {reason}"
            )

    def for_fetcher(self, fusion_keys: list[str]) -> Callable[[str, str], None]:
        """`fusion_keys` are the settings for which the fetcher's "transforms" stands."""

        def report(path: str, reason: str) -> None:
            for key in fusion_keys if path == "transforms" else [path]:
                self.report(key, reason)

        return report

    def for_workers(self, keys: list[str], own: dict[str, Any]) -> Callable[[str], None]:
        """What is true of one dataset's workers says nothing of another's, so only training's end the setting."""
        if self.stage != "train":
            return functools.partial(self._note, keys[0])

        def record_own() -> None:
            for key in keys:
                self.ledger.no_effect.setdefault(key, next(filter(None, map(self.ledger.switched_off.get, keys))))
            prefetch, keeps = own["prefetch_factor"], own["persistent_workers"]
            self.ledger.record(workers=own["num_workers"], prefetch=prefetch, persistent_workers=keeps)

        for key in keys:
            self.ledger.on_switch_off(key, record_own)
        return functools.partial(self.report, keys[0])

    def fall_back_to(self, own: dict[str, Any], error: Exception) -> dict[str, Any]:
        """For an ImageLoader, whose `own` options these settings have replaced."""
        for key in own:
            self.report(key, describe_error(error))
        return own

    def _note(self, key: str, reason: str) -> None:
        self.ledger.note(NoteKind.DATA, f"{key} no longer applies to the data to {self.stage} on: {reason}.")


def _call_if_alive(reference: Callable[[], Any], args: tuple[Any, ...]) -> None:
    if method := reference():
        method(*args)
