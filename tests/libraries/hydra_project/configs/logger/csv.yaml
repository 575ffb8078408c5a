csv:
  _target_: lightning.pytorch.loggers.csv_logs.CSVLogger
  save_dir: ${output_dir}
  name: csv/
  prefix: ""
