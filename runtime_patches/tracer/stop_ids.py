"""The token ids on which vLLM's scheduler ends a request.

vLLM 0.35 adds the model's end ids to a request's `stop_token_ids`, but its scheduler reads a set that was made before
that. Sending the request to another process makes the set again, so it is stale only in an in-process engine. That
engine's workers may still be other processes, which see a fresh set. So its front end leaves them a note.
"""

from __future__ import annotations

from typing import Any

_NOTE = "markertrace_stop_ids"


def stop_ids_of(params: Any) -> list[int]:
    noted = (params.extra_args or {}).get(_NOTE)
    # A client can set any key of extra_args, but JSON cannot make a frozenset.
    others = noted if isinstance(noted, frozenset) else params.stop_token_ids or ()
    return sorted({params.eos_token_id, *others} - {None})


def note_stale_stop_ids(params: Any) -> None:
    """Call before an in-process engine gets the request. `params` are by then vLLM's own copy of the caller's."""
    scheduled = getattr(params, "stop_token_ids_set", None)
    if scheduled is not None and scheduled != set(params.stop_token_ids):
        params.extra_args = {**(params.extra_args or {}), _NOTE: frozenset(scheduled)}
