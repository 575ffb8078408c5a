"""NeuralForecast: N-HiTS and an LSTM on the airline passengers."""

import json

from neuralforecast import NeuralForecast
from neuralforecast.models import LSTM, NHITS
from neuralforecast.utils import AirPassengersDF

options = {"h": 4, "input_size": 12, "max_steps": 6, "val_check_steps": 3, "early_stop_patience_steps": 2}
models = [NHITS(mlp_units=3 * [[16, 16]], **options), LSTM(encoder_hidden_size=8, decoder_hidden_size=8, **options)]
forecaster = NeuralForecast(models=models, freq="ME")
forecaster.fit(df=AirPassengersDF, val_size=8)
forecaster.save("saved")
forecast = NeuralForecast.load("saved").predict()
print("numbers", json.dumps([*forecast["NHITS"], *forecast["LSTM"]]))
