"""The modules of Lightning 2.6.6 and their names, each with what it is in Fulmen. modules.py builds them on import.

A key is a path below `lightning.pytorch`, which is also a path below `pytorch_lightning` and `fulmen`. A name is
defined in one row, by `at` or `absent`. A package lists with `exports` the names that it takes from other rows.
Where Fulmen has a file of the same path, that file must have the row's names itself.
"""

from fulmen.compat.absent import Absent

Row = dict[str, str | Absent | None]

#: Fabric has these packages too. One row serves both, so `lightning.fabric.utilities.seed` is "utilities.seed".
SHARED_WITH_FABRIC = ("accelerators", "loggers", "plugins", "strategies", "utilities")


def at(module: str, names: str) -> Row:
    """Names of `module`. "A=b" is for an `A` that is called `b` there."""
    return {name.partition("=")[0]: f"{module}:{name.rpartition('=')[2]}" for name in names.split()}


def absent(names: str, remedy: str) -> Row:
    return dict.fromkeys(names.split(), Absent(remedy))


def exports(names: str) -> Row:
    return dict.fromkeys(names.split())


def empty(package: str, modules: str) -> dict[str, Row]:
    """Modules that have no name of their own here."""
    return {f"{package}.{module}": {} for module in modules.split()}


_UTILITIES = "fulmen.compat.utilities"
_DISTRIBUTED = f"{_UTILITIES}.distributed"
_PLUGIN_CLASSES = "fulmen.compat.plugins"
_HARDWARE = "It runs on CPUs, CUDA and MPS. For one device of another torch backend, use Strategy(device=...)."
_QUANTISED = "Convert the layers in configure_model, and choose one of the Trainer's values of precision."
_LOOPS = "Its loops are functions, which cannot be replaced. Use hooks, or write the loop with Fabric."
_LAUNCHERS = "The strategy starts the processes. Use DDPStrategy(start_method=...), torchrun or SLURM."
_COLLECTIVES = "Use the strategy's all_gather, reduce and broadcast, or torch.distributed."
_SERVING = "Export the module with torch.export or to_onnx, and serve that."
_HOSTED = "Subclass Logger and call the service's client, or use the logger of TensorBoard, MLflow, Comet or W&B."

