"""Small projects for `selftest`. All use SGD, under which a wrong gradient shows in the weights."""

import multiprocessing.util
import tempfile
from pathlib import Path
from typing import Any, ClassVar

import lightning
import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision import transforms

from trainperf.data import ImageFolderDataModule
from trainperf.techniques import convolution, matmul

_CLASSES = 4


class SmallClassifier(lightning.LightningModule):
    tensor_parallel_plan: ClassVar = {"model.*.up": "colwise", "model.*.down": "rowwise"}

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.model = nn.Sequential(*layers)
        # cuDNN's TF32, which torch allows by default, rounds so coarsely that it would hide small faults.
        torch.backends.cudnn.allow_tf32 = False

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.model(inputs)

    def logits(self, inputs: torch.Tensor) -> torch.Tensor:
        return self(inputs)

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        return functional.cross_entropy(self.logits(batch[0]), batch[1])

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.log("val_loss", functional.cross_entropy(self.logits(batch[0]), batch[1]), batch_size=len(batch[1]))

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def _loaders(shape: tuple[int, ...], batch: int, samples: int = 21) -> tuple[DataLoader[Any], DataLoader[Any]]:
    """21 samples leave a last batch that is short and odd."""
    train, val = (TensorDataset(torch.randn(n, *shape), torch.randint(_CLASSES, (n,))) for n in (samples, 8))
    return DataLoader(train, batch, shuffle=True), DataLoader(val, batch)


class _ResidualConv(nn.Module):
    def __init__(self, batch_norm: bool, dropout: float) -> None:
        super().__init__()
        self.watched = nn.Conv2d(8, 8, 3, padding=1)
        self.norm = nn.BatchNorm2d(8) if batch_norm else nn.GroupNorm(2, 8)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.dropout(functional.gelu(self.norm(self.watched(x))))


def cnn(batch_norm: bool = True, dropout: float = 0.0, batch: int = 8, validates: bool = True) -> tuple[Any, ...]:
    blocks = [_ResidualConv(batch_norm, dropout) for _ in range(3)]
    head = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, _CLASSES)
    return SmallClassifier(nn.Conv2d(3, 8, 3), *blocks, *head), *_loaders((3, 12, 12), batch)[: 2 if validates else 1]


class _MLPBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(torch.tanh(self.up(x)))


def mlp(samples: int = 21) -> tuple[Any, ...]:
    return SmallClassifier(_MLPBlock(8), _MLPBlock(8), nn.Linear(8, _CLASSES)), *_loaders((8,), 8, samples)


def wide_mlp() -> tuple[Any, ...]:
    matmul.INSTRUCTION_SETS.add(torch.backends.cpu.get_cpu_capability())  # to check it even where it gains nothing
    head = nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(50, _CLASSES)
    return SmallClassifier(_MLPBlock(256), *head), *_loaders((50, 256), 8)


def wide_cnn() -> tuple[Any, ...]:
    convolution.DIRECT_WITH_AVX512 = 1  # likewise
    layers = nn.Conv2d(3, 128, 3), nn.Tanh(), nn.Conv2d(128, 128, 3, padding=1), nn.Tanh(), nn.AdaptiveAvgPool2d(1)
    return SmallClassifier(*layers, nn.Flatten(), nn.Linear(128, _CLASSES)), *_loaders((3, 18, 18), 8)


class _NormBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.watched, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(self.watched(self.up(self.norm(x))))


def normed() -> tuple[Any, ...]:
    return SmallClassifier(_NormBlock(), _NormBlock(), nn.Linear(8, _CLASSES)), *_loaders((8,), 8)


class InParts(SmallClassifier):
    """Its steps call each layer by itself, so that each is compiled separately and gets a CUDA graph of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.head = _MLPBlock(8), _MLPBlock(8), nn.Linear(8, _CLASSES)

    def logits(self, inputs: torch.Tensor) -> torch.Tensor:
        hidden = self.first(inputs)
        return self.head(self.second(hidden) + hidden)


def mlp_in_parts(samples: int) -> tuple[Any, ...]:
    return InParts(), *_loaders((8,), 8, samples)


class _AttentionBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.watched = nn.Linear(32, 3 * 32)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.watched(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return x + functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


def transformer() -> tuple[Any, ...]:
    """Its heads have a size that every attention kernel takes."""
    return SmallClassifier(_AttentionBlock(), _AttentionBlock(), nn.Flatten(), nn.Linear(8 * 32, _CLASSES)), *_loaders(
        (8, 32), 8
    )


class _Recurrent(nn.GRU):
    def forward(self, x: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return super().forward(x)[0]


class _Harmed(SmallClassifier):
    """From step `start` on, its gradient has the wrong sign in 16 bits, as from a faulty kernel."""

    start: int | None = None

    def logits(self, inputs: torch.Tensor) -> torch.Tensor:
        logits = self(inputs)
        is_harmed = self.start is not None and self.global_step >= self.start and logits.dtype != torch.float32
        return 2 * logits.detach() - logits if is_harmed else logits


def with_dropout(recurrent: bool = False, harm_from: int | None = None) -> tuple[Any, ...]:
    """A GPU draws the masks of plain dropout, of attention and of a recurrent layer in three different ways."""
    attention = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.1, batch_first=True)
    mixer = _Recurrent(32, 32, 2, batch_first=True, dropout=0.1) if recurrent else attention
    layers = nn.Conv2d(3, 8, 3), _ResidualConv(True, 0.1), nn.Flatten(2), mixer, nn.Flatten()
    module = _Harmed(*layers, nn.Linear(8 * 32, _CLASSES))
    module.start = harm_from
    return module, _loaders((3, 6, 10), 32, 12 * 32)[0]


def deep() -> tuple[Any, ...]:
    """Nearly all its memory is activations: about 100 MB in 16 bits."""
    layers = nn.Linear(8, 64), *(nn.Softsign() for _ in range(32)), nn.AdaptiveAvgPool2d((1, 8)), nn.Flatten()
    return SmallClassifier(*layers, nn.Linear(8, _CLASSES)), _loaders((256, 8), 32, 3 * 32)[0]


class _MaskedAttentionBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.watched = nn.Linear(16, 3 * 16)

    def forward(self, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        query, key, value = self.watched(x)[:, None].chunk(3, -1)
        return x + functional.scaled_dot_product_attention(query, key, value, mask[:, None, None])[:, 0]


class Sentences(SmallClassifier):
    """Its batches are tokens, their mask and the classes."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, 16), nn.Linear(16, _CLASSES)
        self.blocks = nn.ModuleList([_MaskedAttentionBlock(), _MaskedAttentionBlock()])

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = block(hidden, mask)
        return self.head(hidden[:, 0])

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        return functional.cross_entropy(self(*batch[:2]), batch[2])

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.log("val_loss", self.training_step(batch, batch_idx), batch_size=len(batch[2]))


