"""Which checkpoint tensors an architecture needs, grouped as the engine multiplies them."""

from collections.abc import Iterator
from dataclasses import dataclass

from nibbleflow.models.architecture import Architecture

HEAD = "lm_head"
FusedModules = tuple[tuple[str, int], ...]  # a module's name, with {} for the expert's number, and its rows


@dataclass(frozen=True)
class Parameter:
    """One runtime tensor: its parts' rows, stacked, and once for each expert if there are experts."""

    name: str
    parts: FusedModules
    columns: int | None = None  # None for a vector
    experts: int = 0
    suffix: str = "weight"
    quantizable: bool = False
    transposed: bool = False  # where it is stored unquantized

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self.parts)

    def part_rows(self) -> Iterator[tuple[str, slice]]:
        """Each part, and where it lies among the rows."""
        end = 0
        for part, rows in self.parts:
            yield part, slice(end, end := end + rows)

    def modules_of(self, part: str) -> list[str]:
        return [part.format(expert) for expert in range(self.experts or 1)]

    def modules(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Each stored module with the shape of its unquantized tensor."""
        for part, rows in self.parts:
            shape = (rows,) if self.columns is None else (rows, self.columns)
            yield from ((module, shape) for module in self.modules_of(part))


def parameters(model: Architecture) -> list[Parameter]:
    """In the order of the forward pass, which is also the order in which files tend to hold them."""
    names = model.names
    vocabulary = model.vocab_size
    hidden = model.hidden_size
    found = [Parameter("embedding", ((names.embedding, vocabulary),), hidden)]
    if names.positions:
        found.append(Parameter("positions", ((names.positions, model.context_length),), hidden))
    for layer in range(model.layers):
        found += [*_attention(model, layer), *_feed_forward(model, layer)]
    found += _norm(model, "norm", names.norm)
    if not model.tied_head:
        found.append(Parameter("head", ((HEAD, vocabulary),), hidden))
    return found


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
    root = model.names.layer.format(layer)
    hidden = model.hidden_size
    query = model.heads * model.head_dim
    key = model.kv_heads * model.head_dim
    rows = (query, key, key) if len(names.qkv) == 3 else (query + 2 * key,)
    qkv = tuple(zip((f"{root}.{name}" for name in names.qkv), rows, strict=True))
    yield from _norm(model, f"{layer}.attention_norm", f"{root}.{names.attention_norm}")
    yield from _projection(model, f"{layer}.qkv", qkv, hidden, model.qkv_bias)
    yield from _projection(
        model, f"{layer}.output", ((f"{root}.{names.output}", hidden),), query, model.output_bias
    )
    if model.qk_norm:
        yield Parameter(
            f"{layer}.qk_norm", tuple((f"{root}.{name}", model.head_dim) for name in names.qk_norm)
        )


def _feed_forward(model: Architecture, layer: int) -> Iterator[Parameter]:
    names = model.names
    within = model.names.layer.format(layer)
    hidden = model.hidden_size
    root = f"{within}.mlp"
    width = model.mlp_width
    count = 0
    yield from _norm(model, f"{layer}.mlp_norm", f"{within}.{names.mlp_norm}")
    if experts := model.experts_in(layer):
        root = f"{within}.{experts.module}"
        yield Parameter(f"{layer}.router", ((f"{root}.{experts.router}", experts.count),), hidden)
        root = root + ".experts.{}"
        width = experts.width
        count = experts.count
    gate_up = tuple((f"{root}.{name}", width) for name in names.gate_up)
    down = ((f"{root}.{names.down}", hidden),)
    yield from _projection(model, f"{layer}.gate_up", gate_up, hidden, model.mlp_bias, count)
    yield from _projection(model, f"{layer}.down", down, width, model.mlp_bias, count)