_TOP = {
    "": exports("Callback Fabric LightningDataModule LightningModule Trainer seed_everything"),
    "cli": at(
        "fulmen.cli",
        """ArgsType LRSchedulerCallable LRSchedulerTypeUnion LightningArgumentParser LightningCLI OptimizerCallable
        ReduceLROnPlateau SaveConfigCallback instantiate_class""",
    )
    | exports("LRSchedulerType LRSchedulerTypeTuple")
    | absent("instantiate_module", "Use load_from_checkpoint, which builds the classes that a config named."),
    "core": exports("LightningDataModule LightningModule"),
    "core.datamodule": at("fulmen", "LightningDataModule"),
    "core.hooks": at("fulmen.hooks", "DataHooks ModelHooks=ModuleHooks CheckpointHooks=ModuleHooks"),
    "core.mixins": exports("HyperparametersMixin"),
    "core.mixins.hparams_mixin": at("fulmen.hparams", "HyperparametersMixin=HasHyperparameters"),
    "core.module": at("fulmen", "LightningModule") | at(f"{_UTILITIES}.types", "MODULE_OPTIMIZERS"),
    "core.optimizer": at("fulmen.optim.proxy", "LightningOptimizer=ModuleOptimizer"),
    "core.saving": at(f"{_UTILITIES}.files", "load_hparams_from_yaml save_hparams_to_yaml")
    | at(f"{_UTILITIES}.hparams", "update_hparams")
    | absent("load_hparams_from_tags_csv save_hparams_to_tags_csv", "Keep hyperparameters in a YAML file."),
    "demos": exports(
        """BoringDataModule BoringModel DemoModel LightningLSTM LightningTransformer SequenceSampler SimpleLSTM
        Transformer WikiText2"""
    ),
    "demos.boring_classes": at(
        "fulmen.compat.demos.toys",
        """BoringDataModule BoringModel DemoModel ManualOptimBoringModel RandomDataset RandomDictDataset
        RandomIterableDataset RandomIterableDatasetWithLen""",
    )
    | absent("BoringDataModuleNoLen IterableBoringDataModule Net", "Use BoringDataModule and BoringModel."),
    "demos.lstm": at("fulmen.compat.demos.language", "LightningLSTM SequenceSampler SimpleLSTM"),
    "demos.mnist_datamodule": absent("MNIST MNISTDataModule", "Use torchvision.datasets.MNIST."),
    "demos.transformer": at("fulmen.compat.demos.language", "LightningTransformer Transformer WikiText2")
    | absent("Dictionary PositionalEncoding tokenize", "Use WikiText2 and Transformer."),
    "fabric": exports("Fabric is_wrapped seed_everything"),
    "fabric.fabric": at("fulmen.fabric", "Fabric"),
    "fabric.wrappers": at("fulmen.fabric", "is_wrapped")
    | at("fulmen.fabric.proxies", "_FabricModule=FabricModule _FabricOptimizer=FabricOptimizer")
    | at("fulmen.fabric.loaders", "_FabricDataLoader=FabricLoader")
    | at("fulmen.optim.proxy", "_unwrap_objects=unwrap"),
    **empty("fabric", "cli connector"),
    "overrides": {},
    "overrides.distributed": at(_DISTRIBUTED, "UnrepeatedDistributedSampler UnrepeatedDistributedSamplerWrapper")
    | absent("prepare_for_backward", "Call self.manual_backward, which needs no preparation."),
    "serve": exports("ServableModule ServableModuleValidator"),
    "serve.servable_module": absent("ServableModule", _SERVING),
    "serve.servable_module_validator": absent("ServableModuleValidator", _SERVING),
    "trainer": exports("Trainer seed_everything"),
    "trainer.trainer": at("fulmen", "Trainer"),
    "trainer.states": at("fulmen.progress", "RunningStage TrainerFn TrainerState TrainerStatus"),
    "trainer.call": absent(
        "_call_callback_hooks _call_lightning_datamodule_hook _call_lightning_module_hook _call_strategy_hook",
        "Call the hook on the module, or on each of trainer.callbacks.",
    ),
    "trainer.connectors.accelerator_connector": at("fulmen.compat.accelerators", "_AcceleratorConnector=DeviceChoice"),
    **empty("trainer", "configuration_validator connectors setup"),
    **empty("trainer.connectors", "callback_connector checkpoint_connector data_connector signal_connector"),
    **empty("trainer.connectors", "logger_connector logger_connector.fx_validator logger_connector.result"),
    **empty("trainer.connectors", "logger_connector.logger_connector"),
    "tuner": exports("Tuner"),
    "tuner.tuning": at("fulmen.compat.tuner.tuning", "Tuner"),
    "tuner.lr_finder": at("fulmen.compat.tuner.sweep", "_LRFinder=LearningRateCurve"),
    "tuner.batch_size_scaling": {},
}

_ACCELERATORS = {
    "accelerators": exports("Accelerator CPUAccelerator CUDAAccelerator MPSAccelerator XLAAccelerator")
    | exports("find_usable_cuda_devices")
    | at("fulmen.compat.registries", "AcceleratorRegistry=ACCELERATOR_REGISTRY ACCELERATOR_REGISTRY")
    | absent("TPUAccelerator", _HARDWARE),
    "accelerators.accelerator": at("fulmen.compat.accelerators", "Accelerator"),
    "accelerators.cpu": at("fulmen.compat.accelerators", "CPUAccelerator")
    | at("fulmen.callbacks.optional.device_stats", "get_cpu_stats=cpu_stats"),
    "accelerators.cuda": at("fulmen.compat.accelerators", "CUDAAccelerator find_usable_cuda_devices")
    | at("torch.cuda", "num_cuda_devices=device_count is_cuda_available=is_available")
    | absent("get_nvidia_gpu_stats", "Use DeviceStatsMonitor, or torch.cuda.memory_stats."),
    "accelerators.mps": at("fulmen.compat.accelerators", "MPSAccelerator"),
    "accelerators.registry": {},
    "accelerators.xla": absent("XLAAccelerator", _HARDWARE),
}

