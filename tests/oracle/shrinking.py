"""Cuts a program that fails down to a small one that fails in the same way."""

from oracle.reference import STATEMENTS, is_block


def shrink(case, fails):
    """Takes the first simpler case that still `fails`, until there is none."""
    while True:
        simpler = next((c for c in _simpler_cases(case) if c.is_allowed() and fails(c)), None)
        if simpler is None:
            return case
        case = simpler


def _simpler_cases(case):
    for program in _simpler_programs(case.program):
        yield case._replace(program=program)
    if case.outer != "eager":
        yield case._replace(outer="eager")


def _simpler_programs(program):
    for i, statement in enumerate(program):
        for replacement in [[], *_replacements(statement)]:
            yield [*program[:i], *replacement, *program[i + 1 :]]


def _replacements(statement):
    if is_block(statement):
        kind, option, body = statement
        yield body
        if kind.endswith("stack") and (plain := kind.partition(" of ")[0]) in STATEMENTS:
            yield [(plain, option, body)]
        if " rows " in kind:
            yield [(kind.partition(" of ")[0] + " of a stack", option, body)]
        if option:
            yield [(kind, 0, body)]
        for simpler in _simpler_programs(body):
            yield [(kind, option, simpler)]
    elif len(statement) == 3 and statement[2] != "all":
        yield [(*statement[:2], "all")]
