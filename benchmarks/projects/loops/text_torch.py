"""Train a small BERT to tell the topic of a short sentence, in a plain loop."""

import torch
from text_job import arguments, bert, datasets
from torch.utils.data import DataLoader

args = arguments()
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
parts = datasets(args.samples)
train, val = (DataLoader(part, 32, shuffle=part is parts[0]) for part in parts)
model = bert().to(device)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.01)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, args.epochs * len(train))

for _ in range(args.epochs):
    model.train()
    for batch in train:
        batch = {name: tensor.to(device) for name, tensor in batch.items()}
        loss = model(**batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()

    model.eval()
    total = correct = 0
    with torch.no_grad():
        for batch in val:
            batch = {name: tensor.to(device) for name, tensor in batch.items()}
            output = model(**batch)
            total += output.loss.item() * len(output.logits)
            correct += (output.logits.argmax(1) == batch["labels"]).sum().item()
print({"val_loss": round(total / len(parts[1]), 4), "val_accuracy": round(correct / len(parts[1]), 4)})
