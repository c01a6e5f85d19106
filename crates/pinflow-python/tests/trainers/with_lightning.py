"""A run that is resumed from a checkpoint sees the batches that the whole run saw from there on."""

import json
from pathlib import Path

import numpy as np
import pytorch_lightning as lightning
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

import pinflow

RECORDS, BATCH_SIZE, EPOCHS = 40, 4, 3


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen = []

    def training_step(self, batch, _):
        self.seen.append(batch.tolist())
        return self.weight.sum()

    def validation_step(self, batch, _):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def on_train_end(self):
        Path(f"seen{self.global_rank}.json").write_text(json.dumps(self.seen))


def fit(ranks, checkpoint=None, callbacks=(), training=None):
    """The batches of each rank."""
    records = np.arange(RECORDS)
    training = training or pinflow.Feed(records, BATCH_SIZE, shuffle=True, framework="torch")
    validation = pinflow.Feed(records[:9], BATCH_SIZE, shard=True, framework="torch")
    lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="auto" if ranks == 1 else "ddp_spawn",
        max_epochs=EPOCHS,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
    ).fit(Model(), training, validation, ckpt_path=checkpoint)
    return [json.loads(Path(f"seen{rank}.json").read_text()) for rank in range(ranks)]


def check(ranks, checkpoints):
    savers = [
        ModelCheckpoint(f"{ranks}", "step{step}", save_top_k=-1, every_n_train_steps=1),
        ModelCheckpoint(f"{ranks}", "end{step}", save_top_k=-1, save_on_train_epoch_end=True),
        ModelCheckpoint(
            f"{ranks}", "val{step}", save_top_k=-1, every_n_epochs=2, save_on_train_epoch_end=False
        ),
    ]
    whole = fit(ranks, callbacks=savers)
    epochs = np.reshape(whole, (ranks, EPOCHS, -1)).swapaxes(0, 1).reshape(EPOCHS, -1)
    assert (np.sort(epochs) == np.arange(RECORDS)).all() and len(
        np.unique(epochs, axis=0)
    ) == EPOCHS
    for kind, step in checkpoints:
        resumed = fit(ranks, f"{ranks}/{kind}step={step}.ckpt")
        assert resumed == [batches[step:] for batches in whole], (kind, step, resumed, whole)
    return len(checkpoints)


if __name__ == "__main__":
    alone = check(1, [("step", 1), ("step", 13), ("step", 20), ("end", 10), ("val", 20)])
    together = check(2, [("step", 7), ("end", 5)])
    try:
        fit(2, training=pinflow.prefetch(torch.utils.data.DataLoader(range(RECORDS))))
    except torch.multiprocessing.ProcessRaisedException as error:
        assert "every rank would see every record" in str(error)
    else:
        raise AssertionError("each rank trained on the whole set")
    print(f"resumed from {alone} checkpoints alone and {together} under DDP")
