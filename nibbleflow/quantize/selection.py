"""Decides which matrices are quantized, under which names, and says why others stay in 16 bits."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from nibbleflow.checkpoint.folder import WRAPPER_PREFIXES
from nibbleflow.checkpoint.pretrained.binding import EXPERT_NUMBER
from nibbleflow.checkpoint.pretrained.folder import PretrainedCheckpoint, tied_parameters
from nibbleflow.checkpoint.pretrained.skeleton import (
    decoder_layers,
    is_linear,
    is_stacked_experts,
    is_transposed,
)
from nibbleflow.errors import UsageError
from nibbleflow.formats.quantization import BLOCK, MODELOPT, NVFP4, W4A16, Nvfp4
from nibbleflow.models.parameters import HEAD, Parameter
from nibbleflow.quantize.options import Recipe
from nibbleflow.quantize.report import Block

# Sibling modules that vLLM and SGLang run as one GEMM, under one global scale.
FUSED_MODULES = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("query", "key", "value"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("q_a_proj", "kv_proj"),
    ("in_proj_qkv", "in_proj_z"),
)
# Linear modules that engines expect in 16 bits, or that text never reaches, by their paths within a layer.
ALWAYS_16_BITS = re.compile(
    "|".join(
        [
            r"router|(^|\.)(gate|shared_expert_gate)(\.|$)",
            r"(^|\.)(x_proj|dt_proj|in_proj_(a|b|ba)|[abf]_proj|f_[ab]_proj|\w*gate_preact)$",  # state-space
            r"kv_b_proj$",  # engines fold it into MLA's queries and outputs
            r"index|compressor",  # sparse attention's choice of tokens
            r"altup|laurel|per_layer|_weight(_|$)",  # mixing of residual streams
            r"cross_?att|encoder_att|vision|visual|audio",
        ]
    )
)
# transformers' classes of the modules that mix tokens.
TOKEN_MIXER = re.compile(r"Attention|Attn|MLA$|Mixer|Mamba|Delta|ShortConv|Recurrent|LSTM")
STACKING_OPERATIONS = {"MergeModulelist", "Concatenate", "Transpose"}


@dataclass(frozen=True)
class Target:
    """One GEMM to quantize: fused dense modules, or one projection of all of a layer's experts."""

    layout: Parameter  # its modules as the output names them, and their shapes
    parameters: tuple[str, ...]  # transformers' names of what it replaces
    layer: int
    block: Block
    stack_name: str | None = None  # where engines want the experts as one [experts, inputs, outputs]
    kind: str = NVFP4  # or FP8

    @property
    def group(self) -> str:
        """A name that it shares with the targets that engines run in the same format."""
        return self.parameters[0].rpartition(".")[0]

    @property
    def num_weights(self) -> int:
        return (self.layout.experts or 1) * self.layout.rows * (self.layout.columns or 1)

    @property
    def modules(self) -> list[str]:
        """The names by which a configuration or --exclude knows it."""
        if self.stack_name:
            return [self.stack_name.rpartition(".")[0]]
        return [module for module, _ in self.layout.modules()]

    @property
    def label(self) -> str:
        """Its parts, for a message."""
        return ", ".join(part.format("*") for part, _ in self.layout.parts)


