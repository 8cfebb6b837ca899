"""Micro-batches give the whole batch's training, and nothing outside the step can tell that there were any."""

import copy
import csv
import functools
import queue
import warnings

import lightning
import losses
import projects
import pytest
import torch
from helpers import QUIET, distance, fit
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback, ModelCheckpoint
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import trainperf
from trainperf import Unsupported
from trainperf._utils.step import copy_batch
from trainperf.records.applied import Ledger

MICRO = {"micro_batch_size": 4}


def assert_same_training(build, settings=MICRO, tolerance=2e-6, **arguments):
    (module, trainer), (plain, plain_trainer) = fit(build, settings, **arguments), fit(build, **arguments)
    assert distance(module, plain) <= tolerance and not trainer.notes
    assert trainer.callback_metrics.keys() == plain_trainer.callback_metrics.keys()
    for name, value in plain_trainer.callback_metrics.items():
        assert float(trainer.callback_metrics[name]) == pytest.approx(float(value), rel=1e-4, abs=1e-6), name
    return module, plain


@pytest.mark.parametrize("micro", [1, 4])
@pytest.mark.parametrize("name", losses.DECOMPOSABLE)
def test_the_pieces_of_a_loss_add_up(name, micro):
    build = functools.partial(losses.scored, name)
    module, plain = assert_same_training(build, {"micro_batch_size": micro})
    assert module.returned == pytest.approx(plain.returned, rel=1e-4, abs=1e-6)
    lightning.seed_everything(0)
    assert distance(plain, build()[0]) > 1e-3


def test_a_penalty_that_starts_at_zero_counts_once(monkeypatch):
    def anchored(module, out, y):
        return out.square().mean() + 0.5 * (module.net[0].weight - module.start).square().sum()

    def build():
        module, loader = losses.scored("anchored")
        module.start = module.net[0].weight.detach().clone()
        return module, loader

    monkeypatch.setitem(losses.LOSSES, "anchored", anchored)
    assert_same_training(build, MICRO)


def test_a_batch_that_can_be_called_is_copied_too():
    class Graphs:
        def __init__(self, x):
            self.x = x

        def __call__(self):
            return self.x

        def clone(self):
            return Graphs(self.x.clone())

    batch = Graphs(torch.zeros(2))
    copy_batch([batch])[0].x.add_(1)
    assert not batch.x.any()


@pytest.mark.parametrize("name", losses.COUPLED)
def test_a_loss_that_cannot_add_up_is_found_out(name):
    with pytest.warns(UserWarning, match="Splitting the batch changes the training"):
        _, trainer = fit(functools.partial(losses.scored, name), MICRO)
    assert [note.kind for note in trainer.trainperf.ledger.notes] == ["different_training"]


@pytest.mark.parametrize(
    "build",
    [
        *(functools.partial(losses.scored, name) for name in ("top_four", "ramped_pairing", "pairing_in_turn")),
        projects.batchnorm_cnn,
    ],
)
def test_under_a_strict_guard_micro_batches_step_aside_in_time(build):
    with pytest.warns(UserWarning, match="micro_batch_size=4 is switched off"):
        module, trainer = fit(build, MICRO | {"guard": "strict"})
    assert distance(module, fit(build)[0]) < 2e-6
    assert [note.kind for note in trainer.trainperf.ledger.notes] == ["switched_off"]


@pytest.mark.parametrize("name", ["ignored", "ramped_sum"])
def test_no_check_takes_more_samples_than_a_micro_batch(name):
    sizes = queue.SimpleQueue()  # which a replay does not put back

    def build():
        module, loader = losses.scored(name)
        module.net.register_forward_pre_hook(lambda _, args: sizes.put(len(args[0])))
        return module, loader

    fit(build, MICRO, max_epochs=3)
    assert max(sizes.get() for _ in range(sizes.qsize())) == 4


@pytest.mark.parametrize("name", ["smoothed", "masked_clamped", "mask_inside_sum", "two_counts", "gradient_penalty"])
def test_the_experiment_works_without_the_activations(name, monkeypatch):
    def penalty(module, out, y):
        (slope,) = torch.autograd.grad(out.tanh().sum(), out, create_graph=True)
        return slope.square().sum() / 10

    monkeypatch.setitem(losses.LOSSES, "gradient_penalty", penalty)
    monkeypatch.setattr("trainperf.techniques.micro_batches.experiment._LARGE_ELEMENTS", 1)
    assert_same_training(functools.partial(losses.scored, name))


def test_what_a_step_sends_straight_to_its_logger_arrives():
    class Direct(projects.Supervised):
        def training_step(self, batch, batch_idx):
            self.logger.log_metrics({"rows": len(batch[0])})
            return super().training_step(batch, batch_idx)

    logger = lightning.pytorch.loggers.CSVLogger(".")
    fit(lambda: (Direct(nn.Linear(6, 4)), projects.loaders(6, count=24)[0]), MICRO, logger=logger, max_epochs=1)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        assert sum(float(row["rows"] or 0) for row in csv.DictReader(file)) == 24


