"""Lists the checkpoint tensors that an architecture needs, fused as the engine's GEMMs take them."""

from collections.abc import Iterator
from dataclasses import dataclass

from nibbleflow.models.architecture import Architecture

HEAD = "lm_head"
# Each part of a fused weight: its module's name, with {} for the expert's number, and its rows.
FusedModules = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Parameter:
    """One runtime tensor: its parts' rows, stacked, and once for each expert if there are experts."""

    name: str
    parts: FusedModules
    columns: int | None = None  # None for a vector
    experts: int = 0
    suffix: str = "weight"
    quantizable: bool = False
    transposed: bool = False  # whether it is stored as [columns, rows] when it is not quantized

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self.parts)

    def part_rows(self) -> Iterator[tuple[str, slice]]:
        """Yield each part's name, and the slice of the fused rows that it fills."""
        start = 0
        for part, rows in self.parts:
            yield part, slice(start, start + rows)
            start += rows

    def modules_of(self, part: str) -> list[str]:
        """List a part's stored modules: one for each expert, or only one if there are no experts."""
        return [part.format(expert) for expert in range(self.experts or 1)]

    def modules(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yield each stored module with the shape of its unquantized tensor."""
        for part, rows in self.parts:
            shape = (rows,) if self.columns is None else (rows, self.columns)
            yield from ((module, shape) for module in self.modules_of(part))


def parameters(model: Architecture) -> list[Parameter]:
    """List the parameters in the order of the forward pass, in which files also tend to hold them."""
    names = model.names
    vocab_size = model.vocab_size
    hidden_size = model.hidden_size
    all_parameters = [Parameter("embedding", ((names.embedding, vocab_size),), hidden_size)]
    if names.positions:
        all_parameters.append(Parameter("positions", ((names.positions, model.context_length),), hidden_size))
    for layer in range(model.layers):
        all_parameters += _attention(model, layer)
        all_parameters += _feed_forward(model, layer)
    all_parameters += _norm(model, "norm", names.norm)
    if not model.tied_head:
        all_parameters.append(Parameter("head", ((HEAD, vocab_size),), hidden_size))
    return all_parameters


def _norm(model: Architecture, name: str, module: str) -> Iterator[Parameter]:
    yield Parameter(name, ((module, model.hidden_size),))
    if model.layer_norm:
        yield Parameter(f"{name}_bias", ((module, model.hidden_size),), suffix="bias")


def _projection(
    model: Architecture, name: str, parts: FusedModules, columns: int, has_bias: bool, experts: int = 0
) -> Iterator[Parameter]:
    yield Parameter(name, parts, columns, experts, quantizable=True, transposed=model.transposed)
    if has_bias:
        yield Parameter(f"{name}_bias", parts, suffix="bias")


def _attention(model: Architecture, layer: int) -> Iterator[Parameter]:
    names = model.names
    prefix = names.layer.format(layer)
    query_size = model.heads * model.head_dim
    kv_size = model.kv_heads * model.head_dim
    qkv_rows = (query_size, kv_size, kv_size) if len(names.qkv) == 3 else (query_size + 2 * kv_size,)
    qkv = tuple((f"{prefix}.{name}", rows) for name, rows in zip(names.qkv, qkv_rows, strict=True))
    output = ((f"{prefix}.{names.output}", model.hidden_size),)
    yield from _norm(model, f"{layer}.attention_norm", f"{prefix}.{names.attention_norm}")
    yield from _projection(model, f"{layer}.qkv", qkv, model.hidden_size, model.qkv_bias)
    yield from _projection(model, f"{layer}.output", output, query_size, model.output_bias)
    if model.qk_norm:
        qk_norm = tuple((f"{prefix}.{name}", model.head_dim) for name in names.qk_norm)
        yield Parameter(f"{layer}.qk_norm", qk_norm)


def _feed_forward(model: Architecture, layer: int) -> Iterator[Parameter]:
    names = model.names
    prefix = names.layer.format(layer)
    hidden_size = model.hidden_size
    yield from _norm(model, f"{layer}.mlp_norm", f"{prefix}.{names.mlp_norm}")
    if experts := model.experts_in(layer):
        moe_prefix = f"{prefix}.{experts.module}"
        yield Parameter(f"{layer}.router", ((f"{moe_prefix}.{experts.router}", experts.count),), hidden_size)
        mlp_prefix = moe_prefix + ".experts.{}"
        intermediate_size = experts.width
        num_experts = experts.count
    else:
        mlp_prefix = f"{prefix}.mlp"
        intermediate_size = model.mlp_width
        num_experts = 0
    gate_up = tuple((f"{mlp_prefix}.{name}", intermediate_size) for name in names.gate_up)
    down = ((f"{mlp_prefix}.{names.down}", hidden_size),)
    yield from _projection(model, f"{layer}.gate_up", gate_up, hidden_size, model.mlp_bias, num_experts)
    yield from _projection(model, f"{layer}.down", down, intermediate_size, model.mlp_bias, num_experts)
