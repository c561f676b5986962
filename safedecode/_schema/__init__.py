"""Schema-guided generation: output types, the mask, closing within the budget, and the final check.

`Schema.parse` reads any output type (`_types`, `_source`) and rewrites it into a few plain shapes (`_rewrite`,
`_graph`). Two things are made of those: llguidance's grammar, which says what may come next (`_grammar`), and
a cursor, which says how the document could end soonest (`_cursor`, `_frames`). `_closing` prices each legal
token by the ending after it, `_document` masks those that no longer fit, and `_guide` puts prose around it.
"""

from safedecode._schema._guide import Guide, Outcome, start_guide
from safedecode._schema._schema import Schema

__all__ = ["Guide", "Outcome", "Schema", "start_guide"]
