"""The public signatures as plain data. Each release's are in its `signatures.json`."""

import inspect

import cellax as cx

SPECIAL = ("__call__", "__getitem__", "__setitem__", "__len__", "__iter__", "__array__")


def public_objects():
    for module in cx, cx.nn, cx.util:
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value) and issubclass(value, Warning):
                continue
            if not inspect.ismodule(value):
                yield f"{module.__name__}.{name}", value
            for member, attribute in inspect.getmembers(value) if inspect.isclass(value) else ():
                is_function = inspect.isroutine(attribute) and callable(attribute)
                is_method = is_function or isinstance(attribute, property)
                if is_method and (not member.startswith("_") or member in SPECIAL):
                    yield f"{module.__name__}.{name}.{member}", attribute


def parameters(value):
    """`[name, kind, default]` for each parameter, or None for a property."""
    if isinstance(value, property):
        return None
    return [
        [p.name, p.kind.name, _text(p.default)]
        for p in inspect.signature(value).parameters.values()
    ]


def _text(default):
    if default is inspect.Parameter.empty:
        return None
    return default.__name__ if inspect.isclass(default) else repr(default)


def signatures():
    return {name: parameters(value) for name, value in public_objects()}
