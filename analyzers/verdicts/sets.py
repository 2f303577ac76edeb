"""The rule sets, each with every one of its rules in the order that they apply.

A new version is another `replace(...)` at the end, with the stages that differ.
"""

from __future__ import annotations

from dataclasses import replace

from markertrace.analyzers.verdicts import (
    admission,
    anvil,
    anvil_matching,
    clients,
    comparison,
    hidden,
    id_matching,
    matching,
    ranks,
    served,
    starts,
)
from markertrace.analyzers.verdicts.ruleset import RuleSet
from markertrace.errors import MarkertraceError
from markertrace.format.records import NATIVE

EXACT_1 = RuleSet(
    name="exact/1",
    logs=(
        admission.logs_are_within_the_limits,
        admission.requests_are_in_one_format,
        admission.format_is_supported,
        admission.logs_hold_a_trace,
    ),
    client_files=(
        admission.requests_are_readable,
        admission.requests_pair_with_responses,
        admission.some_response_was_given,
    ),
    response=(
        admission.response_is_readable,
        admission.response_has_token_ids,
        admission.response_has_prompt_token_ids,
        admission.response_is_finished,
        admission.usage_agrees_with_token_ids,
    ),
    process=(
        starts.rank_has_one_process,
        starts.process_records_are_readable,
        starts.no_selftest_failed,
        starts.rank_has_one_header,
        starts.gates_passed,
        starts.gates_ran_on_this_device_and_code,
    ),
    start=(
        starts.every_rank_has_a_header,
        starts.headers_agree,
    ),
    records=(
        ranks.records_are_in_their_places,
        ranks.resumptions_follow_observed_tokens,
        ranks.lengths_add_up,
        ranks.tracer_did_not_give_up,
        ranks.no_record_is_lost,
        hidden.log_holds_every_token,
    ),
    rank=(
        ranks.stores_agree_with_commits,
        ranks.steps_agree_with_commits,
    ),
    search=(
        matching.at_most_one_request_fits,
        matching.other_requests_are_ruled_out,
        matching.its_own_trace_was_not_dropped,
        matching.prompt_is_the_traced_one,
        matching.was_not_a_beam_search,
        matching.server_got_past_its_selftest,
        matching.some_request_fits,
    ),
    claims=(matching.trace_has_one_response,),
    anvil_start=(
        anvil.no_selftest_failed,
        anvil.no_incident_touches_every_request,
        anvil.some_selftest_was_logged,
    ),
    anvil_request=(anvil.no_incident_names_the_request,),
    anvil_rank=(
        anvil.rank_has_its_start,
        anvil.rank_has_every_step,
        anvil.rank_has_its_end,
        anvil.first_step_agrees_with_the_start,
        anvil.each_step_follows_from_the_last,
        anvil.end_agrees_with_the_steps,
    ),
    anvil_sound_ranks=(anvil.ranks_have_the_same_markers,),
    anvil_prompt=(
        anvil_matching.prompt_has_the_traced_length,
        anvil_matching.prompt_has_the_traced_markers,
    ),
    anvil_order=(
        anvil_matching.no_restart_hides_a_request,
        anvil_matching.no_damaged_request_may_be_a_twin,
        anvil_matching.no_twin_has_other_stores,
    ),
    agreement=(
        comparison.every_rank_is_present,
        comparison.no_rank_is_unexpected,
        comparison.ranks_agree,
        comparison.response_is_a_prefix_of_the_commits,
    ),
    proof=(
        comparison.nothing_was_committed_beyond_the_response,
        comparison.every_rank_has_ended,
        comparison.tokens_were_not_replayed,
        comparison.every_row_was_observed,
    ),
    close=(comparison.store_was_honoured,),
    alone=(),  # without a response, there is nothing to be exact about
)

STOP_AWARE_1 = replace(
    EXACT_1,
    name="stop-aware/1",
    proof=(
        comparison.response_does_not_run_past_a_stop,
        comparison.settings_explain_the_ending,
        comparison.tokens_were_not_replayed,
        comparison.every_row_was_observed,
    ),
    alone=(comparison.request_has_finished,),
)

STOP_AWARE_2 = replace(
    STOP_AWARE_1,
    name="stop-aware/2",
    matches_by_id=True,
    delivery=(clients.request_succeeded,),
    response=(
        admission.response_is_readable,
        clients.response_has_an_id_or_all_token_ids,
        admission.response_is_finished,
        admission.usage_agrees_with_token_ids,
    ),
    records=(
        ranks.records_are_in_their_places,
        ranks.resumptions_follow_observed_tokens,
        ranks.lengths_add_up,
        ranks.tracer_did_not_give_up,
        ranks.no_record_is_lost,
    ),
    search=(
        id_matching.log_has_tokens_to_match_by,
        matching.at_most_one_request_fits,
        id_matching.no_untraced_request_fits_too,
        id_matching.fit_is_no_other_choice,
        matching.other_requests_are_ruled_out,
        matching.its_own_trace_was_not_dropped,
        matching.prompt_is_the_traced_one,
        matching.was_not_a_beam_search,
        matching.server_got_past_its_selftest,
        id_matching.some_trace_fits,
    ),
    agreement=(
        comparison.every_rank_is_present,
        comparison.no_rank_is_unexpected,
        comparison.ranks_agree,
        comparison.response_is_a_prefix_of_the_commits,
        served.commits_cover_the_servers_record,
        served.servers_record_has_this_length,
        served.servers_record_has_this_digest,
        served.servers_record_has_these_marks,
    ),
    stated=(
        clients.usage_counts_the_logged_tokens,
        clients.response_ends_as_logged,
    ),
    recorded=(clients.response_ends_as_recorded,),
    lacking=(served.server_recorded_it,),
)

#: A name without a version means the newest.
BY_NAME = {
    "exact/1": EXACT_1,
    "stop-aware/1": STOP_AWARE_1,
    "stop-aware/2": STOP_AWARE_2,
    "exact": EXACT_1,
    "stop-aware": STOP_AWARE_2,
}


def resolve(name: str) -> RuleSet:
    if name not in BY_NAME:
        raise MarkertraceError(f"There is no rule set {name!r}. Choose one of: {', '.join(BY_NAME)}.")
    return BY_NAME[name]


def default_for(trace_format: str) -> RuleSet:
    return resolve("stop-aware" if trace_format == NATIVE else "exact/1")


def for_format(rule_set: RuleSet, trace_format: str) -> RuleSet:
    """marker-trace/v1 has no ids and no server's records, so stop-aware/1 is the newest set that can judge it."""
    if rule_set.matches_by_id and trace_format != NATIVE:
        return resolve("stop-aware/1")
    return rule_set


def for_traces_alone(asked_for: RuleSet | None) -> RuleSet:
    """The exact rules compare with a response, so they cannot apply without one."""
    if asked_for is None:
        return resolve("stop-aware")
    return resolve("stop-aware/1") if asked_for.name == "exact/1" else asked_for