_CALLBACKS = {
    "callbacks": exports(
        """BackboneFinetuning BaseFinetuning BasePredictionWriter BatchSizeFinder Callback Checkpoint DeviceStatsMonitor
        EMAWeightAveraging EarlyStopping GradientAccumulationScheduler LambdaCallback LearningRateFinder
        LearningRateMonitor ModelCheckpoint ModelPruning ModelSummary OnExceptionCheckpoint ProgressBar RichModelSummary
        RichProgressBar SpikeDetection StochasticWeightAveraging TQDMProgressBar ThroughputMonitor Timer
        WeightAveraging"""
    ),
    "callbacks.batch_size_finder": at("fulmen.callbacks", "BatchSizeFinder"),
    "callbacks.callback": at("fulmen.callbacks", "Callback"),
    "callbacks.checkpoint": at("fulmen.callbacks", "Checkpoint"),
    "callbacks.device_stats_monitor": at("fulmen.callbacks", "DeviceStatsMonitor"),
    "callbacks.early_stopping": at("fulmen.callbacks.early_stopping", "EarlyStopping EarlyStoppingReason"),
    "callbacks.finetuning": at(
        "fulmen.callbacks.optional.finetuning", "BackboneFinetuning BaseFinetuning multiplicative"
    ),
    "callbacks.gradient_accumulation_scheduler": at("fulmen.callbacks", "GradientAccumulationScheduler"),
    "callbacks.lambda_function": at("fulmen.callbacks", "LambdaCallback"),
    "callbacks.lr_finder": at("fulmen.callbacks", "LearningRateFinder"),
    "callbacks.lr_monitor": at("fulmen.callbacks", "LearningRateMonitor"),
    "callbacks.model_checkpoint": at("fulmen.callbacks", "ModelCheckpoint"),
    "callbacks.model_summary": at("fulmen.callbacks", "ModelSummary"),
    "callbacks.on_exception_checkpoint": at("fulmen.callbacks", "OnExceptionCheckpoint"),
    "callbacks.prediction_writer": at("fulmen.callbacks.prediction_writer", "BasePredictionWriter WriteInterval"),
    "callbacks.progress": exports("ProgressBar RichProgressBar TQDMProgressBar"),
    "callbacks.progress.progress_bar": at("fulmen.callbacks.progress.progress_bar", "ProgressBar get_standard_metrics"),
    "callbacks.progress.rich_progress": at(
        "fulmen.callbacks.progress.rich_progress",
        """BatchesProcessedColumn CustomBarColumn CustomProgress CustomTimeColumn MetricsTextColumn
        ProcessingSpeedColumn RichProgressBar RichProgressBarTheme""",
    ),
    "callbacks.progress.tqdm_progress": at(
        "fulmen.callbacks.progress.tqdm_progress", "TQDMProgressBar Tqdm _update_n convert_inf"
    ),
    "callbacks.pruning": at("fulmen.callbacks", "ModelPruning"),
    "callbacks.rich_model_summary": at("fulmen.callbacks", "RichModelSummary"),
    "callbacks.spike": at("fulmen.callbacks", "SpikeDetection"),
    "callbacks.stochastic_weight_avg": at("fulmen.callbacks", "StochasticWeightAveraging"),
    "callbacks.throughput_monitor": at("fulmen.callbacks", "ThroughputMonitor"),
    "callbacks.timer": at("fulmen.callbacks.optional.timer", "Interval Timer"),
    "callbacks.weight_averaging": at("fulmen.callbacks", "EMAWeightAveraging WeightAveraging"),
}

_LOGGERS = {
    "loggers": exports("CSVLogger CometLogger LitLogger Logger MLFlowLogger NeptuneLogger TensorBoardLogger")
    | exports("WandbLogger"),
    "loggers.comet": at("fulmen.loggers", "CometLogger"),
    "loggers.csv_logs": at("fulmen.loggers.csv", "CSVLogger ExperimentWriter _ExperimentWriter=ExperimentWriter"),
    "loggers.litlogger": absent("LitLogger", _HOSTED),
    "loggers.logger": at("fulmen.loggers", "Logger")
    | at("fulmen.loggers.null", "DummyLogger=NullLogger")
    | at("fulmen.loggers.base", "DummyExperiment=NoWriter _DummyExperiment=NoWriter")
    | at(f"{_UTILITIES}.loggers", "rank_zero_experiment")
    | absent("merge_dicts", "Log with on_epoch=True, which takes the mean."),
    "loggers.mlflow": at("fulmen.loggers", "MLFlowLogger"),
    "loggers.neptune": absent("NeptuneLogger", _HOSTED),
    "loggers.tensorboard": at("fulmen.loggers", "TensorBoardLogger"),
    "loggers.utilities": at(f"{_UTILITIES}.loggers", "_scan_checkpoints=new_checkpoints"),
    "loggers.wandb": at("fulmen.loggers", "WandbLogger"),
    "fabric.loggers": exports("CSVLogger Logger TensorBoardLogger"),
    "fabric.loggers.csv_logs": at("fulmen.compat.fabric_loggers", "CSVLogger=FabricCSVLogger"),
    "fabric.loggers.tensorboard": at("fulmen.compat.fabric_loggers", "TensorBoardLogger=FabricTensorBoardLogger"),
}

