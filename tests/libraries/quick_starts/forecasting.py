"""pytorch-forecasting: a Temporal Fusion Transformer on generated series, with the learning rate finder."""

import json

import lightning.pytorch as pl
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor
from lightning.pytorch.loggers import TensorBoardLogger
from pytorch_forecasting import QuantileLoss, TemporalFusionTransformer, TimeSeriesDataSet
from pytorch_forecasting.data.examples import generate_ar_data
from pytorch_forecasting.tuning import Tuner

pl.seed_everything(42)
data = generate_ar_data(timesteps=40, n_series=4, seed=42)
training = TimeSeriesDataSet(
    data[data.time_idx < 34],
    time_idx="time_idx",
    target="value",
    group_ids=["series"],
    max_encoder_length=12,
    max_prediction_length=3,
    time_varying_unknown_reals=["value"],
    add_relative_time_idx=True,
)
validation = TimeSeriesDataSet.from_dataset(training, data, min_prediction_idx=34, stop_randomization=True)
train_loader = training.to_dataloader(train=True, batch_size=16)
val_loader = validation.to_dataloader(train=False, batch_size=16)

model = TemporalFusionTransformer.from_dataset(
    training, hidden_size=8, learning_rate=0.03, loss=QuantileLoss(), log_interval=4, reduce_on_plateau_patience=4
)
trainer = pl.Trainer(
    max_epochs=2,
    accelerator="cpu",
    gradient_clip_val=0.1,
    callbacks=[LearningRateMonitor(), EarlyStopping(monitor="val_loss", min_delta=1e-4, patience=1)],
    logger=TensorBoardLogger("lightning_logs"),
)
trainer.fit(model, train_dataloaders=train_loader, val_dataloaders=val_loader)
best = TemporalFusionTransformer.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, weights_only=False)
numbers = [trainer.callback_metrics["val_loss"].item(), *best.predict(val_loader)[0].tolist()]

search = Tuner(pl.Trainer(accelerator="cpu", gradient_clip_val=0.1)).lr_find(
    best, train_dataloaders=train_loader, val_dataloaders=val_loader, min_lr=1e-5, max_lr=1.0, num_training=16
)
assert search.suggestion() > 0 and search.plot(suggest=True) is not None
print("numbers", json.dumps(numbers))
