"""Pairs the arrays of a file with cells, also between `blocks.w` and `blocks.0.w`, `blocks.1.w`."""

import collections
import itertools
import math
from collections.abc import Collection, Container, Iterable, Iterator, Mapping

from cellax.base.types import Shape
from cellax.core.cell import Cell
from cellax.core.protocol import stack_depths
from cellax.io.sources import Part, Source, origin_of
from cellax.trees.paths import member_path, parts_of

Numbers = tuple[int, ...]
Group = dict[Numbers, str]  # Paths that differ only in their numbers, by those numbers.
Grids = list[Group]  # Groups that each have one path for every member of a stack.

# These bound the work for one name, whatever a file holds.
_MOST_NESTED_STACKS, _MOST_CHOICES_OF_NUMBERS, _MOST_DIGITS = 4, 1000, 12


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


def _groups(numbered: Iterable[str], wholes: Collection[str]) -> dict[str, list[Group]]:
    """For each of `wholes`, such as `blocks.w`, the groups of paths such as `blocks.0.w`."""
    found: dict[str, dict[Numbers, Group]] = collections.defaultdict(dict)
    lengths = collections.defaultdict(set)
    for whole in wholes:
        lengths[_words(whole)].add(len(parts_of(whole)))
    for name in numbered:
        for whole, positions, index in _without_numbers(name, lengths.get(_words(name), ())):
            if whole in wholes:
                found[whole].setdefault(positions, {})[index] = name
    return {whole: list(groups.values()) for whole, groups in found.items()}


def _numbers_apart(name: str) -> tuple[str, ...]:
    return tuple(sorted(name.split("."), key=str.isdecimal))


def _is_number(part: str) -> bool:
    return part.isascii() and part.isdecimal() and len(part) <= _MOST_DIGITS


def _words(name: str) -> tuple[str, ...]:
    return tuple(itertools.filterfalse(_is_number, parts_of(name)))


def _without_numbers(name: str, lengths: Container[int]) -> Iterator[tuple[str, Numbers, Numbers]]:
    """The ways to shorten `name` to one of these `lengths`, by leaving out numbers."""
    parts = parts_of(name)
    numbers = [i for i, part in enumerate(parts) if _is_number(part)]
    for count in range(1, _MOST_NESTED_STACKS + 1):
        choices = math.comb(len(numbers), count)
        if len(parts) - count not in lengths or choices > _MOST_CHOICES_OF_NUMBERS:
            continue
        for positions in itertools.combinations(numbers, count):
            rest = ".".join(part for i, part in enumerate(parts) if i not in positions)
            yield rest, positions, tuple(int(parts[i]) for i in positions)


def _grids(group: Group, lengths: Shape) -> list[Grids]:
    """The ways to read some of the group's numbers as indices along axes of these lengths.

    The other numbers belong to stacks whose members share the cell. Each value of those has a grid.
    """
    if not 0 < math.prod(lengths) <= len(group):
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
