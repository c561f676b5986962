"""Schema-guided generation. Each room imports only those before it.

- `types` turns whatever a caller gives into JSON Schema.
- `compile` rewrites that into a few plain shapes, and those into llguidance's grammar.
- `check` judges the finished reply against the schema as it was written.
- `schema` holds the three together.
- `follow` masks and closes. The grammar says what may come next, and a cursor how the document could end soonest.
  A `BoundValue` masks the tokens after which no ending fits, and a `Guide` puts prose around it.
"""

from safedecode._schema.changes import (
    ForcedBytes,
    MaskedToken,
    OverruledValue,
    Written,
    all_hints,
    forced_values,
    hint,
    is_respelling,
    overruled_values,
)
from safedecode._schema.compile.shapes import KeyOrder
from safedecode._schema.compile.work import TooMuchWorkError, WorkLimit
from safedecode._schema.follow.guide import Guide, start_guide
from safedecode._schema.follow.tokens import Speller, TokenTables, build_schema_tables
from safedecode._schema.follow.value import Binding, BoundValue, GuideOutcome
from safedecode._schema.schema import Schema

__all__ = [
    "Binding",
    "BoundValue",
    "ForcedBytes",
    "Guide",
    "GuideOutcome",
    "KeyOrder",
    "MaskedToken",
    "OverruledValue",
    "Schema",
    "Speller",
    "TokenTables",
    "TooMuchWorkError",
    "WorkLimit",
    "Written",
    "all_hints",
    "build_schema_tables",
    "forced_values",
    "hint",
    "is_respelling",
    "overruled_values",
    "start_guide",
]
