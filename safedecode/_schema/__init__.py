"""Schema-guided generation: output types, the mask, closing within the budget, and the final check.

`Schema.parse` reads any output type (`outputs`, `source`) and rewrites it into a few plain shapes (`rewrite`,
`graph`). Two things are made of those: llguidance's grammar, which says what may come next (`grammar`), and
a cursor, which says how the document could end soonest (`cursor`, `frames`). `closing` prices each legal
token by the ending after it, `document` masks those that no longer fit, and `guide` puts prose around it.
"""

from safedecode._schema.follow.guide import Guide, Outcome, start_guide
from safedecode._schema.schema import Schema

__all__ = ["Guide", "Outcome", "Schema", "start_guide"]
