"""Shows the example that ends a docstring as code. Markdown would read `>>>` as a quotation."""

import re
from typing import Any

import griffe


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(
                r"(?ms)^>>> .*", "```pycon\n\\g<0>\n```", obj.docstring.value
            )
