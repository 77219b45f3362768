"""Writes tensors that come in any order into an image, each as soon as its fused matrix is whole."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch

from nibbleflow.engine.weights.index import Place, PlacementError, TensorIndex
from nibbleflow.engine.weights.layout import WeightImage
from nibbleflow.engine.weights.parts import Part, Stack, index_experts
from nibbleflow.engine.weights.writer import ImageWriter
from nibbleflow.errors import FAULTS_SHOWN, Fault, NibbleflowError
from nibbleflow.models.parameters import Parameter

MAX_HELD_DEVICE_BYTES = 1 << 30  # of tensors that wait for their siblings; the rest wait on the host
EMBEDDING = "embedding"
SENT_TWICE = "sent twice in one update"
MIXED_FORMS = "fused matrices must come all in 16 bits, or all packed"


class NamedTensor(NamedTuple):
    """A tensor as a trainer sent it. Its memory is valid only until its bucket has been added."""

    name: str
    dtype: str  # as safetensors spells it
    values: torch.Tensor


class _Piece(NamedTuple):
    name: str
    place: Place
    values: torch.Tensor


# The pieces of one fused matrix, or of one expert's, by part and by role.
_Matrix = dict[tuple[int, int], _Piece]
_MatrixKey = tuple[str, int]  # the parameter's name and the expert


class Assembler:
    """One update's progress. After an exception, it and its image are of no use."""

    def __init__(
        self,
        image: WeightImage,
        index: TensorIndex,
        device: torch.device,
        launch_lock: AbstractContextManager[object],
    ) -> None:
        self._layout = image.layout
        self._index = index
        self._device = device
        self._launch_lock = launch_lock
        self._writer = ImageWriter(image, device)
        self._unfinished: dict[_MatrixKey, _Matrix] = defaultdict(dict)
        # The experts that each parameter still lacks.
        self._missing = {each.name: set(range(each.experts or 1)) for each in self._layout.parameters}
        self._num_matrices = sum(map(len, self._missing.values()))
        self._tied_names: set[bool] = set()  # whether the embedding has come as a tied head, or as itself

    @property
    def is_complete(self) -> bool:
        """Whether every tensor has come. The embedding is awaited even if its tied head is there."""
        return not any(self._missing.values()) and False in self._tied_names

    def assume_complete(self) -> None:
        """Take the image to be whole, so that tensors which come after a commit are only checked."""
        for experts in self._missing.values():
            experts.clear()
        self._tied_names.add(False)

    def add_bucket(self, tensors: Iterable[NamedTensor]) -> None:
        """Write what these tensors complete, and keep a copy of the rest. This waits for the device."""
        faults = []
        touched: dict[_MatrixKey, None] = {}
        stacks = []
        tied_copies = []
        for name, dtype, values in tensors:
            try:
                place = self._index.locate(name, dtype, tuple(values.shape))
                if place is None:
                    continue
                piece = _Piece(name, place, values)
                if place.parameter.name == EMBEDDING and self._is_second_copy(place):
                    tied_copies.append(Stack([name], values[None]))
                elif place.expert is None:
                    self._claim_stack(place.parameter)
                    stacks.append(piece)
                else:
                    touched[self._add_piece(piece)] = None
            except PlacementError as error:
                faults.append(Fault(name, str(error)))
        _require_no_faults(faults)

        for piece in stacks:
            self._write(piece.place.parameter, self._parts_of_stack(piece))
        for matrices in self._take_whole(touched):
            self._write_matrices(matrices)
        with self._launch_lock:
            for tied in tied_copies:
                self._writer.compare_with_embedding(tied)
            self._copy_unfinished(touched)
        _require_no_faults(self._writer.take_faults())

    def require_finished(self, is_partial: bool) -> None:
        """Raise NibbleflowError, naming what is missing, unless the update may be committed."""
        if not is_partial:
            _require_no_faults(list(self._missing_tensors(self._missing_matrices(), "missing")))
            return
        faults = list(self._missing_tensors(self._unfinished, "missing; fused matrices are replaced whole"))
        if self._tied_names == {True}:
            faults.append(
                Fault(
                    f"{self._layout.model.names.head}.weight",
                    "is tied to the embedding, which must be sent too",
                )
            )
        if not faults and sum(map(len, self._missing.values())) == self._num_matrices:
            faults.append(Fault("the partial update", "none of its tensors is one of the model's weights"))
        _require_no_faults(faults)

    def first_missing(self) -> str | None:
        """Name a tensor that has not come yet."""
        return next((fault.subject for fault in self._missing_tensors(self._missing_matrices(), "")), None)

    def _missing_matrices(self) -> Iterator[_MatrixKey]:
        return ((name, expert) for name, experts in self._missing.items() for expert in sorted(experts))

    def _is_second_copy(self, place: Place) -> bool:
        if place.is_tied_head in self._tied_names:
            raise PlacementError(SENT_TWICE)
        self._tied_names.add(place.is_tied_head)
        return len(self._tied_names) > 1

    def _claim_stack(self, parameter: Parameter) -> None:
        missing = self._missing[parameter.name]
        if len(missing) < parameter.experts or any((parameter.name, e) in self._unfinished for e in missing):
            raise PlacementError(SENT_TWICE)
        missing.clear()

    def _add_piece(self, piece: _Piece) -> _MatrixKey:
        place = piece.place
        assert place.expert is not None and place.part_index is not None
        key = (place.parameter.name, place.expert)
        if place.expert not in self._missing[place.parameter.name]:
            raise PlacementError(SENT_TWICE)
        matrix = self._unfinished[key]
        if (place.part_index, place.role) in matrix:
            raise PlacementError(SENT_TWICE)
        is_online = place.parameter.name in self._layout.online_names
        if is_online and matrix and next(iter(matrix.values())).place.num_roles != place.num_roles:
            raise PlacementError(MIXED_FORMS)
        matrix[place.part_index, place.role] = piece
        return key

    def _take_whole(self, keys: Iterable[_MatrixKey]) -> list[dict[int, _Matrix]]:
        """Remove the matrices that are whole, and group by expert those that can be written together."""
        groups: dict[object, dict[int, _Matrix]] = defaultdict(dict)
        for name, expert in keys:
            matrix = self._unfinished[name, expert]
            firsts = [piece.place for (_, role), piece in matrix.items() if role == 0]
            has_all_parts = bool(firsts) and len(firsts) == len(firsts[0].parameter.parts)
            if has_all_parts and len(matrix) == sum(place.num_roles for place in firsts):
                form = frozenset(
                    (key, piece.values.dtype, piece.values.shape, id(piece.place.format))
                    for key, piece in matrix.items()
                )
                groups[name, form][expert] = self._unfinished.pop((name, expert))
                self._missing[name].remove(expert)
        return list(groups.values())

    def _write_matrices(self, by_expert: dict[int, _Matrix]) -> None:
        experts = sorted(by_expert)
        first = by_expert[experts[0]]
        parameter = first[0, 0].place.parameter
        expert_index = index_experts(experts, parameter.experts)
        parts = []
        for part_index, (_, rows) in enumerate(parameter.part_rows()):
            roles = range(first[part_index, 0].place.num_roles)
            stacks = [
                self._stack([by_expert[expert][part_index, role] for expert in experts]) for role in roles
            ]
            module_format = first[part_index, roles[-1]].place.format  # the last role tells dialects apart
            parts.append(Part(part_index, rows, expert_index, module_format, stacks))
        self._write(parameter, parts)

    def _stack(self, pieces: list[_Piece]) -> Stack:
        device = self._device
        with self._launch_lock:
            tensors = [piece.values.to(device) for piece in pieces]
            values = torch.stack(tensors) if len(tensors) > 1 else tensors[0][None]
        return Stack([piece.name for piece in pieces], values)

    def _parts_of_stack(self, piece: _Piece) -> list[Part]:
        parameter = piece.place.parameter
        names = [f"expert {expert} of {piece.name}" for expert in range(parameter.experts)]
        both_rows = zip(parameter.part_rows(), self._index.unsharded(parameter).part_rows(), strict=True)
        return [
            Part(part_index, rows, slice(None), None, [Stack(names, piece.values[:, whole_rows])])
            for part_index, ((_, rows), (_, whole_rows)) in enumerate(both_rows)
        ]

    def _write(self, parameter: Parameter, parts: list[Part]) -> None:
        with self._launch_lock:
            self._writer.write(parameter, parts)

    def _copy_unfinished(self, touched: Iterable[_MatrixKey]) -> None:
        """Copy the bucket's tensors that still wait for siblings, since its memory is about to be reused."""
        waiting = [self._unfinished[key] for key in touched if key in self._unfinished]
        if not waiting:
            return
        pieces = (piece for matrix in self._unfinished.values() for piece in matrix.values())
        num_bytes = sum(piece.values.nbytes for piece in pieces if piece.values.is_cuda)
        device = self._device if num_bytes <= MAX_HELD_DEVICE_BYTES else torch.device("cpu")
        for matrix in waiting:
            for key, piece in matrix.items():
                matrix[key] = piece._replace(values=piece.values.to(device, copy=True))

    def _missing_tensors(self, keys: Iterable[_MatrixKey], problem: str) -> Iterator[Fault]:
        """Name the tensors that these matrices lack, in the form in which their other tensors came."""
        parameters = {parameter.name: parameter for parameter in self._layout.parameters}
        module_formats = self._layout.description.module_formats
        for name, expert in keys:
            parameter = parameters[name]
            matrix = self._unfinished.get((name, expert), {})
            sent_formats = [piece.place.format for piece in matrix.values()]
            for part_index, (part, _) in enumerate(parameter.parts):
                module = part.format(expert)
                module_format = module_formats.get(module) if parameter.quantizable else None
                if name in self._layout.online_names:
                    module_format = sent_formats[0] if sent_formats else None
                suffixes = module_format.suffixes if module_format else (parameter.suffix,)
                for role, suffix in enumerate(suffixes):
                    if (part_index, role) not in matrix:
                        yield Fault(f"{module}.{suffix}", problem)


def _require_no_faults(faults: list[Fault]) -> None:
    """Raise NibbleflowError that lists the first of an update's faults, if it has any."""
    if not faults:
        return
    lines = ["The update is not sound:", *(f"  {fault}" for fault in faults[:FAULTS_SHOWN])]
    if len(faults) > FAULTS_SHOWN:
        lines.append(f"  and {len(faults) - FAULTS_SHOWN} more")
    raise NibbleflowError("\n".join(lines))
