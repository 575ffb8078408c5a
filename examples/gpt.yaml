# The run of gpt.py, as a config. From the repository's root:
#
#   fulmen fit --config examples/gpt.yaml
#   fulmen fit --config examples/gpt.yaml --trainer.devices 2 --trainer.strategy fsdp
#   fulmen fit --config examples/gpt.yaml --model.text my_book.txt --trainer.max_steps 5000
#   fulmen fit --config examples/gpt.yaml --ckpt_path last
seed_everything: 0
model:
  class_path: examples.gpt.GPTOnText
  init_args:
    text: null # Python's help pages
    batch_size: 16 # over all devices together
    layers: 3
    width: 96 # a multiple of 32
    dropout: 0.0
    lr: 4e-3
trainer:
  max_steps: 2000
  gradient_clip_val: 1.0
  val_check_interval: 400
  check_val_every_n_epoch: null # count those 400 batches across epochs
  log_every_n_steps: 10
  callbacks:
    - class_path: fulmen.callbacks.ModelCheckpoint
      init_args:
        every_n_train_steps: 400
        save_last: true
    - class_path: fulmen.callbacks.LearningRateMonitor
