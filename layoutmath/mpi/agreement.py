"""After a failed vote, the ranks compare notes and all compose the same error."""

import json
from itertools import zip_longest
from typing import Any

from layoutmath.errors import LayoutError
from layoutmath.mpi import headers
from layoutmath.mpi.calls import Call, contrast, digest_of, name_ranks
from layoutmath.mpi.exchange import Engine

COMPARING = Call("the comparison of arguments")


def explain(engine: Engine, call: Call | str, error: Exception | None) -> Exception:
    """The exception for all ranks to raise. This rank either made `call`, or met `error` in the call of that name."""
    if isinstance(call, Call):
        notes: dict[str, Any] = {"name": call.name, "fields": [[what, str(value)] for what, value in call.fields]}
        summary = f"call {call.digest()}"
    else:
        text = str(error) if isinstance(error, LayoutError | TypeError) else repr(error)
        notes = {"name": call, "error": text, "wrong_type": isinstance(error, TypeError)}
        summary = f"error {digest_of(call, text)}"

    camps: dict[bytes, list[int]] = {}
    for rank, said in enumerate(headers.all_gather(engine, COMPARING, summary.encode())):
        camps.setdefault(said, []).append(rank)
    by_size = sorted(camps, key=lambda said: -len(camps[said]))

    def hear(said: bytes) -> Any:
        return json.loads(headers.broadcast(engine, COMPARING, json.dumps(notes).encode(), camps[said][0]))

    failed = [said for said in by_size if said.startswith(b"error")]
    if failed:
        others = [rank for said in failed[1:] for rank in camps[said]]
        return _refusal(hear(failed[0]), camps[failed[0]], others, engine.size)
    usual, odd = by_size[:2]
    others = [rank for said in by_size[2:] for rank in camps[said]]
    return _disagreement(hear(usual), camps[usual], hear(odd), camps[odd], others)


def _refusal(notes: Any, ranks: list[int], others: list[int], size: int) -> Exception:
    if len(ranks) == size:
        return (TypeError if notes["wrong_type"] else LayoutError)(f"{notes['name']}: {notes['error']}")
    also = f" (it also failed on {name_ranks(others)})" if others else ""
    return LayoutError(f"{notes['name']} on {name_ranks(ranks)}: {notes['error']}{also}")


def _disagreement(usual: Any, usual_ranks: list[int], odd: Any, odd_ranks: list[int], others: list[int]) -> Exception:
    few, many = name_ranks(odd_ranks), name_ranks(usual_ranks)
    also = f" (and it is different again on {name_ranks(others)})" if others else ""
    if usual["name"] != odd["name"]:
        return LayoutError(
            f"the call is {odd['name']} on {few} but {usual['name']} on {many}{also}; "
            "all ranks must make the same calls in the same order"
        )
    for (what, expected), (odd_what, found) in zip_longest(usual["fields"], odd["fields"], fillvalue=("", "")):
        if what == odd_what and expected != found:
            found, expected = contrast(found, expected)
            return LayoutError(
                f"{usual['name']}: {what} is {found} on {few} but {expected} on {many}{also}; "
                "it must be the same on all ranks"
            )
    return LayoutError(f"{usual['name']}: the arguments on {few} differ from those on {many}{also}")