def test_a_step_that_comes_to_need_its_whole_batch_gets_it():
    class Grouping(projects.Supervised):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return loss + self(batch[0]).view(8, 4).square().mean() if self.global_step >= 3 else loss

    def build():
        return Grouping(nn.Linear(6, 4)), projects.loaders(6, count=24)[0]

    with pytest.warns(UserWarning, match="micro_batch_size=4 is switched off.*RuntimeError: shape"):
        module, _ = fit(build, MICRO)
    assert distance(module, fit(build)[0]) < 2e-6


def test_a_batch_that_cannot_be_cut_late_in_the_run_is_taken_whole():
    class Wrapped(projects.Supervised):
        def on_after_batch_transfer(self, batch, _):
            return (lambda: batch) if self.global_step >= 2 else batch

        def training_step(self, batch, batch_idx):
            return super().training_step(batch() if callable(batch) else batch, batch_idx)

    def build():
        return Wrapped(nn.Linear(6, 4)), projects.loaders(6)[0]

    with pytest.warns(UserWarning, match="micro_batch_size=4 is switched off"):
        module, _ = fit(build, MICRO)
    assert distance(module, fit(build)[0]) < 2e-6


@pytest.mark.parametrize("name", ["noisy", "dropped"])
def test_randomness_in_the_step_is_not_taken_for_coupling(name):
    _, trainer = fit(functools.partial(losses.scored, name), MICRO)
    assert not trainer.notes


@pytest.mark.parametrize("name", ["ignored", "two_counts", "sum_and_mean"])
def test_within_the_projects_own_accumulation(name):
    def attached(**arguments):
        lightning.seed_everything(0)
        module, loader = losses.scored(name)
        trainperf.attach(lightning.Trainer(**QUIET, **arguments), trainperf.Settings(**MICRO)).fit(module, loader)
        return module

    for arguments in ({"accumulate_grad_batches": 2}, {"callbacks": [GradientAccumulationScheduler({1: 3})]}):
        plain, _ = fit(functools.partial(losses.scored, name), **arguments)
        assert distance(attached(max_epochs=2, **arguments), plain) < 2e-6


def test_fp16_scales_every_piece_alike():
    build = functools.partial(losses.scored, "ignored")
    assert distance(fit(build, MICRO | {"precision": "fp16"})[0], fit(build)[0]) < 2e-3


def test_hooks_and_counters_see_whole_batches():
    def run(settings):
        calls = []

        def hook(name):
            def record(trainer, module, *args):
                sizes = [len(arg[0]) for arg in args if isinstance(arg, list)]
                numbers = [arg for arg in args if isinstance(arg, int)]
                norm = sum(float(p.grad.norm()) for p in module.parameters()) if name == "on_after_backward" else 0
                calls.append((name, sizes, numbers, trainer.global_step, trainer.num_training_batches, round(norm, 4)))

            return record

        names = "train_batch_start before_zero_grad before_backward after_backward before_optimizer_step"
        names += " train_batch_end validation_start validation_batch_start train_epoch_end"
        watcher = LambdaCallback(**{f"on_{name}": hook(f"on_{name}") for name in names.split()})
        arguments = {"val_check_interval": 2, "check_val_every_n_epoch": None, "reload_dataloaders_every_n_epochs": 1}
        fit(projects.mlp, settings, callbacks=[watcher], max_epochs=3, limit_val_batches=1, **arguments)
        return calls

    assert run({"micro_batch_size": 2}) == run(None)


def test_lbfgs_evaluates_the_whole_batch_each_time():
    class Quasi(projects.Supervised):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), 0.3, max_iter=3, line_search_fn="strong_wolfe")

    assert_same_training(lambda: (Quasi(nn.Linear(6, 4)), projects.loaders(6, count=64, batch=64)[0]), tolerance=1e-4)


def test_what_a_step_logs_and_returns_covers_the_batch():
    class Telling(projects.Supervised):
        def training_step(self, batch, batch_idx):
            logits = self(batch[0])
            loss = F.cross_entropy(logits, batch[1], reduction="sum")
            self.log("loss", loss.item(), on_epoch=True)
            self.log("doubled", 2 * loss)
            self.log_dict({"mean": logits.mean(), "index": float(batch_idx)}, on_epoch=True, batch_size=len(logits))
            self.log("top", logits.max(), reduce_fx="max", on_step=False, on_epoch=True)
            return {"loss": loss, "logits": logits, "rows": len(logits), "labels": batch[1].tolist()}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert outputs["labels"] == batch[1].tolist() and outputs["rows"] == len(outputs["logits"]) == len(batch[1])

    assert_same_training(lambda: (Telling(projects.mlp()[0].model, 0.005), projects.loaders(6)[0]))


