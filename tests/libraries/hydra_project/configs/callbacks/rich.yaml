model_checkpoint:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  dirpath: ${output_dir}/checkpoints
  filename: epoch_{epoch:03d}
  monitor: val/loss
  save_last: true
  auto_insert_metric_name: false
early_stopping: {_target_: lightning.pytorch.callbacks.EarlyStopping, monitor: val/loss, patience: 100}
model_summary: {_target_: lightning.pytorch.callbacks.RichModelSummary, max_depth: -1}
progress_bar: {_target_: lightning.pytorch.callbacks.RichProgressBar}
