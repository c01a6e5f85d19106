"""A run that is resumed from a checkpoint sees the batches that the whole run saw from there on."""

import numpy as np
import torch
import transformers

import pinflow

RECORDS, BATCH_SIZE, EPOCHS = 22, 4, 3
SOURCES = {"x": np.arange(RECORDS), "labels": np.arange(RECORDS) % 2}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen = []

    def forward(self, x, labels):
        self.seen.append(x.tolist())
        return {"loss": (self.weight * labels).sum(), "logits": x}


class Trainer(transformers.Trainer):
    def get_train_dataloader(self):
        return pinflow.Feed(SOURCES, BATCH_SIZE, shuffle=True, framework="torch")

    def get_eval_dataloader(self, eval_dataset=None):
        return pinflow.Feed(SOURCES, BATCH_SIZE, framework="torch")


def trainer():
    options = {"save_steps": 1, "report_to": [], "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments("out", num_train_epochs=EPOCHS, **options)
    return Trainer(
        Model(), arguments, compute_metrics=lambda seen: {"count": len(seen.predictions)}
    )


whole = trainer()
whole.train()
batches = list(whole.model.seen)
epochs = np.concatenate(batches).reshape(EPOCHS, -1)
assert (np.sort(epochs) == np.arange(RECORDS)).all() and len(np.unique(epochs, axis=0)) == EPOCHS
assert whole.evaluate()["eval_count"] == RECORDS
steps = [2, 6, 8]
for step in steps:
    resumed = trainer()
    resumed.train(resume_from_checkpoint=f"out/checkpoint-{step}")
    assert resumed.model.seen == batches[step:], (step, resumed.model.seen, batches)
print(f"resumed from {len(steps)} checkpoints")
