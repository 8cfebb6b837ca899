"""Train a small BERT to tell the topic of a short sentence, with Fabric."""

import torch
from lightning import Fabric
from text_job import arguments, bert, datasets
from torch.utils.data import DataLoader

args = arguments()
torch.manual_seed(0)
parts = datasets(args.samples)
train, val = (DataLoader(part, 32, shuffle=part is parts[0]) for part in parts)
model = bert()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.01)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, args.epochs * len(train))
fabric = Fabric(devices=1)
fabric.launch()
model, optimizer = fabric.setup(model, optimizer)
train, val = fabric.setup_dataloaders(train, val)

for _ in range(args.epochs):
    model.train()
    for batch in train:
        loss = model(**batch).loss
        optimizer.zero_grad()
        fabric.backward(loss)
        optimizer.step()
        scheduler.step()

    model.eval()
    total = correct = 0
    with torch.no_grad():
        for batch in val:
            output = model(**batch)
            total += output.loss.item() * len(output.logits)
            correct += (output.logits.argmax(1) == batch["labels"]).sum().item()
print({"val_loss": round(total / len(parts[1]), 4), "val_accuracy": round(correct / len(parts[1]), 4)})