_LOOP_MODULES = {
    "loops": absent(
        """_AutomaticOptimization _EvaluationLoop _FitLoop _Loop _ManualOptimization _PredictionLoop
        _TrainingEpochLoop""",
        _LOOPS,
    ),
    **empty("loops", "evaluation_loop fetchers loop optimization prediction_loop progress training_epoch_loop"),
    "loops.fit_loop": absent("RestartStage", _LOOPS),
    "loops.optimization.automatic": absent("Closure ClosureResult", _LOOPS),
    "loops.optimization.closure": absent("AbstractClosure OutputResult", _LOOPS),
    "loops.optimization.manual": absent("ManualResult", _LOOPS),
    "loops.utilities": absent("check_finite_loss _no_grad_context", _LOOPS),
}

_PRECISIONS = """BitsandbytesPrecision DeepSpeedPrecision DoublePrecision FSDPPrecision HalfPrecision MixedPrecision
    Precision TransformerEnginePrecision XLAPrecision"""
_PLUGINS = {
    "plugins": exports(f"{_PRECISIONS} AsyncCheckpointIO CheckpointIO ClusterEnvironment LayerSync TorchCheckpointIO")
    | exports("TorchSyncBatchNorm XLACheckpointIO"),
    "plugins.collectives": exports("Collective SingleDeviceCollective TorchCollective"),
    "plugins.collectives.collective": absent("Collective CollectibleGroup", _COLLECTIVES),
    "plugins.collectives.single_device": absent("SingleDeviceCollective", _COLLECTIVES),
    "plugins.collectives.torch_collective": absent("TorchCollective", _COLLECTIVES)
    | at("torch.distributed.constants", "default_pg_timeout"),
    "plugins.environments": exports(
        """ClusterEnvironment KubeflowEnvironment LSFEnvironment LightningEnvironment MPIEnvironment SLURMEnvironment
        TorchElasticEnvironment XLAEnvironment"""
    ),
    "plugins.environments.cluster_environment": at(f"{_PLUGIN_CLASSES}.environment", "ClusterEnvironment"),
    "plugins.environments.kubeflow": at(f"{_PLUGIN_CLASSES}.launchers", "KubeflowEnvironment"),
    "plugins.environments.lightning": at(f"{_PLUGIN_CLASSES}.launchers", "LightningEnvironment find_free_network_port"),
    "plugins.environments.lsf": at(f"{_PLUGIN_CLASSES}.launchers", "LSFEnvironment"),
    "plugins.environments.mpi": at(f"{_PLUGIN_CLASSES}.launchers", "MPIEnvironment"),
    "plugins.environments.slurm": at(f"{_PLUGIN_CLASSES}.launchers", "SLURMEnvironment"),
    "plugins.environments.torchelastic": at(f"{_PLUGIN_CLASSES}.launchers", "TorchElasticEnvironment"),
    "plugins.environments.xla": absent("XLAEnvironment", _HARDWARE),
    "plugins.io": exports("AsyncCheckpointIO CheckpointIO TorchCheckpointIO XLACheckpointIO"),
    "plugins.io.async_plugin": at(f"{_PLUGIN_CLASSES}.checkpoint_io", "AsyncCheckpointIO"),
    "plugins.io.checkpoint_io": at(f"{_PLUGIN_CLASSES}.checkpoint_io", "CheckpointIO"),
    "plugins.io.torch_io": at(f"{_PLUGIN_CLASSES}.checkpoint_io", "TorchCheckpointIO"),
    "plugins.io.xla": absent("XLACheckpointIO", _HARDWARE),
    **empty("plugins.io", "checkpoint_plugin torch_plugin wrapper xla_plugin"),
    "plugins.layer_sync": at(f"{_PLUGIN_CLASSES}.precision", "TorchSyncBatchNorm")
    | absent("LayerSync", "Use sync_batchnorm=True, or convert the layers in configure_model."),
    "plugins.precision": exports(_PRECISIONS),
    "plugins.precision.amp": at(f"{_PLUGIN_CLASSES}.precision", "MixedPrecision"),
    "plugins.precision.bitsandbytes": absent("BitsandbytesPrecision", _QUANTISED),
    "plugins.precision.deepspeed": at(f"{_PLUGIN_CLASSES}.precision", "DeepSpeedPrecision"),
    "plugins.precision.double": at(f"{_PLUGIN_CLASSES}.precision", "DoublePrecision")
    | absent("LightningDoublePrecisionModule", "Use precision='64-true', which converts the batches."),
    "plugins.precision.fsdp": at(f"{_PLUGIN_CLASSES}.precision", "FSDPPrecision"),
    "plugins.precision.half": at(f"{_PLUGIN_CLASSES}.precision", "HalfPrecision"),
    "plugins.precision.precision": at(f"{_PLUGIN_CLASSES}.precision", "Precision"),
    "plugins.precision.transformer_engine": absent("TransformerEnginePrecision", _QUANTISED),
    "plugins.precision.utils": {},
    "plugins.precision.xla": absent("XLAPrecision", _HARDWARE),
}

