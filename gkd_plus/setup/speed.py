"""Makes a loaded model's layers quicker, without changing what they compute."""

from accelerate import Accelerator
from accelerate.utils import DynamoBackend, TorchDynamoPlugin
from torch import nn
from transformers import TrainingArguments
from transformers.integrations.liger import apply_liger_kernel

from ..distributed import is_sharded, note
from ..models.layers import repeated_layers
from ..models.lora import use_lean_lora
from ..models.onednn import use_onednn
from .launch import student_is_sharded, uses_zero3


def quicken_student(args: TrainingArguments, student: nn.Module, accelerator: Accelerator) -> None:
    """`Trainer` itself applies Liger's kernels to the student."""
    _take_over_compiling(args, accelerator)
    _quicken(args, student, student_is_sharded(args) or is_sharded(student))
    if args.torch_compile and uses_zero3(args):
        note(
            "`torch_compile` leaves the student as it is, since ZeRO-3 has a hook on each module. Use FSDP2 or ZeRO-2."
        )
    elif args.torch_compile:
        _compile_layers(args, student)


def quicken_teacher(args: TrainingArguments, teacher: nn.Module) -> None:
    if args.use_liger_kernel:  # Its fused loss would replace the model's `forward`.
        apply_liger_kernel(teacher, (args.liger_kernel_config or {}) | {"fused_linear_cross_entropy": False})
    _quicken(args, teacher, is_sharded(teacher))
    if args.torch_compile:
        _compile_layers(args, teacher)


def _quicken(args: TrainingArguments, model: nn.Module, sharded: bool) -> None:
    use_lean_lora(model, sharded)
    if args.device.type == "cpu" and not sharded:
        use_onednn(model)


def _take_over_compiling(args: TrainingArguments, accelerator: Accelerator) -> None:
    """accelerate would compile the whole model, which skips the hooks through which the loss reads the head."""
    asked = accelerator.state.dynamo_plugin
    if asked.backend == DynamoBackend.NO:
        return
    if not args.torch_compile:  # Then it was accelerate's own config that asked.
        args.torch_compile, args.torch_compile_backend = True, asked.backend.value.lower()
        args.torch_compile_mode = asked.mode
    accelerator.state.dynamo_plugin = TorchDynamoPlugin(backend="no")


def _compile_layers(args: TrainingArguments, model: nn.Module) -> None:
    """The layers share their code, so it is compiled once, and for any number of tokens."""
    for layer in repeated_layers(model):
        layer.compile(backend=args.torch_compile_backend or "inductor", mode=args.torch_compile_mode, dynamic=True)
