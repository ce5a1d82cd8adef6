"""The manual's recipes for accelerate, Trainer and Lightning, in those libraries on two ranks."""

import json
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import njt
from njt.data import TokenBatchSampler, collate

LENGTHS = [1 + n * n % 23 for n in range(60)]
SAMPLES = [{"ids": [n] * length} for n, length in enumerate(LENGTHS)]
BUDGET, EPOCHS = 32, 3
SEED = 1  # with which a plain greedy plan has more steps in a later epoch than in the first


def loader_of(**options):
    sampler = TokenBatchSampler(LENGTHS, BUDGET, seed=SEED, **options)
    return DataLoader(SAMPLES, batch_sampler=sampler, collate_fn=collate)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.seen = nn.Embedding(len(SAMPLES), 2), []

    def forward(self, ids):
        assert isinstance(ids, njt.JaggedTensor)
        self.seen.append(ids[:, 0].tolist())
        return {"loss": self.table(ids).mean(1).square().mean()}


def under_accelerate(early_loader):
    from accelerate import Accelerator
    from accelerate.data_loader import prepare_data_loader

    accelerator, model = Accelerator(cpu=True), Model()
    with pytest.raises(RuntimeError, match="pass shard=False"):
        next(iter(accelerator.prepare(loader_of())))
    if accelerator.is_main_process:  # the only one that reads, when batches are dispatched
        with pytest.raises(RuntimeError, match="pass shard=False"):
            next(iter(prepare_data_loader(loader_of(), put_on_device=True, dispatch_batches=True)))
    assert early_loader.batch_sampler.world_size == 2  # it was made before the process group
    loader = accelerator.prepare(loader_of(shard=False))
    for _ in range(EPOCHS):
        for batch in loader:
            model(**batch)
    return model.seen


def under_trainer(folder):
    import transformers

    class TokenTrainer(transformers.Trainer):
        shard = False

        def get_train_dataloader(self):
            return self.accelerator.prepare(loader_of(shard=self.shard))

    model = Model()
    arguments = transformers.TrainingArguments(
        folder, num_train_epochs=EPOCHS, use_cpu=True, save_strategy="no", report_to=[]
    )
    trainer = TokenTrainer(model, arguments, train_dataset=SAMPLES)
    trainer.train()
    trainer.shard = True
    with pytest.raises(RuntimeError, match="pass shard=False"):
        trainer.train()
    return model.seen


def under_lightning(folder):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def train_dataloader(self):
            return loader_of()

        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_epochs": EPOCHS}
    options |= {"barebones": True, "default_root_dir": folder}
    module = Module()
    with pytest.raises(TypeError, match="use_distributed_sampler=False"):
        lightning.Trainer(**options).fit(module)
    lightning.Trainer(use_distributed_sampler=False, **options).fit(module)
    return module.model.seen


@pytest.fixture(scope="module")
def seen_by_ranks(torchrun, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    torchrun(__file__, folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_two_ranks_see_each_sample_once_an_epoch_in_a_new_order(seen_by_ranks):
    for library in ("accelerate", "Trainer", "Lightning"):
        first, second = (seen[library] for seen in seen_by_ranks)
        steps = [a + b for a, b in zip(first, second, strict=True)]
        count = len(steps) // EPOCHS
        epochs = [
            [n for s in steps[at : at + count] for n in s] for at in range(0, len(steps), count)
        ]
        assert [*map(sorted, epochs)] == [list(range(len(SAMPLES)))] * EPOCHS, library
        assert len(set(map(tuple, epochs))) == EPOCHS, library
        assert all(sum(LENGTHS[n] for n in batch) <= BUDGET for batch in first + second), library


if __name__ == "__main__":
    seen = {"accelerate": under_accelerate(early_loader=loader_of())}
    with tempfile.TemporaryDirectory() as scratch:
        seen |= {"Trainer": under_trainer(scratch), "Lightning": under_lightning(scratch)}
    (Path(sys.argv[1]) / f"{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()
