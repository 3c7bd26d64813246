"""A call, and how the next one follows from it."""

from typing import NamedTuple

from calls import settings
from calls.arguments import Argument, neighbour, random_argument
from calls.functions import Function, random_function, random_stage

STYLES = ["positional", "keyword", "fresh lambda"]


class Call(NamedTuple):
    function: Function
    argument: Argument
    model: int = 0
    style: str = "positional"
    flags: tuple[str, ...] = ()

    def __str__(self):
        flags = "".join(f", under {flag}" for flag in self.flags)
        return f"[{self.function}] of model {self.model}, {self.style}, on {self.argument}{flags}"


def first_call(rng, home):
    return Call(random_function(rng, home), random_argument(rng, home))


def next_call(rng, call, homes):
    """The last call with one thing changed, which is what a cache is most likely to overlook."""
    function, home = call.function, homes[call.model]
    elsewhere = function._replace(place=neighbour(rng, function.place))
    changes = [
        (8, {"argument": random_argument(rng, home)}),
        (1, {}),
        (2, {"style": rng.choice(STYLES)}),
        (2, {"model": 1 - call.model}),
        (6 if function.names_its_place() else 0, {"function": elsewhere}),
        (1, {"function": function._replace(first=random_stage(rng))}),
        (1, {"function": random_function(rng, home)}),
        (4, {"flags": tuple(rng.sample(list(settings.SETTINGS), rng.choice([1, 1, 2])))}),
        (4 if call.flags else 0, {"flags": ()}),
    ]
    weights, fields = zip(*changes, strict=True)
    return call._replace(**rng.choices(fields, weights)[0])
