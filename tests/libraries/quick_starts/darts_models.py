"""Darts: N-BEATS on a sine wave, saved and loaded, and once more with callbacks."""

import json

from darts.models import NBEATSModel
from darts.utils.callbacks import TFMProgressBar
from darts.utils.timeseries_generation import sine_timeseries
from pytorch_lightning.callbacks.early_stopping import EarlyStopping

train, validation = sine_timeseries(length=100).astype("float32").split_before(0.7)
options = {"num_stacks": 2, "layer_widths": 16, "n_epochs": 2, "batch_size": 8, "random_state": 0}
model = NBEATSModel(12, 4, model_name="waves", save_checkpoints=True, **options)
model.fit(train, val_series=validation)
model.save("model.pt")
models = [model, NBEATSModel.load("model.pt"), NBEATSModel.load_from_checkpoint("waves", best=True)]

callbacks = [EarlyStopping(monitor="val_loss", patience=5), TFMProgressBar(enable_train_bar_only=True)]
watched = NBEATSModel(8, 4, pl_trainer_kwargs={"accelerator": "cpu", "callbacks": callbacks}, **options)
models.append(watched.fit(train, val_series=validation))
print("numbers", json.dumps([float(value) for each in models for value in each.predict(4, train).values().flatten()]))
