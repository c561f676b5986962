"""One reply, whatever the engine: what is asked of it, its state token by token, and its replay."""

from .decode_options import DecodeOptions
from .host import Host, Job, Keywords, Observer, Stream, rewind_point
from .keywords import GenerateKeywords, GuideKeywords, PolicySource, TokenCount, TransformersKeywords, WrapKeywords
from .reply import Ending, Logprob, Outcome, Reply, ReplyDecoder, warn_of_document, warn_of_loop
from .request import KEYWORDS, Request, RunOptions, request_of, token_ids
from .rows import Rows
from .sequence import Rules, Sequence, Task, build_tables

__all__ = [
    "KEYWORDS", "DecodeOptions", "Ending", "GenerateKeywords", "GuideKeywords", "Host", "Job", "Keywords", "Logprob",
    "Observer", "Outcome", "PolicySource", "Reply", "ReplyDecoder", "Request", "Rows", "Rules", "RunOptions",
    "Sequence", "Stream", "Task", "TokenCount", "TransformersKeywords", "WrapKeywords", "build_tables", "request_of",
    "rewind_point", "token_ids", "warn_of_document", "warn_of_loop",
]  # fmt: skip
