"""Decodes a `step` record of the older format. It states most facts twice, and is read only if each pair agrees."""

from __future__ import annotations

from typing import Any, NamedTuple

from markertrace.analyzers.facts.anvil import AnvilStep, AnvilStore, Boundary, StepConstants
from markertrace.format.bodies import Number
from markertrace.format.records import DECLINED, STORED, UNSEEN
from markertrace.strict_json import Malformed, field, integers, optional, require, token_ids

STORED_LOGIT = 1e9
_STAGES = ("before_budget", "after_budget", "before_commit", "after_commit")


class Contradiction(Malformed):
    """Two statements of one fact differ."""


class UnusualStep(Contradiction):
    """A step that the tracer can rightly write. The frozen rules take it for a contradiction."""


class _ForceRow(NamedTuple):
    """The first six of the eight columns of `force_rows`."""

    observed: int
    forced: int
    stored_token: int  # -1 for none
    last_open: int
    last_close: int
    effective_length: int

    @property
    def observation(self) -> str:
        if self.forced:
            return STORED
        return DECLINED if self.observed else UNSEEN


def budget_in(record: Any) -> int | None:
    budget: int | None = optional(record, "budget", int)
    return None if budget is None or budget < 0 else budget


def read_step(record: Any) -> AnvilStep:
    stages = [field(record, stage, dict) for stage in _STAGES]
    *lengths_before, length_after = (field(stage, "total_len", int) for stage in stages)
    _agree(len(set(lengths_before)) == 1, "the values of total_len before the commit")
    _agree(len({budget_in(stage) for stage in stages}) == 1, "the values of budget")
    markers = [field(stage, "markers", dict) for stage in stages]
    open_key, close_key = _marker_keys(markers)
    marker_ids = int(open_key), int(close_key)

    slot, length = field(record, "slot", int), lengths_before[0]
    rows = _force_rows(record, slot, length)
    tokens = _committed_tokens(record, rows, length, close=marker_ids[1])
    _check_token_lists(record, tokens, len(rows))
    _agree(length_after == length + len(tokens), "committed and after_commit.total_len")
    stop_ids, boundary = _boundary(record)
    return AnvilStep(
        constants=StepConstants(slot, budget_in(stages[0]), marker_ids, stop_ids, boundary),
        length=length,
        tokens=tokens,
        observations="".join(row.observation for row in rows),
        stores=_stores(record, rows, marker_ids),
        markers_before=(token_ids(markers[0], open_key), token_ids(markers[0], close_key)),
        markers_after=(token_ids(markers[-1], open_key), token_ids(markers[-1], close_key)),
    )


def _agree(condition: bool, what: str) -> None:
    if not condition:
        raise Contradiction(f"{what} disagree")


def _marker_keys(markers: list[dict[str, Any]]) -> list[str]:
    """Each stage maps the open marker's id and the close's, as text, to their positions."""
    keys = list(markers[0])
    are_ids = all(key.isascii() and key.isdigit() and len(key) < 10 for key in keys)
    require(len(keys) == 2 and are_ids, "markers has not two ids")
    same_keys = all(list(stage) == keys for stage in markers)
    same_until_the_commit = all(stage == markers[0] for stage in markers[:-1])
    _agree(same_keys and same_until_the_commit, "the values of markers")
    return keys


def _force_rows(record: Any, slot: int, length: int) -> list[_ForceRow]:
    rows = [_ForceRow(*integers(row, "a row of force_rows", 8)[:6]) for row in field(record, "force_rows", list)]
    count = len(rows)
    _agree(token_ids(record, "expanded_mapping") == [slot] * count, "expanded_mapping, slot and force_rows")
    _agree(token_ids(record, "local_positions") == list(range(count)), "local_positions and force_rows")
    positions = token_ids(record, "effective_positions")
    _agree(positions == list(range(length, length + count)), "effective_positions and total_len")
    for position, row in zip(positions, rows, strict=True):
        require(row.observed in (0, 1) and row.forced in (0, 1), "a flag in force_rows is not 0 or 1")
        has_token = row.stored_token >= 0
        _agree(row.forced <= row.observed and has_token == row.forced, "the flags and the stored token in force_rows")
        _agree(not row.observed or row.effective_length == position, "force_rows and effective_positions")
    return rows


