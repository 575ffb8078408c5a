"""Darts: N-BEATS on a sine wave, saved, loaded and trained further."""

import json

from darts.models import NBEATSModel
from darts.utils.callbacks import TFMProgressBar
from darts.utils.timeseries_generation import sine_timeseries
from pytorch_lightning.callbacks.early_stopping import EarlyStopping

train, validation = sine_timeseries(length=100).astype("float32").split_before(0.7)
callbacks = [EarlyStopping(monitor="val_loss", patience=5), TFMProgressBar(enable_train_bar_only=True)]
model = NBEATSModel(
    input_chunk_length=12,
    output_chunk_length=4,
    num_stacks=2,
    layer_widths=16,
    n_epochs=2,
    batch_size=8,
    random_state=0,
    model_name="waves",
    save_checkpoints=True,
    pl_trainer_kwargs={"accelerator": "cpu", "callbacks": callbacks},
)
model.fit(train, val_series=validation)
numbers = model.predict(4).values().flatten().tolist()
model.save("model.pt")
numbers += NBEATSModel.load("model.pt").predict(4).values().flatten().tolist()
best = NBEATSModel.load_from_checkpoint("waves", best=True)
numbers += best.predict(4, series=train).values().flatten().tolist()
print("numbers", json.dumps(numbers))
