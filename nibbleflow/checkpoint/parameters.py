"""Which checkpoint tensors an architecture needs, grouped as the engine multiplies them."""

from collections.abc import Iterator
from dataclasses import dataclass

from nibbleflow.checkpoint.architecture import Architecture

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"


@dataclass(frozen=True)
class Parameter:
    """One runtime tensor: its parts' rows, stacked, and once for each expert if there are experts."""

    name: str
    parts: tuple[tuple[str, int], ...]  # module name, with {} for the expert's number, and its rows
    columns: int | None = None  # None for a vector
    experts: int = 0
    suffix: str = "weight"
    quantizable: bool = False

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
    vocabulary, hidden = model.vocab_size, model.hidden_size
    found = [Parameter("embedding", ((EMBEDDING, vocabulary),), hidden)]
    for layer in range(model.layers):
        found += [*_attention(model, layer), *_feed_forward(model, layer)]
    found.append(Parameter("norm", (("model.norm", hidden),)))
    if not model.tied_head:
        found.append(Parameter("head", ((HEAD, vocabulary),), hidden))
    return found


def _attention(model: Architecture, layer: int) -> Iterator[Parameter]:
    root, hidden = f"model.layers.{layer}.self_attn", model.hidden_size
    query, key = model.heads * model.head_dim, model.kv_heads * model.head_dim
    qkv = ((f"{root}.q_proj", query), (f"{root}.k_proj", key), (f"{root}.v_proj", key))
    output = ((f"{root}.o_proj", hidden),)
    yield Parameter(f"{layer}.attention_norm", ((f"model.layers.{layer}.input_layernorm", hidden),))
    yield Parameter(f"{layer}.qkv", qkv, hidden, quantizable=True)
    yield Parameter(f"{layer}.output", output, query, quantizable=True)
    if model.qkv_bias:
        yield Parameter(f"{layer}.qkv_bias", qkv, suffix="bias")
    if model.output_bias:
        yield Parameter(f"{layer}.output_bias", output, suffix="bias")
    if model.qk_norm:
        norms = ((f"{root}.q_norm", model.head_dim), (f"{root}.k_norm", model.head_dim))
        yield Parameter(f"{layer}.qk_norm", norms)


def _feed_forward(model: Architecture, layer: int) -> Iterator[Parameter]:
    root, hidden = f"model.layers.{layer}.mlp", model.hidden_size
    width, count = model.mlp_width, 0
    yield Parameter(f"{layer}.mlp_norm", ((f"model.layers.{layer}.post_attention_layernorm", hidden),))
    if experts := model.experts_in(layer):
        root = f"model.layers.{layer}.{experts.module}"
        yield Parameter(f"{layer}.router", ((f"{root}.{experts.router}", experts.count),), hidden)
        root, width, count = root + ".experts.{}", experts.width, experts.count
    gate_up = ((f"{root}.gate_proj", width), (f"{root}.up_proj", width))
    yield Parameter(f"{layer}.gate_up", gate_up, hidden, count, quantizable=True)
    yield Parameter(f"{layer}.down", ((f"{root}.down_proj", hidden),), width, count, quantizable=True)
