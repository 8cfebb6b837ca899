"""The combinations of settings that cannot work, and the arithmetic of splitting a batch."""

from collections.abc import Callable
from dataclasses import dataclass

from trainperf.errors import Unsupported
from trainperf.settings import Settings

# Each rule: a test on the settings and the number of ranks that is true for a conflict, and its message.
RULES: list[tuple[Callable[[Settings, int], bool], str]] = [
    (
        lambda s, ranks: ranks // s.num_nodes % s.tensor_parallel != 0,
        "tensor_parallel={s.tensor_parallel} does not divide the devices on a node. Try devices={s.tensor_parallel}.",
    ),
    (
        lambda s, ranks: 1 < s.tensor_parallel < ranks and s.strategy == "ddp",
        "tensor_parallel={s.tensor_parallel} on {ranks} ranks needs strategy=fsdp: DDP cannot hold sharded weights.",
    ),
    (
        lambda s, ranks: s.compile == "reduce-overhead" and ranks > 1 and is_sharded(s),
        "compile=reduce-overhead records CUDA graphs, which cannot follow sharded weights. Try compile=default.",
    ),
    (
        lambda s, ranks: s.accelerator == "mps" and ranks > 1,
        "accelerator=mps has one device. Try devices=1, or accelerator=cpu.",
    ),
    (
        lambda s, ranks: s.accelerator == "cpu" and isinstance(s.devices, tuple),
        "A list of devices names GPUs. With accelerator=cpu, give a count.",
    ),
    (
        lambda s, ranks: s.precision == "int8" and ranks > 1,
        "precision=int8 runs on one device. Try devices=1.",
    ),
]


def is_sharded(settings: Settings) -> bool:
    return settings.strategy == "fsdp" or settings.tensor_parallel > 1


def known_ranks(settings: Settings) -> int | None:
    """The number of ranks in a trial, unless that depends on the machine."""
    devices = settings.devices or 1
    if isinstance(devices, str):
        return None
    return (len(devices) if isinstance(devices, tuple) else devices) * settings.num_nodes


def check_rules(settings: Settings, ranks: int | None, training: bool = True) -> None:
    if training and settings.precision == "int8":
        raise Unsupported("precision=int8 is for inference only. Try `trainperf bench mode=inference`, or bf16.")
    if ranks is None:
        return
    for broken, message in RULES:
        if broken(settings, ranks):
            raise Unsupported(message.format(s=settings, ranks=ranks))
    if settings.batch_size:
        micro = settings.micro_batch_size
        split_batch(settings.batch_size, micro if isinstance(micro, int) else None, ranks // settings.tensor_parallel)


@dataclass(frozen=True)
class Split:
    """One optimizer step's `batch`, as micro-batches of `micro` on each of `ranks` data-parallel ranks."""

    batch: int
    micro: int
    ranks: int = 1

    @property
    def accumulate(self) -> int:
        return self.batch // (self.micro * self.ranks)


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, int(number**0.5) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def split_batch(batch: int, micro: int | None, ranks: int) -> Split:
    """Split exactly, or say which nearby sizes would: rounding would change the maths."""
    unit = (micro or 1) * ranks
    if batch % unit == 0:
        return Split(batch, micro or batch // ranks, ranks)
    larger = f"batch_size={-(-batch // unit) * unit}"
    if micro is None:
        raise Unsupported(f"batch_size={batch} does not split over {ranks} devices. Try {larger}.")
    smaller = ""
    if batch % ranks == 0:
        smaller = f"micro_batch_size={max(n for n in divisors(batch // ranks) if n < micro)} or "
    where = f" on {ranks} devices" if ranks > 1 else ""
    raise Unsupported(f"batch_size={batch} does not split into micro-batches of {micro}{where}. Try {smaller}{larger}.")