_PROFILERS = {
    "profilers": exports("AdvancedProfiler PassThroughProfiler Profiler PyTorchProfiler SimpleProfiler XLAProfiler"),
    "profilers.advanced": at("fulmen.compat.profilers.advanced", "AdvancedProfiler"),
    "profilers.base": at("fulmen.loops.profiler", "PassThroughProfiler"),
    "profilers.profiler": at("fulmen.loops.profiler", "Profiler"),
    "profilers.pytorch": at("fulmen.compat.profilers.pytorch", "PyTorchProfiler")
    | absent("RegisterRecordFunction ScheduleWrapper", "Give PyTorchProfiler record_module_names or a schedule."),
    "profilers.simple": at("fulmen.compat.profilers.simple", "SimpleProfiler"),
    "profilers.xla": absent("XLAProfiler", _HARDWARE),
}

_STRATEGIES = {
    "strategies": exports(
        """DDPStrategy DataParallelStrategy DeepSpeedStrategy FSDPStrategy ModelParallelStrategy ParallelStrategy
        SingleDeviceStrategy SingleDeviceXLAStrategy Strategy XLAFSDPStrategy XLAStrategy"""
    )
    | at("fulmen.compat.registries", "StrategyRegistry=STRATEGY_REGISTRY STRATEGY_REGISTRY"),
    "strategies.ddp": at("fulmen.strategies", "DDPStrategy"),
    "strategies.deepspeed": at("fulmen.strategies", "DeepSpeedStrategy"),
    "strategies.dp": absent("DataParallelStrategy", "Use strategy='ddp'."),
    "strategies.fsdp": at("fulmen.strategies", "FSDPStrategy"),
    "strategies.launchers": absent("_MultiProcessingLauncher _SubprocessScriptLauncher", _LAUNCHERS)
    | absent("_XLALauncher", _HARDWARE),
    **empty("strategies.launchers", "launcher multiprocessing subprocess_script xla"),
    "strategies.model_parallel": at("fulmen.strategies", "ModelParallelStrategy"),
    "strategies.parallel": at("fulmen.strategies", "ParallelStrategy=DistributedStrategy"),
    "strategies.registry": {},
    "strategies.single_device": at("fulmen.compat.accelerators", "SingleDeviceStrategy"),
    "strategies.single_xla": absent("SingleDeviceXLAStrategy", _HARDWARE),
    "strategies.strategy": at("fulmen.strategies", "Strategy") | at(f"{_UTILITIES}.types", "TBroadcast TReduce"),
    "strategies.xla": absent("XLAStrategy", _HARDWARE),
    "strategies.xla_fsdp": absent("XLAFSDPStrategy", _HARDWARE),
}

