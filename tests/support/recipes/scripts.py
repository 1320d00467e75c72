"""Scripts with a callback, which cut their splits by whatever the global generators hold once the model is built."""

import os

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import keepbest


def points():
    x = torch.randn(120, 4, generator=torch.Generator().manual_seed(0))
    return x, (x.sum(1) > 0).long()


def tell(found):
    """What the trainer itself makes of the test data, with the last weights."""
    np.savez(os.environ["OWN_SCORES"], **found)


def with_lightning(params):
    import lightning
    import torchmetrics

    from keepbest.integrations.lightning import KeepbestCallback

    class Points(lightning.LightningDataModule):
        def setup(self, stage):
            if not hasattr(self, "parts"):
                order = torch.Generator().manual_seed(int(os.environ["CUT"])) if "CUT" in os.environ else None
                self.parts = random_split(TensorDataset(*points()), [56, 32, 32], order or torch.default_generator)

        def train_dataloader(self):
            return DataLoader(self.parts[0], 8, shuffle=True)

        def val_dataloader(self):
            return DataLoader(self.parts[1], 8)

        def test_dataloader(self):
            return DataLoader(self.parts[2], 8)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(4, 2)
            self.accuracy, self.test_f1 = torchmetrics.Accuracy("binary"), torchmetrics.F1Score("binary")

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch, index):
            self.log("val_loss", self.training_step(batch))

        def test_step(self, batch, index):
            guesses = self.net(batch[0]).argmax(1)
            self.accuracy(guesses, batch[1])
            self.test_f1.update(guesses, target=batch[1])
            self.log_dict({"test_loss": (loss := self.training_step(batch)), "test_root": loss.sqrt()})
            self.log("test_acc", self.accuracy)

        def on_test_epoch_end(self):
            self.log("test_f1", self.test_f1.compute())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), params.get("lr", 0.1))

    module, datamodule = Module(), Points()
    with keepbest.open_run() as run, (callback := KeepbestCallback(run)).resuming() as file:
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
        trainer = lightning.Trainer(max_epochs=params["epochs"], callbacks=[callback], **quiet)
        trainer.fit(module, datamodule, ckpt_path=file)
    tell(trainer.test(module, datamodule, verbose=False)[0])


def with_the_trainer():
    import transformers

    from keepbest.integrations.transformers import KeepbestCallback

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=30, **sizes))
    rows = [{"input_ids": row, "labels": row[0] % 2, "name": "unused"} for row in torch.randint(30, (96, 6))]
    train, val, test = random_split(rows, [32, 32, 32])

    def scores(found):
        return {"median": float(np.median(found.predictions[:, 0] * found.label_ids + found.predictions[:, 1]))}

    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "save_strategy": "no", "learning_rate": 0.01}
    arguments = transformers.TrainingArguments(os.environ["OWN_SCORES"] + ".out", eval_strategy="epoch", **quiet)
    trainer = transformers.Trainer(model, arguments, train_dataset=train, eval_dataset=val, compute_metrics=scores)
    with keepbest.open_run() as run, (callback := KeepbestCallback(run, test_data=test)).resuming() as folder:
        trainer.add_callback(callback)
        trainer.train(resume_from_checkpoint=folder)
    tell({key: value for key, value in trainer.predict(test).metrics.items() if key in ("test_loss", "test_median")})


def with_keras():
    import keras

    from keepbest.integrations.keras import KeepbestCallback

    net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, "sigmoid")])
    net.compile("adam", "binary_crossentropy", metrics=["accuracy", keras.metrics.AUC(name="auc")])
    order = np.random.permutation(120)
    x, y = (part.numpy()[order] for part in points())
    with keepbest.open_run() as run:
        callback = KeepbestCallback(run, test_data=(x[80:], y[80:]))
        options = {"validation_split": 0.25, "verbose": 0, "initial_epoch": callback.restore(net)}
        net.fit(x[:80], y[:80], epochs=2, callbacks=[callback], **options)
    tell({f"test_{key}": value for key, value in net.evaluate(x[80:], y[80:], return_dict=True, verbose=0).items()})
