"""`markertrace freeze`, `run` and `restore`."""

from __future__ import annotations

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from markertrace.bundles.layout import REPRODUCTION, Label
from markertrace.bundles.manifest import encode
from markertrace.cli.help import Command
from markertrace.errors import MarkertraceError
from markertrace.files import require_new, write_new
from markertrace.plans.api.keys import api_key
from markertrace.plans.run import preparation, recovery, runner
from markertrace.plans.run.job import Job
from markertrace.plans.run.on_cpu import cpu_job
from markertrace.plans.run.outcome import RunOutcome
from markertrace.plans.run.readme import reproduce_command
from markertrace.plans.run.summary import restoration_lines, summary
from markertrace.plans.spec import lock
from markertrace.plans.spec.plan import load_chosen_plan
from markertrace.plans.spec.site import site_from_flags, site_from_swap
from markertrace.plans.spec.swap import load_swap
from markertrace.terminal import coloured
from markertrace.text import printable

PlanName = Annotated[str, typer.Argument(metavar="PLAN", help="A plan file, or a shipped plan's name.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print run.json in place of the summary.")]


def freeze(
    plan: PlanName,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where the lock goes. Default: PLAN.lock.")
    ] = None,
) -> None:
    """Fix a plan and the code that will run it, so that it can be reviewed first.

    Example:
      markertrace freeze marker-probe
    """
    file = load_chosen_plan(plan)
    frozen = lock.freeze(file)
    output = output or file.lock_path
    preparation.require_outside_bundles(output)
    is_there_already = output.is_file() and output.read_bytes() == encode(frozen)
    if not is_there_already:
        write_new(output, encode(frozen))
    source = frozen.source.revision or f"the installed files {frozen.source.files_sha256[:16]}"
    print(printable(f"{output} binds {frozen.plan} to {source}, under {frozen.rules}."))


def run(
    plan: PlanName,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The bundle to write. It must not exist.")],
    endpoint: Annotated[str | None, typer.Option(metavar="URL", help="A running server to attach to.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the only model served.")] = None,
    logs: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="The workers' log, a file or folder. Repeatable.")
    ] = None,
    startup_logs: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="The selftest receipt, if it is elsewhere.")
    ] = None,
    logs_command: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="A command that prints the log: 'docker logs vllm'.")
    ] = None,
    image_command: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="A command that prints the image's digest.")
    ] = None,
    swap: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Your commands that swap one server for another.")
    ] = None,
    build_receipt: Annotated[
        Path | None, typer.Option(metavar="FILE", help="From `image build`, for the bundle.")
    ] = None,
    attestation: Annotated[
        Path | None, typer.Option(metavar="FILE", help="From `image attest`; checked and enclosed.")
    ] = None,
    lock_file: Annotated[
        Path | None, typer.Option("--lock", metavar="FILE", help="Default: PLAN.lock, if there is one.")
    ] = None,
    rehearse: Annotated[bool, typer.Option("--rehearse", help="Run on the CPU server, and touch no other.")] = False,
    as_json: AsJson = False,
) -> None:
    """Send a plan's requests within its limits, and seal the evidence in a bundle.

    The shipped plans are demo, marker-probe, double-close-hunt, preflight, capacity, quality and qualify.
    The API key comes from MARKERTRACE_API_KEY, or else VLLM_API_KEY.

    Example:
      markertrace run double-close-hunt --rehearse --out hunt
      markertrace run hunt.toml --endpoint http://127.0.0.1:8000 --logs server.log --out hunt
    """
    file = load_chosen_plan(plan)
    preparation.require_outside_bundles(out)
    if out.parent.is_dir():
        require_new(out)
    frozen, note = preparation.lock_for(file, lock_file)
    swap_file = load_swap(swap) if swap else None
    if swap and (endpoint or model or logs or startup_logs or logs_command or image_command):
        raise MarkertraceError("With --swap, the candidate's endpoint, model, logs and image go in the swap file.")
    if rehearse:
        with cpu_job(file, frozen, out, [note], scale=True) as job:
            outcome = runner.run(job)
    else:
        if swap_file:
            site = site_from_swap(swap_file)
        elif endpoint:
            all_logs = [*(startup_logs or ()), *(logs or ())]
            site = site_from_flags(endpoint, model, all_logs, logs_command, image_command)
        else:
            raise MarkertraceError("Say where to run: --endpoint URL, --swap FILE, or --rehearse for the CPU server.")
        preparation.require_log(file.plan, site)
        job = Job(file, frozen, site, out, key=api_key(), swap=swap_file, notes=[note])
        outcome = runner.run(preparation.attach_image_evidence(job, build_receipt, attestation))
    report(outcome, out, as_json)


def restore(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The run's --out folder.")],
    swap: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: the swap file that the run used.")] = None,
) -> None:
    """Finish a killed run: bring the displaced server back, and seal the bundle.

    It also tries a failed restoration again.

    Example:
      markertrace restore probe-1
    """
    result = recovery.recover(folder, swap, api_key())
    if result is None:
        print(printable(f"{folder} is sealed, and nothing is left to restore."))
        return
    if isinstance(result, RunOutcome):
        print(coloured(summary(result)))
        restoration = result.restoration
    else:
        print(*map(printable, restoration_lines(result)), sep="\n")
        restoration = result
    if restoration and not restoration.acceptable:
        raise typer.Exit(1)


def report(outcome: RunOutcome, out: Path, as_json: bool = False) -> None:
    if as_json:
        sys.stdout.buffer.write(encode(outcome))
    else:
        print(coloured(summary(outcome)))
        if Label.REHEARSAL in outcome.labels:
            print("This was real vLLM on the CPU, through Triton's interpreter. It is not CUDA.")
        if outcome.restoration and outcome.restoration.operational == "failed":
            print(printable(f"Fix the cause, then: markertrace restore {out}"))
        print(printable(f"The evidence is sealed in {out}. Start with its README.md."))
        if outcome.sweep and outcome.sweep.hit and outcome.sweep.planned > 1:
            command = reproduce_command(outcome, shlex.quote(str(out / REPRODUCTION)))
            print(printable(f"To send that request again: {command}"))
    if outcome.status != "passed":
        raise typer.Exit(1)


def register(app: typer.Typer) -> None:
    for command in (freeze, run, restore):
        app.command(cls=Command)(command)
