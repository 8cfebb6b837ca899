"""Ranks that the settings add train as the project's own would, also where things change late or differ by rank."""

import functools

import helpers
import pytest
import rank_projects
from helpers import distance, fit, weights

pytestmark = pytest.mark.slow

TARGET = f"{rank_projects.__file__}:build"
DDP, FSDP = {"devices": 2}, {"devices": 2, "strategy": "fsdp"}
MICRO = {"micro_batch_size": 2}
# These tests compare with plain Lightning themselves.
trial = functools.partial(helpers.trial, check=False)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("thawed_by_callback", DDP),
        ("thawed_by_callback", FSDP),
        ("thawed_in_the_step", DDP | MICRO),
        ("routed", DDP | MICRO),
        ("routed", FSDP),
        ("routed_through_blocks", DDP),
        ("on_plateau", DDP),
        ("scaled_by_devices", DDP),
        ("quasi", DDP),
        ("by_hand", DDP),
        ("dividing", DDP),
        ("dividing_and_sharding", DDP),
        ("two_sums", DDP),
        ("masked_clamped", DDP),
        ("ramped_sum", DDP | MICRO),
        ("two_counts", DDP | MICRO),
        ("two_counts", FSDP | MICRO),
        ("ignored", FSDP | MICRO),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else value,
)
def test_two_ranks_train_as_one_device(name, settings, work):
    result = work(trial(TARGET, settings, {"name": name}, max_epochs=2))
    plain, _ = fit(functools.partial(rank_projects.build, name))
    assert distance(weights(result), dict(plain.state_dict())) < 1e-5
    assert result.applied["batch_size"] == 8 and not [
        note for note in result.notes if note.kind == "different_training"
    ]


@pytest.mark.parametrize(
    ("name", "cause"), [("averaging", "averages"), ("routed_through_blocks", "they part at heads.0")]
)
def test_what_sharding_cannot_do_is_refused_by_name(name, cause, work):
    result = work(trial(TARGET, FSDP, {"name": name}, max_epochs=2))
    assert result.status == "unsupported" and cause in result.reason, result.reason


def test_a_term_that_pairs_samples_in_one_step_is_noted_on_ranks(work):
    result = work(trial(TARGET, DDP, {"name": "pairing_in_turn"}, max_epochs=1))
    assert any("Splitting the batch changes the training" in note for note in result.notes)


@pytest.mark.parametrize("workers", [0, 1])
def test_ranks_draw_augmentations_of_their_own(workers, work):
    result = work(trial(f"{rank_projects.__file__}:jittered", DDP, {"workers": workers}, max_epochs=1))
    assert result.status == "ok", result.traceback


@pytest.mark.parametrize("devices", [1, 4])
def test_other_devices_keep_the_global_batch_and_order_of_the_projects_own_two(devices, work):
    def train(settings):
        own = {"trainer": {"devices": 2, "strategy": "ddp_find_unused_parameters_true"}}
        return work(trial(f"{rank_projects.__file__}:own_ranks", settings, recipe=own, max_epochs=2))

    own, other = train(DDP), train({"devices": devices})
    assert distance(weights(other), weights(own)) < 1e-5
    assert own.applied["batch_size"] == other.applied["batch_size"] == 16 and own.applied["devices"] == 2
    assert f"devices={devices} overrides the project's own 2." in other.notes