def test_state_that_a_step_advances_moves_once_for_each_batch():
    class Taught(projects.Supervised):
        def __init__(self):
            super().__init__(nn.Linear(6, 4))
            self.teacher, self.calls, self.rows = copy.deepcopy(self.model).requires_grad_(False), 0, 0

        def training_step(self, batch, batch_idx):
            self.calls, self.rows = self.calls + 1, self.rows + len(batch[0])
            for old, new in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
                old.data.lerp_(new.data, 0.3)
            return super().training_step(batch, 0) + self.calls * F.mse_loss(self(batch[0]), self.teacher(batch[0]))

    module, _ = assert_same_training(lambda: (Taught(), projects.loaders(6)[0]))
    assert (module.calls, module.rows) == (6, 42)


def test_a_step_that_remembers_its_samples_is_named():
    class Centring(projects.Supervised):
        centre = 0

        def training_step(self, batch, batch_idx):
            logits = self(batch[0]) - self.centre
            self.centre = logits.detach().mean(0)
            return F.cross_entropy(logits, batch[1])

    with pytest.warns(UserWarning, match="changes centre from its samples"):
        fit(lambda: (Centring(nn.Linear(6, 4)), projects.loaders(6)[0]), MICRO)


def ragged(collate, step, size=8):
    class Reader(projects.Supervised):
        def training_step(self, batch, batch_idx):
            return step(self.model, batch)

    rows = [(torch.randn(int(length), 3), torch.randint(4, ())) for length in torch.randint(1, 9, (21,))]
    return Reader(nn.ModuleList([nn.GRU(3, 4), nn.Linear(3, 4)])), DataLoader(rows, size, collate_fn=collate)


def _labels(rows):
    return torch.stack([label for _, label in rows])


def _padded(rows):
    steps = nn.utils.rnn.pad_sequence([row for row, _ in rows])
    return {"steps": steps, "lengths": [len(row) for row, _ in rows], "labels": _labels(rows)}


def _repacked(model, batch):
    packed = nn.utils.rnn.pack_padded_sequence(batch["steps"], batch["lengths"], enforce_sorted=False)
    states = nn.utils.rnn.pad_packed_sequence(model[0](packed)[0])[0]
    return F.cross_entropy((states * batch["steps"][..., :1]).sum(0), batch["labels"])


def _graphs(rows):
    owner = torch.cat([torch.full((len(row),), i) for i, (row, _) in enumerate(rows)])
    return torch.cat([row for row, _ in rows]), owner, _labels(rows)


BATCHES = {
    "reads its padding": (_padded, lambda model, b: F.cross_entropy(model[0](b["steps"])[0].mean(0), b["labels"])),
    "packs its padding": (_padded, _repacked),
    "packed": (
        lambda rows: (nn.utils.rnn.pack_sequence([row for row, _ in rows], False), _labels(rows)),
        lambda model, b: F.cross_entropy(model[0](b[0])[1][0], b[1]),
    ),
    "graphs": (
        _graphs,
        lambda model, b: F.cross_entropy(torch.zeros(len(b[2]), 4).index_add(0, b[1], model[1](b[0])), b[2]),
    ),
    "nodes": (_graphs, lambda model, b: F.mse_loss(model[1](b[0]), b[2][b[1], None].expand(-1, 4).float())),
    "lists": (
        lambda rows: tuple(zip(*rows, strict=True)),
        lambda model, b: sum(F.cross_entropy(model[1](x).mean(0), y) for x, y in zip(*b, strict=True)) / len(b[0]),
    ),
}


@pytest.mark.parametrize("workers", [None, 1])
@pytest.mark.parametrize("name", BATCHES)
def test_batches_of_other_shapes(name, workers):
    assert_same_training(functools.partial(ragged, *BATCHES[name]), MICRO | {"workers": workers})


def test_auto_measures_a_batch_that_cannot_be_sliced():
    def build():
        module, loader = ragged(*BATCHES["graphs"])
        module.model[1].register_forward_hook(lambda _, args, output: output.repeat(1, 999).tanh()[:, :4])
        return module, loader

    whole = fit(build, {})[1].metrics["memory/peak_mb"] * 2**20
    module, trainer = fit(build, {"micro_batch_size": "auto"}, memory_budget=f"{int(0.8 * whole)}B")
    assert trainer.applied["micro_batch_size"] < trainer.applied["batch_size"]
    assert distance(module, fit(build)[0]) < 2e-6


def test_a_batch_that_is_mixed_as_a_whole_stays_mixed():
    def mixed(rows):
        inputs, labels = torch.utils.data.default_collate(rows)
        return inputs.lerp(inputs.flip(0), float(torch.rand(()))), labels

    assert_same_training(lambda: (projects.mlp()[0], projects.loaders(6, collate_fn=mixed)[0]))


