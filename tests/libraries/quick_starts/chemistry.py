"""Chemprop: a message-passing network that learns the length of a molecule's formula."""

import json

import numpy as np
import torch
from chemprop import data, featurizers, models, nn
from lightning import pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint

pl.seed_everything(0)
smiles = ["C" * length + end for length in range(1, 9) for end in ("O", "N", "Cl", "c1ccccc1")]
points = [data.MoleculeDatapoint.from_smi(text, np.array([float(len(text))])) for text in smiles]
featurizer = featurizers.SimpleMoleculeMolGraphFeaturizer()
train, validation, test = (data.MoleculeDataset(part, featurizer) for part in (points[:24], points[24:28], points[28:]))
scaler = train.normalize_targets()
validation.normalize_targets(scaler)

head = nn.RegressionFFN(input_dim=16, output_transform=nn.UnscaleTransform.from_standard_scaler(scaler))
metrics = [nn.metrics.RMSE(), nn.metrics.MAE()]
model = models.MPNN(nn.BondMessagePassing(d_h=16), nn.MeanAggregation(), head, batch_norm=True, metrics=metrics)
checkpoints = ModelCheckpoint("checkpoints", "best-{epoch}-{val_loss:.2f}", "val_loss", mode="min", save_last=True)
trainer = pl.Trainer(logger=False, accelerator="auto", devices=1, max_epochs=4, callbacks=[checkpoints])
trainer.fit(model, data.build_dataloader(train, batch_size=8), data.build_dataloader(validation, shuffle=False))
test_loader = data.build_dataloader(test, shuffle=False)
results = trainer.test(dataloaders=test_loader, weights_only=False)
best = models.MPNN.load_from_checkpoint(checkpoints.best_model_path)
predictions = torch.cat(trainer.predict(best, test_loader))
print("numbers", json.dumps([*results[0].values(), *predictions.flatten().tolist()]))
