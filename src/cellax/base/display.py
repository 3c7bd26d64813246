"""How Treescope shows cells and modules. It alone calls this, so it is no dependency."""

from collections.abc import Mapping
from typing import Any


def rendered(cls: type, parts: Mapping[str, Any], path: str | None, renderer: Any) -> Any:
    import treescope

    return treescope.repr_lib.render_object_constructor(cls, parts, path, renderer)
