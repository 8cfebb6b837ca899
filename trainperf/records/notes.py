"""Remarks on a result. People read a note's text; code looks only at its kind."""

from collections.abc import Iterable
from enum import StrEnum


class NoteKind(StrEnum):
    """The values are stored with results, so they never change."""

    OTHER = "other"  # also every note that was stored without a kind
    OVERRIDE = "override"  # a setting took the place of the project's own choice
    BATCH_NORM = "batch_norm"  # BatchNorm sees part of each batch
    DIFFERENT_TRAINING = "different_training"  # the maths or the data changed in another way
    EMULATED = "emulated"  # the device has no instructions for the precision
    NOT_MEASURED = "not_measured"  # a figure or a check is missing
    UNCERTAIN = "uncertain"  # a figure rests on little evidence
    SAME_SEED = "same_seed"  # the seed changed nothing
    SWITCHED_OFF = "switched_off"  # a setting failed or changed the training, and the original took over
    DATA = "data"  # what the data is, or lacks


class Note(str):
    """Text with a kind. It is a `str`, since `Result.notes` is documented as a list of strings."""

    kind: NoteKind

    def __new__(cls, text: str, kind: NoteKind = NoteKind.OTHER) -> "Note":
        note = super().__new__(cls, text)
        note.kind = kind
        return note


def stored_note(text: str, kind: str | None) -> Note:
    """A kind that is missing, or newer than this version, becomes OTHER."""
    return Note(text, next((known for known in NoteKind if known == kind), NoteKind.OTHER))


def kind_of(note: str) -> NoteKind:
    return note.kind if isinstance(note, Note) else NoteKind.OTHER


def has_note(notes: Iterable[str], kind: NoteKind) -> bool:
    return any(kind_of(note) == kind for note in notes)
