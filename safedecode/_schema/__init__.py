"""Schema-guided generation. Each module or package imports only those before it.

- `specs` turns whatever a caller gives into JSON Schema.
- `compile` rewrites that into a few plain shapes, and those into llguidance's grammar.
- `check` validates the finished reply against the schema as it was written.
- `schema` holds the three together.
- `changes` says which values a mask changed.
- `follow` masks and closes. The grammar says what may come next, and a cursor how the document could end soonest.
  A `BoundValue` masks the tokens after which no ending fits, and a `Guide` puts prose around it.
"""

from .compile.work import TooMuchWorkError, WorkLimit
from .follow.guide import Guide, GuideOptions, start_guide
from .follow.value import BoundValue, GuideOutcome
from .schema import Schema

__all__ = [
    "BoundValue", "Guide", "GuideOptions", "GuideOutcome", "Schema", "TooMuchWorkError", "WorkLimit", "start_guide",
]  # fmt: skip
