"""Train a three-layer CNN on folders of JPEGs, in a plain loop."""

import torch
from photo_job import arguments, cnn, datasets
from torch.nn import functional
from torch.utils.data import DataLoader

args = arguments()
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
parts = datasets(args.data)
train, val = (DataLoader(part, 32, shuffle=part is parts[0], num_workers=args.workers) for part in parts)
model = cnn(len(parts[0].classes)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

for _ in range(args.epochs):
    model.train()
    for images, labels in train:
        images, labels = images.to(device), labels.to(device)
        loss = functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    model.eval()
    total = correct = 0
    with torch.no_grad():
        for images, labels in val:
            images, labels = images.to(device), labels.to(device)
            logits = model(images)
            total += functional.cross_entropy(logits, labels, reduction="sum").item()
            correct += (logits.argmax(1) == labels).sum().item()
print({"val_loss": round(total / len(parts[1]), 4), "val_accuracy": round(correct / len(parts[1]), 4)})
