"""PyTorch Tabular: a classifier for a table of numbers and categories."""

import json
import random

from pytorch_tabular import TabularModel
from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
from pytorch_tabular.models import CategoryEmbeddingModelConfig
from pytorch_tabular.utils import make_mixed_dataset

random.seed(0)  # make_mixed_dataset chooses its columns with it.
table, categories, measures = make_mixed_dataset(
    task="classification", n_samples=200, n_features=10, n_categories=2, random_state=0
)
train, validation, test = table[:128], table[128:160], table[160:]
model = TabularModel(
    data_config=DataConfig(target=["target"], continuous_cols=measures, categorical_cols=categories),
    model_config=CategoryEmbeddingModelConfig(task="classification", layers="16-8", learning_rate=1e-2),
    optimizer_config=OptimizerConfig(),
    trainer_config=TrainerConfig(batch_size=32, max_epochs=3),
)
model.fit(train=train, validation=validation)
results = model.evaluate(test)
model.save_model("saved")
predictions = TabularModel.load_model("saved").predict(test)
print("numbers", json.dumps([results[0]["test_loss"], *map(float, predictions.iloc[:4, 0])]))