def test_a_pair_of_two_samples_is_not_taken_for_two_samples():
    assert_same_training(lambda: projects.mlp(count=7, batch=2), {"micro_batch_size": 1})


def test_a_step_that_fails_on_one_sample_can_be_split_in_twos():
    class Squeezing(projects.Supervised):
        def training_step(self, batch, batch_idx):
            return F.binary_cross_entropy_with_logits(self(batch[0]).squeeze(), batch[1] / 3, reduction="sum")

    assert_same_training(
        lambda: (Squeezing(nn.Linear(6, 1)), projects.loaders(6, count=16)[0]), {"micro_batch_size": 2}
    )


class Resuming(DataLoader):
    """Saves its place in the epoch."""

    position = start = 0

    def __iter__(self):
        start, self.start = self.start, 0
        for self.position, batch in enumerate(super().__iter__(), 1):
            if self.position > start:
                yield batch

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]


@pytest.mark.parametrize(("before", "after"), [(MICRO, MICRO), (None, MICRO), (MICRO, None)])
def test_a_checkpoint_within_an_epoch_resumes_with_or_without_micro_batches(before, after):
    def build():
        module, train, _ = projects.mlp(count=45)
        return module, Resuming(train.dataset, 8)

    saver = ModelCheckpoint(".", "middle", every_n_train_steps=2)
    fit(build, before, max_steps=2, enable_checkpointing=True, callbacks=[saver])
    lightning.seed_everything(0)
    module, loader = build()
    trainer = lightning.Trainer(**QUIET, max_epochs=2)
    with warnings.catch_warnings(action="ignore"):
        (trainperf.attach(trainer, trainperf.Settings(**after)) if after else trainer).fit(
            module, loader, ckpt_path="middle.ckpt"
        )
    assert trainer.global_step == 12 and distance(module, fit(build)[0]) < 1e-6


def test_a_step_that_pulls_its_own_batches_is_refused():
    class Pulling(projects.Supervised):
        def training_step(self, dataloader_iter):
            return super().training_step(next(dataloader_iter)[0], 0)

    with pytest.raises(Unsupported, match="dataloader_iter"):
        fit(lambda: (Pulling(nn.Linear(6, 4)), DataLoader(TensorDataset(torch.ones(8, 6)), 8)), MICRO)


def test_under_exec_manual_optimization_goes_ahead_without_micro_batches(monkeypatch):
    class Manual(projects.Supervised):
        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()

    def build():
        module = Manual(nn.Linear(6, 4))
        module.automatic_optimization = False
        return module, projects.loaders(6)[0]

    monkeypatch.setattr(Ledger, "skips_failures", property(lambda _: True, lambda *_: None))
    with pytest.warns(UserWarning, match="switched off.*needs automatic optimization"):
        module, _ = fit(build, MICRO)
    assert distance(module, fit(build)[0]) == 0


def test_batch_norm_that_thaws_later_is_noted_then():
    def thaw(trainer, module):
        module.train(trainer.current_epoch > 0)

    for epochs in (1, 2):
        _, trainer = fit(
            projects.batchnorm_cnn, MICRO, callbacks=[LambdaCallback(on_train_epoch_start=thaw)], max_epochs=epochs
        )
        assert len(trainer.notes) == epochs - 1


def test_a_collate_function_that_leaves_samples_out():
    def without_the_last_class(rows):
        return torch.utils.data.default_collate([row for row in rows if row[1] != 3])

    def build():
        rows = TensorDataset(torch.randn(24, 6), torch.tensor([0, 1, 2, 0] * 3 + [1, 3, 2, 0] * 3))
        return projects.mlp()[0], DataLoader(rows, 8, collate_fn=without_the_last_class)

    assert_same_training(build)


def test_lightnings_learning_rate_finder_sees_the_same_losses():
    def curve(settings):
        lightning.seed_everything(0)
        module, train, _ = projects.mlp()
        trainer = trainperf.attach(lightning.Trainer(**QUIET, accelerator="cpu"), trainperf.Settings(**settings))
        return lightning.pytorch.tuner.Tuner(trainer).lr_find(module, train, num_training=6, max_lr=0.1).results["loss"]

    assert curve(MICRO) == pytest.approx(curve({}), rel=1e-4)


@pytest.mark.parametrize("name", ["ignored", "masked", "two_counts", "mask_inside_sum"])
def test_a_loss_that_diverges_still_shows_it(name):
    class Diverging(losses.Scored):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (float("nan") if self.global_step == 2 else 1)

    module, _ = fit(lambda: (Diverging(name), losses.scored(name)[1]), MICRO, max_epochs=1)
    assert [loss != loss for loss in module.returned] == [False, False, True] and module.net[0].weight.isnan().all()
