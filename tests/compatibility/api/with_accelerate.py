"""Saves and resumes under Hugging Face Accelerate, and evaluates on the main process alone.

accelerate launch --num_processes 2 with_accelerate.py RUN_FOLDER EPOCHS
"""

import sys

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader, TensorDataset

import shardkeep


def batches(rows: int) -> DataLoader:
    points = torch.randn(rows, 8)
    return DataLoader(TensorDataset(points, (points.sum(1) > 0).long()), batch_size=16)


def main(folder: str, epochs: int) -> None:
    # Without even batches no example is repeated as padding, and the ranks' shares differ.
    accelerator = Accelerator(
        cpu=not torch.cuda.is_available(),
        dataloader_config=DataLoaderConfiguration(even_batches=False),
    )
    torch.manual_seed(0)
    network = torch.nn.Sequential(
        torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Dropout(0.1), torch.nn.Linear(32, 2)
    )
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    model, optimizer, scheduler, training, evaluation = accelerator.prepare(
        network, optimizer, scheduler, batches(384), batches(101)
    )
    torch.manual_seed(accelerator.process_index)

    # In place of accelerator.save_state and load_state.
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "scaler": accelerator.scaler,  # None without float16.
        "rng": shardkeep.PerRank([torch.default_generator, *torch.cuda.default_generators]),
    }
    manager = shardkeep.Manager(folder)
    for epoch in range((manager.restore(state) or 0) + 1, epochs + 1):
        for points, labels in training:
            accelerator.backward(torch.nn.functional.cross_entropy(model(points), labels))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        manager.save(epoch, state)

    # In place of accelerator.gather_for_metrics, which gives every rank a copy on its device.
    network.eval()
    with torch.no_grad():
        outputs = [(network(points), labels) for points, labels in evaluation]
    logits = shardkeep.gather(torch.cat([logits for logits, _ in outputs]))
    labels = shardkeep.gather(torch.cat([labels for _, labels in outputs]))
    if accelerator.is_main_process:
        loss = torch.nn.functional.cross_entropy(logits, labels)
        right = (logits.argmax(1) == labels).sum()
        print(f"{right} of {len(labels)} right, loss {loss:.8f}")
    accelerator.end_training()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
