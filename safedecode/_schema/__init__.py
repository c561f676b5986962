"""Schema-guided generation. Each module or package imports only those before it.

- `specs` turns whatever a caller gives into JSON Schema.
- `compile` rewrites that into a few plain shapes, and those into llguidance's grammar.
- `check` validates the finished reply against the schema as it was written.
- `schema` holds the three together.
- `changes` says which values a mask changed.
- `ahead` reads a value that the model finished with no mask, and converts or refuses it.
- `follow` masks and closes. The grammar says what may come next, and a cursor how the document could end soonest.
  A `BoundValue` masks the tokens after which no ending fits, and a `Guide` puts prose around it.
"""

from .ahead.look_ahead import Conversion, LookAhead, Rejection, Unchanged, Verdict
from .compile.work import TooMuchWorkError, WorkLimit
from .follow.guide import Guide, GuideOptions, start_guide
from .follow.seam import Seam
from .follow.value import BoundValue, GuideOutcome
from .schema import Schema

__all__ = [
    "BoundValue", "Conversion", "Guide", "GuideOptions", "GuideOutcome", "LookAhead", "Rejection", "Schema", "Seam",
    "TooMuchWorkError", "Unchanged", "Verdict", "WorkLimit", "start_guide",
]  # fmt: skip
