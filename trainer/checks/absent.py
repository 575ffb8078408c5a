"""The names that some version of Lightning has and Fulmen does not, each with what to use instead."""

#: Arguments of the Trainer and of Fabric.
ABSENT_ARGUMENTS = {
    "gpus": "Use accelerator='gpu', devices=....",
    "num_processes": "Use accelerator='cpu', devices=....",
    "auto_select_gpus": "Use devices='auto', or a list of indices.",
    "tpu_cores": "Fulmen runs on CPUs, CUDA and MPS.",
    "ipus": "Fulmen runs on CPUs, CUDA and MPS.",
    "distributed_backend": "Use strategy=....",
    "resume_from_checkpoint": "Use trainer.fit(module, ckpt_path=...).",
    "checkpoint_callback": "Use enable_checkpointing=..., and pass a ModelCheckpoint in callbacks=[...].",
    "early_stop_callback": "Pass an EarlyStopping in callbacks=[...].",
    "weights_summary": "Use enable_model_summary=..., or callbacks=[ModelSummary(max_depth=...)].",
    "weights_save_path": "Use callbacks=[ModelCheckpoint(dirpath=...)].",
    "progress_bar_refresh_rate": "Use callbacks=[TQDMProgressBar(refresh_rate=...)].",
    "replace_sampler_ddp": "Use use_distributed_sampler=....",
    "amp_backend": "Use precision='16-mixed' or 'bf16-mixed'.",
    "amp_level": "Use precision='16-mixed' or 'bf16-mixed'.",
    "track_grad_norm": "Log fulmen.utilities.grad_norm(self, 2) in on_before_optimizer_step.",
    "auto_lr_find": "Use Tuner(trainer).lr_find(module), from fulmen.tuner.",
    "auto_scale_batch_size": "Use Tuner(trainer).scale_batch_size(module), from fulmen.tuner.",
    "multiple_trainloader_mode": "Pass CombinedLoader(loaders, mode), from fulmen.utilities.",
    "flush_logs_every_n_steps": "Give it to the logger.",
    "reload_dataloaders_every_epoch": "Use reload_dataloaders_every_n_epochs=1.",
    "truncated_bptt_steps": "Split the batch in training_step, under manual optimization.",
    "model_registry": "Upload the file at trainer.checkpoint_callback.best_model_path yourself.",
}

_KEEP_OUTPUTS = "Collect the step's outputs in an attribute, and use them in"
#: Hooks of a module or a callback.
ABSENT_HOOKS = {
    "training_epoch_end": f"{_KEEP_OUTPUTS} on_train_epoch_end.",
    "validation_epoch_end": f"{_KEEP_OUTPUTS} on_validation_epoch_end.",
    "test_epoch_end": f"{_KEEP_OUTPUTS} on_test_epoch_end.",
    "training_step_end": "Move its code into training_step or on_train_batch_end.",
    "validation_step_end": "Move its code into validation_step or on_validation_batch_end.",
    "test_step_end": "Move its code into test_step or on_test_batch_end.",
    "on_epoch_start": "Use on_train_epoch_start.",
    "on_epoch_end": "Use on_train_epoch_end.",
    "on_batch_start": "Use on_train_batch_start.",
    "on_batch_end": "Use on_train_batch_end.",
    "on_init_start": "Use setup.",
    "on_init_end": "Use setup.",
    "on_pretrain_routine_start": "Use on_fit_start.",
    "on_pretrain_routine_end": "Use on_fit_start.",
    "on_keyboard_interrupt": "Use a callback's on_exception.",
    "configure_sharded_model": "Use configure_model.",
    "get_progress_bar_dict": "Override get_metrics in a TQDMProgressBar.",
    "tbptt_split_batch": "Split the batch in training_step, under manual optimization.",
}

_OPTIMIZE_MANUALLY = (
    "Remove it. For a loss per optimizer, set self.automatic_optimization = False and use self.optimizers()."
)
#: Parameters of a step, or of `optimizer_step`.
ABSENT_STEP_PARAMETERS = {
    "optimizer_idx": _OPTIMIZE_MANUALLY,
    "opt_idx": _OPTIMIZE_MANUALLY,
    "hiddens": "Keep the hidden state in an attribute.",
}


def from_lightning(value: object) -> str:
    """The end of an error message about an object that still derives from Lightning's class. Empty for any other."""
    packages = {cls.__module__.split(".")[0] for cls in type(value).__mro__}
    if packages & {"lightning", "pytorch_lightning"}:
        return "; this one comes from Lightning, so change that import too"
    return ""