_UTILITY_MODULES = {
    "utilities": exports(
        """AttributeDict CombinedLoader GradClipAlgorithmType LightningEnum Throughput ThroughputMonitor
        apply_to_collection disable_possible_user_warnings find_shared_parameters grad_norm is_picklable
        is_shared_filesystem measure_flops move_data_to_device rank_zero_deprecation rank_zero_info rank_zero_only
        rank_zero_warn set_shared_parameters suggested_max_num_workers"""
    )
    | at(f"{_UTILITIES}.types", "FLOAT16_EPSILON FLOAT32_EPSILON FLOAT64_EPSILON"),
    "utilities.apply_func": at("lightning_utilities", "apply_to_collection")
    | at(f"{_UTILITIES}.data", "convert_tensors_to_scalars convert_to_tensors move_data_to_device"),
    "utilities.cloud_io": at(f"{_UTILITIES}.files", "get_filesystem _load=load _atomic_save=save")
    | at(f"{_UTILITIES}.files", "_is_dir=is_folder _is_local_file_protocol=is_local"),
    "utilities.combined_loader": at("fulmen.data.combined", "CombinedLoader"),
    "utilities.compile": absent("from_compiled to_uncompiled", "Give the compiled module to the Trainer as it is."),
    "utilities.data": at("fulmen.utilities", "AttributeDict")
    | at("fulmen.data.iterable", "_set_sampler_epoch=set_epoch")
    | at("fulmen.metrics.batch_size", "extract_batch_size=guess_batch_size")
    | at(f"{_UTILITIES}.data", "has_iterable_dataset has_len has_len_all_ranks sized_len suggested_max_num_workers"),
    "utilities.deepspeed": at(
        f"{_UTILITIES}.deepspeed", "convert_zero_checkpoint_to_fp32_state_dict ds_checkpoint_dir"
    ),
    "utilities.device_dtype_mixin": at("fulmen", "_DeviceDtypeModuleMixin=Module"),
    "utilities.distributed": at(f"{_UTILITIES}.files", "is_shared_filesystem")
    | at("torch.distributed", "ReduceOp group")
    | at(_DISTRIBUTED, "DistributedSamplerWrapper _distributed_is_initialized=is_initialized")
    | at(_DISTRIBUTED, "_all_gather_ddp_if_available=all_gather _sync_ddp=reduce _sync_ddp_if_available=reduce"),
    "utilities.enums": at("lightning_utilities", "LightningEnum=StrEnum")
    | at(f"{_UTILITIES}.types", "GradClipAlgorithmType"),
    "utilities.exceptions": at("fulmen.strategies.errors", "MisconfigurationException=ConfigurationError")
    | at("fulmen.strategies.comm.signals", "SIGTERMException=Interrupted"),
    "utilities.grads": at(f"{_UTILITIES}.models", "grad_norm"),
    "utilities.imports": at("lightning_utilities.core.imports", "RequirementCache compare_version module_available")
    | at("lightning_utilities.core.imports", "package_available"),
    "utilities.load": at(f"{_UTILITIES}.files", "_lazy_load=load_on_demand"),
    "utilities.logger": at(
        f"{_UTILITIES}.loggers",
        """_add_prefix=with_prefix _convert_json_serializable=as_json_values _convert_params=as_params
        _flatten_dict=flatten _sanitize_callable_params=name_callables _sanitize_params=as_simple_values""",
    ),
    "utilities.memory": at(f"{_UTILITIES}.memory", "garbage_collection_cuda is_cuda_out_of_memory is_oom_error")
    | at(f"{_UTILITIES}.memory", "is_out_of_cpu_memory recursive_detach"),
    "utilities.migration": exports("migrate_checkpoint pl_legacy_patch"),
    "utilities.migration.migration": {},
    "utilities.migration.utils": at(f"{_UTILITIES}.files", "migrate_checkpoint")
    | at("contextlib", "pl_legacy_patch=nullcontext"),
    "utilities.model_helpers": at(f"{_UTILITIES}.models", "is_overridden")
    | at("fulmen.hparams", "_restricted_classmethod=constructor")
    | absent("get_torchvision_model", "Use torchvision.models.get_model."),
    "utilities.model_registry": absent(
        "download_model_from_registry find_model_local_ckpt_path", "Download the checkpoint, and pass its path."
    ),
    "utilities.model_summary": exports(
        """DeepSpeedSummary LayerSummary ModelSummary get_formatted_model_size get_human_readable_count
        parse_batch_shape summarize"""
    ),
    "utilities.model_summary.model_summary": at(
        "fulmen.callbacks.summary.layers",
        """LayerSummary ModelSummary UNKNOWN_SIZE _format_summary_table=format_summary get_formatted_model_size
        get_human_readable_count parse_batch_shape summarize""",
    ),
    "utilities.model_summary.model_summary_deepspeed": at(
        "fulmen.callbacks.summary.layers", "DeepSpeedSummary=ModelSummary DeepSpeedLayerSummary=LayerSummary"
    ),
    "utilities.optimizer": at(f"{_UTILITIES}.data", "_optimizer_to_device=move_optimizer")
    | at(f"{_UTILITIES}.data", "_optimizers_to_device=move_optimizers"),
    "utilities.parameter_tying": at(f"{_UTILITIES}.models", "find_shared_parameters set_shared_parameters"),
    "utilities.parsing": at(
        f"{_UTILITIES}.hparams",
        """clean_namespace collect_init_args get_init_args is_picklable lightning_getattr lightning_hasattr
        lightning_setattr parse_class_init_keys save_hyperparameters""",
    ),
    "utilities.rank_zero": at("fulmen.utilities", "rank_zero_info rank_zero_only rank_zero_warn")
    | at("lightning_utilities.core.rank_zero", "WarningCache rank_prefixed_message")
    | at("lightning_utilities.core", "rank_zero_module=rank_zero")
    | at(f"{_UTILITIES}.messages", "LightningDeprecationWarning rank_zero_debug rank_zero_deprecation")
    | at(f"{_UTILITIES}.messages", "_get_rank=launched_rank"),
    "utilities.seed": at("fulmen", "seed_everything")
    | at(f"{_UTILITIES}.seeds", "_collect_rng_states=capture_all _set_rng_states=restore_all")
    | at(f"{_UTILITIES}.seeds", "isolate_rng max_seed_value min_seed_value pl_worker_init_function reset_seed"),
    "utilities.signature_utils": at(f"{_UTILITIES}.models", "is_param_in_hook_signature"),
    "utilities.spike": at(
        "fulmen.callbacks.optional.spike", "SpikeDetection=FabricSpikeDetection TrainingSpikeException"
    ),
    "utilities.testing": absent("_runif_reasons", "Use pytest.mark.skipif."),
    "utilities.throughput": at(f"{_UTILITIES}.throughput", "Throughput ThroughputMonitor measure_flops")
    | absent("get_available_flops", "Pass the peak rate from the device's data sheet as available_flops."),
    "utilities.types": at(
        f"{_UTILITIES}.types",
        """EVAL_DATALOADERS LRScheduler LRSchedulerConfigType LRSchedulerPLType LRSchedulerType LRSchedulerTypeTuple
        LRSchedulerTypeUnion Optimizable OptimizerConfig OptimizerLRScheduler OptimizerLRSchedulerConfig
        ReduceLROnPlateau STEP_OUTPUT Steppable TRAIN_DATALOADERS _DEVICE=Device _EVALUATE_OUTPUT=EvaluateOutput
        _MAP_LOCATION_TYPE=MapLocation _METRIC=MetricValue _NUMBER=Number _PARAMETERS=Parameters _PATH=PathLike
        _PREDICT_OUTPUT=PredictOutput _Stateful=Stateful""",
    )
    | at("fulmen.optim.schedulers", "LRSchedulerConfig=SchedulerConfig")
    | at("torch.nn.parallel", "DistributedDataParallel")
    | at("torch.distributed", "ProcessGroup"),
    "utilities.warnings": at(f"{_UTILITIES}.messages", "PossibleUserWarning disable_possible_user_warnings"),
    **empty("utilities", "argparse consolidate_checkpoint device_parser init registry upgrade_checkpoint"),
}

PATHS: dict[str, Row] = (
    _TOP
    | _ACCELERATORS
    | _CALLBACKS
    | _LOGGERS
    | _LOOP_MODULES
    | _PLUGINS
    | _PROFILERS
    | _STRATEGIES
    | _UTILITY_MODULES
)
