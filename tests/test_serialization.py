"""Records survive JSON, whichever release wrote it."""

import json

from trainperf import Settings
from trainperf.records.equivalence import Equivalence
from trainperf.records.evidence import Evidence, InputPipeline, InputStep
from trainperf.records.notes import Note, NoteKind, kind_of
from trainperf.records.trial import Options, Recipe, Result, Trial


def through_json(record):
    return type(record).from_json(json.loads(json.dumps(record.to_json())))


def test_nested_records_come_back_with_their_types():
    settings, options = Settings(devices=(0, 1), loader="torch"), Options(memory_budget="100kB")
    trial = Trial(recipe=Recipe.for_command(["python", "t.py"]), settings=settings, options=options, seconds=2.0)
    evidence = Evidence(pipeline=InputPipeline(steps=[InputStep(name="decode", ms=1.5, fused=True)]))
    result = Result(status="ok", equivalence=Equivalence(verdict="same"), notes=[Note("few", NoteKind.DATA)])
    assert [through_json(record) for record in (trial, evidence, result)] == [trial, evidence, result]
    assert through_json(trial).settings.given() == settings.given()
    assert kind_of(through_json(result).notes[0]) == NoteKind.DATA


def test_unknown_keys_are_skipped_and_missing_ones_get_defaults():
    stored = {"schema": 1, "status": "ok", "later": 1, "notes": ["old"], "equivalence": {"verdict": "same", "later": 1}}
    assert Result.from_json(stored) == Result(status="ok", notes=["old"], equivalence=Equivalence(verdict="same"))