def sentences() -> tuple[Any, ...]:
    """Of 3 to 7 tokens, padded to 32."""
    mask = torch.arange(32) < torch.randint(3, 8, (24, 1))
    samples = TensorDataset(torch.randint(1, 20, (24, 32)) * mask, mask, torch.randint(_CLASSES, (24,)))
    return Sentences(), DataLoader(samples, 8, shuffle=True), DataLoader(samples, 8)


def linear_probe() -> tuple[Any, ...]:
    backbone = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 256)).requires_grad_(False)
    return SmallClassifier(backbone, nn.Linear(256, _CLASSES)), *_loaders((8,), 8, 24)


class _Tagger(SmallClassifier):
    def logits(self, inputs: torch.Tensor) -> torch.Tensor:
        return self(inputs).transpose(1, 2)


def few_labels() -> tuple[Any, ...]:
    """Of 16 tokens, two have a label."""
    tokens = torch.randint(20, (24, 16))
    samples = TensorDataset(tokens, tokens.where(torch.arange(16) % 8 == 3, -100))
    return _Tagger(nn.Embedding(20, 16), nn.Linear(16, 1000)), DataLoader(samples, 8, True), DataLoader(samples, 8)


def _photo_folder() -> Path:
    root = Path(tempfile.mkdtemp(dir=multiprocessing.util.get_temp_dir()))  # it goes when the fork server does
    for seed in range(2 * _CLASSES):
        file = root / ("train", "val")[seed // _CLASSES] / str(seed % _CLASSES) / "photo.jpg"
        file.parent.mkdir(parents=True)
        coarse = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8))
        coarse.resize((60, 45), Image.Resampling.BICUBIC).save(file, quality=92)
    return root


def photos() -> tuple[Any, ...]:
    return cnn(batch_norm=False)[0], ImageFolderDataModule(_photo_folder(), 12, batch_size=2)


class OwnPhotos(Dataset[Any]):
    """A dataset as users write it."""

    def __init__(self) -> None:
        self.files = sorted(_photo_folder().glob("*/*/*.jpg"))
        augmenting = [transforms.Resize(16), transforms.RandomCrop(12), transforms.RandomHorizontalFlip()]
        self.transform = transforms.Compose([*augmenting, transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        image = self.transform(Image.open(self.files[index]).convert("RGB"))
        return image, int(self.files[index].parent.name)


def own_photos() -> tuple[Any, ...]:
    return cnn(batch_norm=False)[0], DataLoader(OwnPhotos(), 4, shuffle=True)


class _Ballast(nn.Module):
    """Keeps one square matrix for the backward pass. It is random, so that no compiler can compute it again."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mixed = torch.rand(self.side, self.side, device=x.device) @ x.flatten().repeat(self.side // x.numel())
        return x + mixed.view(-1, *x.shape).mean(0) / self.side


def ballast(side: int) -> tuple[Any, ...]:
    return SmallClassifier(nn.Linear(8, 8), _Ballast(side), nn.Linear(8, _CLASSES)), _loaders((8,), 8, 16)[0]


class Busy(SmallClassifier):
    """A step's time goes to `products` equal matrix products. On a GPU the host queues them far faster than that."""

    def __init__(self, products: int) -> None:
        super().__init__(nn.Linear(8, _CLASSES))
        self.products = products

    def on_train_start(self) -> None:
        side = 4096 if self.device.type == "cuda" else 448
        self.factor, self.product = torch.randn(2, side, side, device=self.device)

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        for _ in range(self.products):
            torch.mm(self.factor, self.factor, out=self.product)
        return super().training_step(batch, batch_idx)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        # A copy from memory that is not pinned would wait for the queue, which is to be as long as it can.
        return [(part.pin_memory() if device.type == "cuda" else part).to(device, non_blocking=True) for part in batch]


def busy(products: int) -> tuple[Any, ...]:
    return Busy(products), _loaders((8,), 8, 8000)[0]