def _committed_tokens(record: Any, rows: list[_ForceRow], length: int, close: int) -> list[int]:
    committed = field(record, "committed", list)
    _agree(len(committed) <= len(rows), "the lengths of committed and force_rows")
    tokens = [field(entry, "token", int) for entry in committed]
    for number, (entry, row) in enumerate(zip(committed, rows, strict=False)):
        stated = [field(entry, key, int) for key in ("position", "budget_store", "stored_token")]
        _agree(
            stated == [length + number, row.forced, row.stored_token], f"committed[{number}] and force_rows[{number}]"
        )
        matches = tokens[number] == row.stored_token
        said_to_match = field(entry, "marker_matches_store", bool)
        if matches and not said_to_match and row.stored_token != close:
            raise UnusualStep(f"the budget forced token {row.stored_token}, which is no close, as in a forced phrase")
        _agree(said_to_match == matches, f"the fields of committed[{number}]")
    return tokens


def _check_token_lists(record: Any, tokens: list[int], row_count: int) -> None:
    """The selected tokens are a prefix of the verified ones, and the committed ones a prefix of those."""
    verified, selected = token_ids(record, "verified_tokens"), token_ids(record, "selected_tokens")
    _agree(field(record, "verified_count", int) == len(verified), "verified_count and verified_tokens")
    _agree(verified[: len(selected)] == selected, "verified_tokens and selected_tokens")
    _agree(selected[: len(tokens)] == tokens, "selected_tokens and committed")
    for key, count in (("counts_before_commit", len(selected)), ("counts_after_commit", len(tokens))):
        kept, rejected = integers(field(record, key, list), key, 2)
        _agree(kept == count and kept + rejected in (0, row_count), f"{key}, the tokens and the rows")
    _agree(not tokens or field(record, "last_sampled_token", int) == tokens[-1], "last_sampled_token and committed")


def _stores(record: Any, rows: list[_ForceRow], marker_ids: tuple[int, int]) -> list[AnvilStore]:
    before = _marker_logits(record, "marker_logits_before", len(rows))
    after = _marker_logits(record, "marker_logits_after", len(rows))
    stores = []
    for number, row in enumerate(rows):
        logits = zip(marker_ids, before[number], strict=True)
        expected = [STORED_LOGIT if marker == row.stored_token else logit for marker, logit in logits]
        _agree(after[number] == expected, f"force_rows[{number}] and the marker logits around the budget")
        if row.forced:
            logit = before[number][marker_ids.index(row.stored_token)] if row.stored_token in marker_ids else None
            stores.append(AnvilStore(number, row.stored_token, logit, row.last_open, row.last_close))
    return stores


def _marker_logits(record: Any, key: str, count: int) -> list[list[Number]]:
    rows: list[Any] = field(record, key, list)
    _agree(len(rows) == count, f"the lengths of {key} and force_rows")
    for row in rows:
        require(type(row) is list and len(row) == 2, f"{key} is not rows of two")
        require(all(map(_is_a_logit, row)), f"{key} holds no number")
    return rows


def _is_a_logit(value: Any) -> bool:
    if type(value) in (float, int):
        return bool(abs(value) < 1e300)
    return value in ("-inf", "inf", "nan")


def _boundary(record: Any) -> tuple[tuple[int, ...], Boundary | None]:
    """The stop ids and the cap, where the server enforces them in its workers."""
    if not field(record, "boundary_enabled", bool):
        return (), None
    enabled, prompt_length, _, _, cap, stop_count, _ = integers(record.get("boundary_metadata"), "boundary_metadata", 7)
    stop_ids = token_ids(record, "boundary_stop_tokens")
    if enabled == 0:
        raise UnusualStep("boundary_metadata says that the workers enforce no stop for this request")
    _agree(enabled == 1 and stop_count == len(stop_ids), "boundary_metadata and the other boundary fields")
    return tuple(stop_ids), Boundary(prompt_length, cap)
