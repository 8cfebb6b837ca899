"""Train a three-layer CNN on folders of JPEGs, with Accelerate."""

import torch
from accelerate import Accelerator
from photo_job import arguments, cnn, datasets
from torch.nn import functional
from torch.utils.data import DataLoader

args = arguments()
torch.manual_seed(0)
parts = datasets(args.data)
train, val = (DataLoader(part, 32, shuffle=part is parts[0], num_workers=args.workers) for part in parts)
model = cnn(len(parts[0].classes))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
accelerator = Accelerator()
model, optimizer, train, val = accelerator.prepare(model, optimizer, train, val)

for _ in range(args.epochs):
    model.train()
    for images, labels in train:
        loss = functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()

    model.eval()
    total = correct = 0
    with torch.no_grad():
        for images, labels in val:
            logits = model(images)
            total += functional.cross_entropy(logits, labels, reduction="sum").item()
            correct += (logits.argmax(1) == labels).sum().item()
print({"val_loss": round(total / len(parts[1]), 4), "val_accuracy": round(correct / len(parts[1]), 4)})
