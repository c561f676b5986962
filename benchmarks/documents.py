"""Whether extracted values are true on real documents, and whether the wrong ones are flagged.

Run as `python -m benchmarks.documents MODEL.gguf [--documents FILE] [--part fit] [--show]`. The even rows of the file
are for fitting, and the odd rows for reporting. A value is flagged if it is in `changes` or `ungrounded`. With no mask
a value counts as right in any spelling that safedecode can read. Replies are cached in `benchmarks/.cache`.
"""

import argparse
import functools
import json
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import safedecode
from benchmarks.quality.scoring import first_json
from harness.replay import read_rows
from safedecode._api.answering import Batch
from safedecode._api.prompts import encode
from safedecode._hosts.decoding.decoding import Decoding
from safedecode._values import Conventions, read_date, read_number, read_time

CACHE = Path(__file__).parent / ".cache" / "documents"
BUDGET = 160
# What the data's notice says of each source's dates.
CONVENTIONS = {"receipts": {"locale": "en_GB"}, "requests": {"locale": "en_US", "today": "2019-03-01"}}

Row = dict[str, Any]


class Extraction(NamedTuple):
    data: dict[str, Any]
    flagged: list[str]  # keys


class Extractor:
    """Each method gets the same prompt, and decodes greedily."""

    def __init__(self, path: str, threads: int) -> None:
        self._path = path
        self._threads = threads
        self._by_prompt: dict[tuple[int, ...], Extraction] = {}

    def unmasked(self, row: Row) -> Extraction:
        data = _object_in(self._generate(row).text)
        conventions = Conventions.of(**CONVENTIONS.get(row["source"], {}))
        kinds = row["schema"]["properties"]
        return Extraction({key: _respelt(data.get(key), kinds[key], conventions) for key in kinds}, [])

    def with_outlines(self, row: Row) -> Extraction:
        import outlines

        tokenizer = self._loaded[1]
        tokens = encode(tokenizer, row["prompt"]).tokens
        prompt = tokenizer.safedecode_vocabulary.join(tokens).decode()
        schema = outlines.types.JsonSchema(row["schema"])
        # Its default back end needs numba on llama.cpp.
        text = self._outlines(prompt, schema, backend="llguidance", max_tokens=BUDGET, temperature=0)
        if not text.lstrip().startswith("{"):  # llama-cpp-python swallows a logits processor's errors
            raise RuntimeError(f"outlines did not mask its reply: {text!r}")
        return Extraction(_object_in(text), [])

    def with_schema(self, row: Row) -> Extraction:
        result = self._generate(row, schema=row["schema"])
        return Extraction(result.data or {}, _keys_of(result.forced))

    def with_source(self, row: Row) -> Extraction:
        result = self._generate(row, schema=row["schema"], source=row["text"], **CONVENTIONS.get(row["source"], {}))
        return Extraction(result.data or {}, _keys_of([*result.forced, *result.ungrounded]))

    def with_note(self, row: Row, *, names_fields: bool, shown: bool | str) -> Extraction:
        """Asks as a client of the server does, whose default is `"auto"`."""
        if not names_fields:
            row = row | {"prompt": re.sub(r"^Extract .*? from ", "Extract the data from ", row["prompt"])}
        batch = Batch(self._loaded[0], [row["prompt"]], {"schema": row["schema"], "schema_in_prompt": shown})
        prompt = tuple(batch.jobs[0].tokens)
        if prompt not in self._by_prompt:  # `"auto"` often makes the same prompt as one of the others
            result = self._generate(row, schema=row["schema"], schema_in_prompt=shown)
            self._by_prompt[prompt] = Extraction(result.data or {}, _keys_of(result.forced))
        return self._by_prompt[prompt]

    def conversion_cost(self, row: Row) -> float | None:
        """Returns how many times as long the reply takes as with no look ahead. None if nothing is converted."""
        options = {"schema": row["schema"], **CONVENTIONS.get(row["source"], {})}
        if self._generate(row, **options).attempts == 1:
            return None
        converting = self._seconds(row, options)
        with mock.patch.object(Decoding, "_detour_at", return_value=None):
            return converting / self._seconds(row, options)

    def _seconds(self, row: Row, options: dict[str, Any]) -> float:
        self._loaded[0].scheduler.cache.clear()
        began = time.process_time()
        self._generate(row, **options)
        return time.process_time() - began

    def _generate(self, row: Row, **options: Any) -> Any:
        return safedecode.generate(*self._loaded, row["prompt"], max_new_tokens=BUDGET, **options)

    @functools.cached_property
    def _loaded(self) -> Any:
        return safedecode.load(self._path, threads=self._threads)

    @functools.cached_property
    def _outlines(self) -> Any:
        import llama_cpp
        import outlines
        import torch

        torch.compiler.set_stance("force_eager")
        threads = {"n_threads": self._threads, "n_threads_batch": self._threads}
        return outlines.from_llamacpp(
            llama_cpp.Llama(self._path, n_ctx=4096, verbose=False, **threads), chat_mode=False
        )


