"""The random programs under `jax.disable_jit()`, where our transforms run as plain Python."""

import jax
import pytest

from cellax.runtime import as_python
from oracle import running
from oracle.test_oracle import COUNT, SEED, SOAK, error_of, first_cases, shrunk

SHARE = 20 if SOAK else 6  # Each operation compiles on its own, which takes seconds.


@pytest.mark.long
@pytest.mark.parametrize("part", range(max(COUNT // 50 // SHARE, 1)))
def test_random_programs_as_python(part):
    with jax.disable_jit():
        cases = first_cases(f"{SEED}, as Python, part {part}", 4 * SHARE)
        for case in [case for case in cases if SOAK or case.cost() < 20][:SHARE]:
            if error := error_of(case := case._replace(compiled=True)):
                error.add_note(f"The program: {case}\nShrunk: {shrunk(case, error)}")
                raise error


def test_the_oracle_catches_a_write_that_stays_in_the_journal(monkeypatch):
    program = [("scan", 0, [("add", "cell", "all")])]
    with jax.disable_jit():
        running.check("eager", program)
        monkeypatch.setattr(as_python.Uncommitted, "commit", lambda done: done.result)
        with pytest.raises(AssertionError, match="cell"):
            running.check("eager", program)


@pytest.mark.long
def test_a_program_that_the_search_has_found():
    with jax.disable_jit():
        running.check("microbatch", [("lmap", 0, [("narrowed", "param", "computed")])], True, 0)
