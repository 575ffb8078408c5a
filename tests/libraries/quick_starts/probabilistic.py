"""GluonTS: DeepAR, which forecasts a distribution."""

import json

import numpy as np
import pandas as pd
import torch
from gluonts.dataset.pandas import PandasDataset
from gluonts.torch import DeepAREstimator

np.random.seed(0)
torch.manual_seed(0)
days = pd.period_range("2020-01-01", periods=80, freq="D")
data = PandasDataset(pd.DataFrame({"target": np.sin(np.arange(80.0), dtype="float32")}, index=days))
estimator = DeepAREstimator(
    freq="D", prediction_length=3, hidden_size=8, num_batches_per_epoch=3, trainer_kwargs={"max_epochs": 2}
)
forecast = next(iter(estimator.train(data, validation_data=data).predict(data)))
print("numbers", json.dumps(forecast.mean.tolist()))