METHODS: dict[str, Callable[[Extractor, Row], Extraction]] = {
    "no mask": Extractor.unmasked,
    "outlines": Extractor.with_outlines,
    "schema": Extractor.with_schema,
    "schema, source, locale, today": Extractor.with_source,
}
USUAL_METHODS = list(METHODS)
METHODS |= {
    f"fields {'named' if names_fields else 'unnamed'}, schema_in_prompt={shown}": functools.partial(
        Extractor.with_note, names_fields=names_fields, shown=shown
    )
    for names_fields in (True, False)
    for shown in (False, True, "auto")
}


def _object_in(text: str) -> dict[str, Any]:
    found = first_json(text)
    return found if isinstance(found, dict) else {}


def _keys_of(pointers: list[str]) -> list[str]:
    return [pointer.removeprefix("/") for pointer in pointers]


def _respelt(value: Any, kind: dict[str, Any], conventions: Conventions) -> Any:
    if not isinstance(value, str):
        return value
    if reader := {"date": read_date, "time": read_time}.get(kind.get("format", "")):
        moment = reader(value, conventions)
        return moment.isoformat() if moment else value
    if "boolean" in kind["type"]:
        return {"true": True, "yes": True, "false": False, "no": False}.get(value.lower(), value)
    if "number" in kind["type"] or "integer" in kind["type"]:
        number = read_number(value, conventions)
        return value if number is None else float(number)
    return value


def is_right(row: Row, key: str, value: Any) -> bool:
    """Case and punctuation do not count in a text. A key that is left out is null."""
    return _comparable(value) in map(_comparable, [row["right"][key], *row["also"].get(key, [])])


def _comparable(value: Any) -> Any:
    if isinstance(value, str):
        return re.sub(r"[\W_]", "", value.casefold())
    return (isinstance(value, bool), value)  # or true would be 1


def count(rows: list[Row], extractions: list[Extraction], *, shows: bool) -> Counter[str]:
    counts = Counter[str]()
    for row, (data, flagged) in zip(rows, extractions, strict=True):
        for key, right in row["right"].items():
            truth = "right" if is_right(row, key, data.get(key)) else "wrong"
            outcome = f"{truth}, {'flagged' if key in flagged else 'unflagged'}"
            counts.update(["values", truth, outcome])
            if right is not None and row["schema"]["properties"][key].get("format") == "date":
                counts.update(["dates", f"dates {truth}", f"dates {outcome}"])
            if shows and outcome in ("wrong, unflagged", "right, flagged"):
                print(f"  {outcome}: {row['id']} {key}={data.get(key)!r}, for {right!r}")
    return counts


def table_row(method: str, counts: Counter[str]) -> str:
    caught = counts["wrong, flagged"]
    cells = [
        method,
        _share(counts["right"], counts["values"]),
        _share(caught, counts["wrong"]),
        _share(caught, caught + counts["right, flagged"]),
        _share(counts["dates right"], counts["dates"]),
        _share(counts["dates wrong, unflagged"], counts["dates"]),
    ]
    return f"| {' | '.join(cells)} |"


def _share(part: int, whole: int) -> str:
    return f"{part} of {whole} ({part / whole:.0%})" if whole else "none"


def cached(name: str, make: Callable[[], Any]) -> Any:
    file = CACHE / re.sub(r"\W+", "-", name)
    if not file.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(make()))
    return json.loads(file.read_text())


def print_conversion_costs(extractor: Extractor, rows: list[Row]) -> None:
    costs = list(filter(None, map(extractor.conversion_cost, rows)))
    if not costs:
        print("\nNo reply had a conversion.")
        return
    median = statistics.median(costs)
    print(f"\n{len(costs)} replies with a conversion: {median:.2f} times as long, and at most {max(costs):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--documents", type=Path, default=Path("../shared/data/documents.jsonl"))
    parser.add_argument("--part", choices=["fit", "report"], default="report")
    parser.add_argument("--only", nargs="+", choices=METHODS, default=USUAL_METHODS)
    parser.add_argument("--notes", action="store_true", help="compare the ways to show the model the schema")
    parser.add_argument("--rows", type=int, help="use only the first rows of the part")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--show", action="store_true", help="list the misses and the false positives")
    parser.add_argument("--time", action="store_true", help="also time the replies in which a value is converted")
    arguments = parser.parse_args()
    if not arguments.documents.is_file():
        parser.error(f"there is no file {arguments.documents}: give --documents")
    first = {"fit": 0, "report": 1}[arguments.part]
    rows = read_rows(arguments.documents)[first::2][: arguments.rows]
    extractor = Extractor(arguments.model, arguments.threads)

    print("| method | values right | wrong values flagged | precision | dates right | dates wrong and unflagged |")
    print("|---|---|---|---|---|---|")
    if arguments.notes:
        arguments.only = [method for method in METHODS if method not in USUAL_METHODS]
    extractions: dict[str, list[Extraction]] = {method: [] for method in arguments.only}
    for row in rows:  # so that the methods find its prompt in the model's cache
        for method, found in extractions.items():
            make = functools.partial(METHODS[method], extractor, row)
            found.append(Extraction(*cached(f"{Path(arguments.model).name} {method} {row['id']}", make)))
    for method, found in extractions.items():
        print(table_row(method, count(rows, found, shows=arguments.show)), flush=True)
    if arguments.time:
        print_conversion_costs(extractor, rows)


if __name__ == "__main__":
    main()