@dataclass
class Selection:
    """The targets of each decoder layer, by the layer's path, and notes for the user."""

    targets: dict[str, list[Target]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def all_targets(self) -> list[Target]:
        return [target for targets in self.targets.values() for target in targets]


class OutputNames:
    """Names each weight as the source does, less a trainer's wrappers, and with any prefix that it lacks."""

    def __init__(self, source: PretrainedCheckpoint) -> None:
        prefix = f"{source.skeleton.base_model_prefix}."
        stored = {
            parameter: WRAPPER_PREFIXES.sub("", binding.weight_names[0])
            for parameter, binding in source.bindings.by_parameter.items()
            if parameter.startswith(prefix)
        }
        is_bare = bool(stored) and all(parameter == prefix + name for parameter, name in stored.items())
        self._prefix = prefix
        self._bare = set(stored.values()) if is_bare else set()

    def __call__(self, weight: str) -> str:
        name = WRAPPER_PREFIXES.sub("", weight)
        return self._prefix + name if name in self._bare else name


def select_targets(source: PretrainedCheckpoint, recipe: Recipe) -> Selection:
    """Choose what a recipe quantizes: the GEMMs of the text decoder's layers that engines run in 4 bits."""
    selector = _Selector(source)
    groups = {
        path: list(selector.groups_in(path, layer)) for path, layer in decoder_layers(source.skeleton).items()
    }
    every_target = [target for layer in groups.values() for group in layer for target in group]
    _validate_patterns(recipe.exclude, source, every_target)

    selection = Selection(notes=selector.notes)
    is_excluded = Nvfp4(W4A16, recipe.exclude).excludes_module
    for path, layer_groups in groups.items():
        selection.targets[path] = []
        for group in layer_groups:  # engines run each of these in one format
            modules = [module for target in group for module in target.modules]
            excluded = [module for module in modules if is_excluded(module)]
            if not excluded:
                selection.targets[path] += group
            elif len(excluded) < len(modules):
                fused = ", ".join(target.label for target in group)
                selection.notes.append(
                    f"{fused} all stay in 16 bits: engines fuse them, and {excluded[0]} is excluded"
                )

    selected = selection.all_targets
    if not selected:
        raise UsageError("Nothing is left to quantize.")
    if recipe.format != MODELOPT and any(target.stack_name for target in selected):
        raise UsageError(
            f"--format {recipe.format} has no layout for {source.summary.name}'s experts. Use {MODELOPT}."
        )
    return selection


def expert_projections(experts: torch.nn.Module) -> tuple[str, str]:
    """Name the two stacked parameters of a layer's experts."""
    return "gate_up_proj" if hasattr(experts, "gate_up_proj") else "up_proj", "down_proj"


def can_calibrate(experts: torch.nn.Module, source: PretrainedCheckpoint) -> bool:
    """Say whether a stack of experts is called in a way that `calibrate.experts` knows."""
    if type(experts).__name__ == "Llama4TextExperts":
        return bool(source.skeleton.config.get_text_config().num_experts_per_tok == 1)
    return hasattr(experts, "has_gate")  # transformers sets it on those that share its experts interface


class _Selector:
    """Finds the GEMMs that could be quantized, and notes those that cannot."""

    def __init__(self, source: PretrainedCheckpoint) -> None:
        self.notes: list[str] = []
        self._source = source
        self._output_name = OutputNames(source)
        ties = tied_parameters(source.skeleton)
        self._tied = {*ties, *ties.values()}
        self._layer_paths = list(decoder_layers(source.skeleton))

    def groups_in(self, path: str, layer: torch.nn.Module) -> Iterator[list[Target]]:
        """Yield the layer's targets, in groups that must all be in one format."""
        for parent_name, parent in layer.named_modules():
            parent_path = f"{path}.{parent_name}".rstrip(".")
            if is_stacked_experts(parent):
                group = self._expert_targets(parent_path, parent)
                if group and self._is_aligned(group):
                    yield group
                continue
            self._note_unknown_stacks(parent_path, parent)
            linears = {
                name: module
                for name, module in parent.named_children()
                if is_linear(module) and not ALWAYS_16_BITS.search(f"{parent_name}.{name}".lstrip("."))
            }
            for names in _fuse(linears):
                target = self._dense_target({f"{parent_path}.{name}.weight": linears[name] for name in names})
                if target and self._is_aligned([target]):
                    yield [target]

    def _dense_target(self, modules: dict[str, torch.nn.Module]) -> Target | None:
        parts = []
        for parameter, module in modules.items():
            binding = self._source.bindings.by_parameter.get(parameter)
            if parameter in self._tied or binding is None or binding.converter or hasattr(module, "n_groups"):
                self.notes.append(
                    f"{parameter.removesuffix('.weight')} stays in 16 bits: it is no plain matrix of its own"
                )
                return None
            rows, columns = _shape(module)
            parts.append((self._output_name(binding.weight_names[0]).removesuffix(".weight"), rows))
        first = next(iter(modules))
        layout = Parameter(first, tuple(parts), columns, transposed=is_transposed(modules[first]))
        return Target(layout, tuple(modules), *self._place(first))

    def _expert_targets(self, path: str, experts: torch.nn.Module) -> list[Target]:
        targets = [
            self._expert_target(path, experts, projection) for projection in expert_projections(experts)
        ]
        if None in targets or not can_calibrate(experts, self._source):
            self.notes.append(
                f"{path} stays in 16 bits: nibbleflow does not know the layout of these experts"
            )
            return []
        return [target for target in targets if target]

    def _expert_target(self, path: str, experts: torch.nn.Module, projection: str) -> Target | None:
        parameter = f"{path}.{projection}"
        binding = self._source.bindings.by_parameter.get(parameter)
        if binding is None or parameter in self._tied:
            return None
        num_experts, rows, columns = getattr(experts, projection).shape
        if is_transposed(experts):
            rows, columns = columns, rows
        stored = self._output_name(binding.weight_names[0])
        stack_name = None
        if binding.converter and EXPERT_NUMBER.fullmatch(stored):
            if {type(operation).__name__ for operation in binding.converter.operations} - STACKING_OPERATIONS:
                return None
            firsts = [
                binding.sources[pattern][0]
                for pattern in binding.converter.source_patterns
                if pattern in binding.sources
            ]
            names = [
                EXPERT_NUMBER.sub(r"\1{}\3", self._output_name(name)).removesuffix(".weight")
                for name in firsts
            ]
        elif getattr(experts, "has_bias", False) or type(experts).__name__ == "Llama4TextExperts":
            stack_name = stored  # as ModelOpt exports gpt-oss and Llama 4
            names = [f"{stored.rpartition('.')[0]}.{{}}.{projection}"]
        elif len(binding.weight_names) == 1 and getattr(experts, "is_concatenated", True):
            # Engines want them one by one, beside where the stack was: X.experts.Y, or Granite's X.Y.weight.
            root = stored.rsplit(".", 2)[0]
            parts = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
            names = [f"{root}.experts.{{}}.{part}" for part in parts]
        else:
            return None
        layout = Parameter(
            parameter, tuple((name, rows // len(names)) for name in names), columns, num_experts
        )
        return Target(layout, (parameter,), *self._place(parameter), stack_name)

    def _place(self, parameter: str) -> tuple[int, Block]:
        """Find a parameter's layer, and its block by the classes of the modules that hold it."""
        layer, layer_path = next(
            (index, path) for index, path in enumerate(self._layer_paths) if parameter.startswith(f"{path}.")
        )
        path = parameter.rpartition(".")[0]
        while path != layer_path:
            if TOKEN_MIXER.search(type(self._source.skeleton.get_submodule(path)).__name__):
                return layer, "attention"
            path = path.rpartition(".")[0]
        return layer, "MLP"

    def _is_aligned(self, group: list[Target]) -> bool:
        for target in group:
            columns = target.layout.columns or 0
            if columns % BLOCK:
                note = f"{target.label} stays in 16 bits: its width {columns} is not a multiple of {BLOCK}"
                self.notes.append(f"{note}. So do the experts' other matrices" if len(group) > 1 else note)
                return False
        return True

    def _note_unknown_stacks(self, path: str, module: torch.nn.Module) -> None:
        if "expert" in type(module).__name__.lower() and list(module.parameters(recurse=False)):
            self.notes.append(
                f"{path} stays in 16 bits: nibbleflow does not know the layout of these experts"
            )


def _shape(linear: torch.nn.Module) -> tuple[int, int]:
    """Return a linear module's outputs and inputs."""
    first, second = linear.get_parameter("weight").shape
    return (second, first) if is_transposed(linear) else (first, second)


def _fuse(linears: dict[str, torch.nn.Module]) -> Iterator[list[str]]:
    """Group sibling modules as engines fuse them."""
    remaining = dict(linears)
    for fused in FUSED_MODULES:
        names = [name for name in fused if name in remaining]
        if len(names) > 1 and len({_shape(remaining[name])[1] for name in names}) == 1:
            yield names
            for name in names:
                del remaining[name]
    for name in remaining:
        yield [name]


def _validate_patterns(
    patterns: tuple[str, ...], source: PretrainedCheckpoint, targets: list[Target]
) -> None:
    """Raise UsageError if a pattern of --exclude matches no module."""
    if not patterns:
        return
    output_name = OutputNames(source)
    modules = {HEAD, *(output_name(name).rpartition(".")[0] for name in source.weights)}
    modules.update(module for target in targets for module in target.modules)
    for pattern in patterns:
        if not any(map(Nvfp4(W4A16, (pattern,)).excludes_module, modules)):
            example = targets[0].modules[0] if targets else min(modules)
            raise UsageError(f"--exclude {pattern!r} matches no module. They have names like {example}.")
