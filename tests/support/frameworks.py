"""Tiny real jobs for the Hugging Face Trainer, Lightning and Keras. Each epoch has five steps."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from keepbest.system import devices
from tests.support import standin


def points():
    x = torch.randn(20, 4, generator=torch.Generator().manual_seed(0))
    return x, x.sum(1, keepdim=True)


def roberta():
    from transformers import RobertaConfig, RobertaForMaskedLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return RobertaForMaskedLM(RobertaConfig(vocab_size=30, max_position_embeddings=12, **sizes))


def sentences():
    tokens = torch.randint(3, 30, (20, 6), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in tokens]


def hugging_face_trainer(folder, callbacks, make=roberta, **options):
    from transformers import Trainer, TrainingArguments

    torch.manual_seed(0)
    schedule = {"save_steps": 4, "eval_steps": 4, "eval_strategy": "steps", "logging_steps": 2, "max_steps": 12}
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": not standin.is_installed()}
    arguments = TrainingArguments(
        str(folder), per_device_train_batch_size=4, learning_rate=0.01, **quiet | schedule | options
    )
    return Trainer(make(), arguments, train_dataset=sentences(), eval_dataset=sentences(), callbacks=callbacks)


def lightning_module():
    import lightning

    class Regressor(lightning.LightningModule):
        def __init__(self, width=3):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Sequential(nn.Linear(4, width), nn.Linear(width, 1))

        def training_step(self, batch):
            self.log("loss", loss := nn.functional.mse_loss(self.net(batch[0]), batch[1]))
            return loss

        def validation_step(self, batch):
            self.log("val_loss", nn.functional.mse_loss(self.net(batch[0]), batch[1]))

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.05)
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]

    torch.manual_seed(0)
    return Regressor()


def lightning_hardware():
    """The options that put a Trainer on the CPU, or with `--standin` on the stand-in accelerator."""
    if not standin.is_installed():
        return {"accelerator": "cpu"}
    from lightning.pytorch.accelerators import CPUAccelerator
    from lightning.pytorch.strategies import SingleDeviceStrategy

    accelerator = CPUAccelerator()
    accelerator.setup_device = lambda device: None
    return {"strategy": SingleDeviceStrategy(devices.of_worker(0), accelerator)}


def lightning_fit(folder, callbacks, epochs, resume=None, make=lightning_module, **options):
    import lightning

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False} | lightning_hardware()
    trainer = lightning.Trainer(
        default_root_dir=folder, callbacks=callbacks, max_epochs=epochs, log_every_n_steps=5, **quiet | options
    )
    loader = DataLoader(TensorDataset(*points()), 4)
    trainer.fit(module := make(), loader, loader, ckpt_path=resume)
    return module


def keras_model(**optimizer):
    import keras

    if standin.is_installed():
        standin.adapt_keras()
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Dense(3),
        keras.layers.BatchNormalization(),
        keras.layers.Dropout(0.2),
        keras.layers.Dense(1),
    ]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(keras.optimizers.Adam(0.05, **optimizer), "mse")
    return model


SCORERS = """
import keepbest, torch
from torch.utils.data import TensorDataset
from tests.support import frameworks

class Regression(keepbest.Recipe):
    def dataset(self, split): return TensorDataset(*frameworks.points())
    def eval_step(self, batch): return {"loss": (getattr(self.model, "net", self.model)(batch[0]) - batch[1]).square()}

class Lightning(Regression):
    def setup(self, run): self.model = run.prepare(frameworks.lightning_module())

class Keras(Regression):
    def setup(self, run):
        from keepbest.integrations.keras import Weights
        self.model = run.prepare(Weights(frameworks.keras_model()))

class Roberta(keepbest.Recipe):
    def setup(self, run): self.model = run.prepare(frameworks.roberta())
    def dataset(self, split): return frameworks.sentences()
    def eval_step(self, batch):
        logits = self.model(batch["input_ids"]).logits
        return {"loss": torch.nn.functional.cross_entropy(logits.mT, batch["labels"], reduction="none").mean(1)}
"""


def score_with(project, ref, scorer):
    """The validation loss, from a recipe that has no train_step."""
    (project.folder / "scorers.py").write_text(SCORERS)
    return project.evaluate(ref, recipe=f"scorers.py:{scorer}", split="val").record.metrics["val_loss"]
