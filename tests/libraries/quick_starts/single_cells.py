"""scvi-tools: a variational autoencoder of gene counts."""

import json

import scvi

scvi.settings.seed = 0
cells = scvi.data.synthetic_iid(batch_size=64, n_genes=20)
scvi.model.SCVI.setup_anndata(cells, batch_key="batch")
model = scvi.model.SCVI(cells, n_hidden=16, n_latent=3)
model.train(max_epochs=3, batch_size=32, early_stopping=True, enable_checkpointing=True)
model.save("model")
latent = scvi.model.SCVI.load("model", adata=cells).get_latent_representation()
print("numbers", json.dumps([*map(float, model.history["elbo_train"].to_numpy().flatten()), *latent[0].tolist()]))
