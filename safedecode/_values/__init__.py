"""Values as people write them, in any language. It knows no schema, tokenizer or engine.

- `conventions` holds what the caller says of the text, `folding` makes texts comparable, and `cldr` has the words.
- `numbers`, `times`, `dates` and `strings` read one value, exactly or not at all.
- `evidence` finds values in a source.
"""

from .conventions import Conventions
from .dates import read_date, read_date_time
from .evidence import Evidence, find_evidence
from .numbers import read_number
from .strings import read_string_body
from .times import read_time

__all__ = [
    "Conventions", "Evidence", "find_evidence", "read_date", "read_date_time", "read_number", "read_string_body",
    "read_time",
]  # fmt: skip
