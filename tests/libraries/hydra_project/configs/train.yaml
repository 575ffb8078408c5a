defaults: [_self_, {callbacks: rich}, {logger: csv}]

seed: 0
ckpt_path: null
output_dir: ${hydra:runtime.output_dir}

data: {_target_: train.Rows, batch_size: 8}
model:
  _target_: train.Regression
  net:
    _target_: torch.nn.Sequential
    _args_:
      - {_target_: torch.nn.Linear, in_features: 4, out_features: 8}
      - {_target_: torch.nn.Dropout, p: 0.1}
      - {_target_: torch.nn.Linear, in_features: 8, out_features: 1}
  optimizer: {_target_: torch.optim.Adam, _partial_: true, lr: 0.03}
  scheduler: {_target_: torch.optim.lr_scheduler.ReduceLROnPlateau, _partial_: true, patience: 1}
trainer:
  _target_: lightning.pytorch.trainer.Trainer
  default_root_dir: ${output_dir}
  accelerator: cpu
  devices: 2
  strategy: deepspeed_stage_2
  max_epochs: 3

hydra:
  run:
    dir: runs/${now:%H-%M-%S-%f}
