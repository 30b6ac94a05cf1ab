"""Makes a loaded model's layers quicker, without changing what they compute."""

from accelerate import Accelerator
from accelerate.utils import DynamoBackend, TorchDynamoPlugin
from torch import nn
from transformers import TrainingArguments
from transformers.integrations.liger import apply_liger_kernel

from ...core.distributed import has_zero3_weights, is_sharded, note
from ...core.launch import student_is_sharded, uses_zero3
from ..layers import repeated_layers
from .lora import use_lean_lora
from .onednn import use_onednn

_WHY_NOT = "since each of its modules has a hook that fetches the weights"
# A CUDA graph is recorded for each number of tokens, and one layer's run would overwrite the output of the last.
_WITHOUT_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


def quicken_student(args: TrainingArguments, student: nn.Module, accelerator: Accelerator) -> None:
    """`Trainer` itself applies Liger's kernels to the student."""
    _take_over_compiling(args, accelerator)
    if args.torch_compile_mode in _WITHOUT_CUDA_GRAPHS or args.torch_compile_backend == "cudagraphs":
        note("The layers are compiled without CUDA graphs, since each micro-batch has another number of tokens.")
    if args.torch_compile and uses_zero3(args):
        note(f"`torch_compile` leaves the student as it is, {_WHY_NOT}. FSDP2 and ZeRO-2 allow it.")
    sharded = student_is_sharded(args) or is_sharded(student)
    _quicken(args, student, sharded, compiles=args.torch_compile and not uses_zero3(args))


def quicken_teacher(args: TrainingArguments, teacher: nn.Module) -> None:
    wrapped = _fetches_weights(teacher)
    if wrapped and (args.torch_compile or args.use_liger_kernel):
        note(f"`torch_compile` and `use_liger_kernel` leave the teacher as it is, {_WHY_NOT}.")
    elif args.use_liger_kernel:  # Its fused loss would replace the model's `forward`.
        apply_liger_kernel(teacher, (args.liger_kernel_config or {}) | {"fused_linear_cross_entropy": False})
    _quicken(args, teacher, is_sharded(teacher), compiles=args.torch_compile and not wrapped)


def _fetches_weights(model: nn.Module) -> bool:
    """Whether ZeRO-3 or accelerate's offloading has wrapped each of its modules."""
    return has_zero3_weights(model) or any(parameter.is_meta for parameter in model.parameters())


def _quicken(args: TrainingArguments, model: nn.Module, sharded: bool, compiles: bool) -> None:
    """One way or the other, since each module that has a `forward` of its own would be compiled apart from the rest."""
    if compiles:
        return _compile_layers(args, model)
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
    backend = "inductor" if args.torch_compile_backend in (None, "cudagraphs") else args.torch_compile_backend
    mode = _WITHOUT_CUDA_GRAPHS.get(args.torch_compile_mode, args.torch_compile_mode)
    modules = list(repeated_layers(model))
    if args.activation_checkpointing and any(weight.requires_grad for weight in model.parameters()):
        # A layer holds its own checkpoint, and the compiler skips a checkpoint that has our attention in it.
        # The whole layer is then compiled only for evaluation.
        modules += [part for layer in modules for part in layer.children()]
    for module in modules:
        module.compile(backend=backend, mode=mode, dynamic=True)
