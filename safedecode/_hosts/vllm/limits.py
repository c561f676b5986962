"""What one request may cost, since every other request waits meanwhile. docs/vllm.md lists these.

They count sizes and steps of work, never time: under tensor parallelism, every rank has to decide alike.
"""

ARGUMENTS = 100
OPTION_CHARACTERS = 16_000  # all of a request's options, as JSON
ENTRIES = 256  # in all of its lists together
ENTRY_CHARACTERS = 100
SCHEMA_CHARACTERS = 64_000
PATTERN_CHARACTERS = 256  # of a regex to close, which `re` compiles uncounted
SHORTEST_DOCUMENT_BYTES = 2_000  # near the budget, every step checks an ending that may be this long
COUNTED_PROMPT_TOKENS = 4_096

# In the units of `WorkLimit`. The hardest of JSONSchemaBench's 300 real schemas takes 860,000 to read.
PREPARATION_WORK = 1_500_000
# What a reply has in hand. It pays for its schema again in the engine, where less may be cached.
REPLY_WORK = 2 * PREPARATION_WORK
WORK_EARNED_PER_ROW = 1_000  # at each step; some thirty times what a token usually costs
