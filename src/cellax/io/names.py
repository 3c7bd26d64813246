"""Pairs the arrays of a file with cells, also between `blocks.w` and `blocks.0.w`, `blocks.1.w`."""

import collections
import itertools
import math
from collections.abc import Container, Iterable, Iterator, Mapping

from cellax.base.types import Shape
from cellax.core.cell import Cell
from cellax.core.protocol import stack_depths
from cellax.io.sources import Part, Source, origin_of
from cellax.trees.paths import member_path

Numbers = tuple[int, ...]
Group = dict[Numbers, str]  # Paths that differ only in their numbers, by those numbers.
Grids = list[Group]  # Groups that each have one path for every member of a stack.


class Pairing:
    """`sources` has what the file offers for each cell; a tied one may get several."""

    def __init__(self, arrays: Mapping[str, Part], targets: Mapping[str, Cell]) -> None:
        self.sources: dict[Cell, list[Source]] = collections.defaultdict(list)
        self.problems: list[str] = []
        self.unused = {path: array for path, array in arrays.items() if path not in targets}
        for path, cell in targets.items():
            if path in arrays:
                self.sources[cell].append(Source([arrays[path]]))
        open_targets = {path: cell for path, cell in targets.items() if path not in arrays}
        self._find_moved_slots(open_targets)
        self._stack_arrays(open_targets)
        self._unstack_arrays({p: c for p, c in open_targets.items() if c not in self.sources})

    def _find_moved_slots(self, targets: dict[str, Cell]) -> None:
        """After a `replace` in a stack, version 0.1.0 misplaced the member's number in the slots
        of `Optimizer(unstack=True)`: `state.mu.w.0.base` for `state.mu.0.w.base`."""
        slots = collections.defaultdict(list)
        for name, array in self.unused.items():
            if origin_of(array).is_ours and "state" in name.split("."):
                slots[_numbers_apart(name)].append(name)
        for path in list(targets) if slots else ():
            if len(names := slots.pop(_numbers_apart(path), [])) == 1:
                self.sources[targets.pop(path)].append(Source([self.unused.pop(names[0])]))

    def _stack_arrays(self, targets: Mapping[str, Cell]) -> None:
        unfilled = []
        for path, groups in _groups(self.unused, targets).items():
            cell, groups = targets[path], self._still_unused(groups)
            depth = len(stack_depths(cell, path))
            # In `a.0.0.w`, either number could be the member's. The cell's stack knows which.
            known = [
                g
                for g in groups
                if all(len(i) == depth and member_path(cell, path, i) == n for i, n in g.items())
            ]
            fits: list[Grids] = []
            for group in known or groups:
                axes = len(cell.shape) - len(self.unused[min(group.values())].shape)
                for grids in _grids(group, cell.shape[:axes]) if axes >= depth else ():
                    if grids not in fits:
                        fits.append(grids)
            if len(fits) == 1:
                for grid in fits[0]:
                    parts = [self.unused.pop(name) for _, name in sorted(grid.items())]
                    self.sources[cell].append(Source(parts, cell.shape[: len(min(grid))]))
            else:
                unfilled.append((path, groups, fits))
        # Report these last: arrays that look like members of one path may belong to a later one.
        for path, groups, fits in unfilled:
            if groups := self._still_unused(groups):
                shapes = {name: self.unused[name].shape for name in groups[0].values()}
                self._refuse(path, targets[path].shape, "file", shapes, fits)

    def _still_unused(self, groups: list[Group]) -> list[Group]:
        return [group for group in groups if self.unused.keys() >= set(group.values())]

    def _unstack_arrays(self, targets: Mapping[str, Cell]) -> None:
        for path, groups in _groups(targets, self.unused).items():
            array = self.unused.pop(path)
            fits: list[Grids] = []
            for group in groups:
                axes = len(array.shape) - len(targets[min(group.values())].shape)
                for grids in _grids(group, array.shape[:axes]) if axes >= 0 else ():
                    cells = [{i: targets[name] for i, name in grid.items()} for grid in grids]
                    is_shared = all(each[i] is cells[0][i] for each in cells for i in each)
                    if is_shared and grids not in fits:
                        fits.append(grids)
            if len(fits) == 1:
                for index, name in fits[0][0].items():
                    self.sources[targets[name]].append(Source([array.part(index)]))
            else:
                shapes = {name: targets[name].shape for name in groups[0].values()}
                self._refuse(path, array.shape, "tree", shapes, fits)

    def _refuse(
        self, path: str, shape: Shape, side: str, members: Mapping[str, Shape], fits: list[Grids]
    ) -> None:
        listed = ", ".join(f"'{name}' {list(members[name])}" for name in list(members)[:4])
        listed += f" and {len(members) - 4} more" if len(members) > 4 else ""
        why = "they fit it in several ways; use rename" if fits else "they do not make up the stack"
        self.problems.append(
            f"'{path}' has shape {list(shape)}, and the {side} has {listed}: {why}"
        )


def _groups(numbered: Iterable[str], wholes: Container[str]) -> dict[str, list[Group]]:
    """For each of `wholes`, such as `blocks.w`, the groups of paths such as `blocks.0.w`."""
    found: dict[str, dict[Numbers, Group]] = collections.defaultdict(dict)
    for name in numbered:
        for whole, positions, index in _without_numbers(name):
            if whole in wholes:
                found[whole].setdefault(positions, {})[index] = name
    return {whole: list(groups.values()) for whole, groups in found.items()}


def _numbers_apart(name: str) -> tuple[str, ...]:
    return tuple(sorted(name.split("."), key=str.isdecimal))


def _without_numbers(name: str) -> Iterator[tuple[str, Numbers, Numbers]]:
    parts = name.split(".")
    numbers = [i for i, part in enumerate(parts) if part.isascii() and part.isdecimal()]
    for count in range(1, min(len(numbers), 4) + 1):  # The limit bounds the search.
        for positions in itertools.combinations(numbers, count):
            rest = ".".join(part for i, part in enumerate(parts) if i not in positions)
            yield rest, positions, tuple(int(parts[i]) for i in positions)


def _grids(group: Group, lengths: Shape) -> list[Grids]:
    """The ways to read some of the group's numbers as indices along axes of these lengths.

    The other numbers belong to stacks whose members share the cell. Each value of those has a grid.
    """
    if math.prod(lengths) > len(group):
        return []
    indices, ways = set(itertools.product(*map(range, lengths))), []
    for axes in itertools.combinations(range(len(min(group))), len(lengths)):
        grids: dict[Numbers, Group] = collections.defaultdict(dict)
        for index, name in group.items():
            others = tuple(number for i, number in enumerate(index) if i not in axes)
            grids[others][tuple(index[i] for i in axes)] = name
        if all(grid.keys() == indices for grid in grids.values()):
            ways.append(list(grids.values()))
    return ways
