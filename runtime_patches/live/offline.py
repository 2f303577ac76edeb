"""`markertrace.enable` and `markertrace.loss_mask`, for vLLM's LLM and AsyncLLM. This module imports neither."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from markertrace.errors import MarkertraceError
from markertrace.runtime_patches.live.switch import SWITCH, LiveMode

#: Attributes of a final CompletionOutput. Both hold plain data, so an output unpickles where markertrace is absent.
VERDICT_ATTRIBUTE, MASK_ATTRIBUTE = "markertrace", "_markertrace_mask"


def enable(log_dir: str | os.PathLike[str] | None = None) -> None:
    """Give each output of vLLM a `markertrace` verdict. Call this before making the engine or its EngineArgs.

    With `log_dir`, a trace is kept there too, for `markertrace analyze`. The settings go into this process's
    environment, which is how vLLM's workers get them.
    """
    _check_plugin_is_allowed()
    settings = {SWITCH: LiveMode.OUTPUTS.value}
    if log_dir is not None:
        settings |= {"MARKERTRACE": "1", "MARKERTRACE_DIR": str(Path(log_dir).absolute())}
    if all(os.environ.get(name) == value for name, value in settings.items()):
        return
    if getattr(sys.modules.get("vllm.plugins"), "plugins_loaded", False):
        raise MarkertraceError(
            "markertrace.enable() came too late: vLLM has already loaded its plugins in this process. "
            "Call it before the first LLM, AsyncLLM or EngineArgs is made."
        )
    if log_dir is not None:
        _make_folder(Path(log_dir))
    os.environ.update(settings)


def _check_plugin_is_allowed() -> None:
    if os.environ.get("MARKERTRACE") == "0":
        raise MarkertraceError("MARKERTRACE=0 turns markertrace off. Unset it, or leave out markertrace.enable().")
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and "markertrace" not in allowed.split(","):
        raise MarkertraceError(f"VLLM_PLUGINS={allowed} keeps vLLM from loading markertrace. Add it to that list.")


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MarkertraceError(
            f"Cannot keep a trace in {folder}: {error.strerror}. Give a log_dir that is a folder and can be written."
        ) from None


def loss_mask(output: Any) -> list[int] | None:
    """For a finished CompletionOutput: 1 for each token that the model chose, and 0 for each that the budget forced.

    It is None if the output is unknown, or if a store was not honoured, as that token is not the model's either.
    Of a stream of deltas, pass the last: its mask is for all their tokens together.
    """
    _check_output(output)
    mask = getattr(output, MASK_ATTRIBUTE, None)
    return None if mask is None else list(mask)


def _check_output(output: Any) -> None:
    kind = type(output).__name__
    if not (hasattr(output, "token_ids") and hasattr(output, "finish_reason")):
        raise MarkertraceError(
            f"loss_mask takes one of vLLM's CompletionOutputs, and not a {kind}. "
            "Pass one such as llm.generate(prompts)[0].outputs[0]."
        )
    if not hasattr(output, VERDICT_ATTRIBUTE):
        raise MarkertraceError(
            "This output has no verdict, as live verdicts were off where it was made. "
            "Call markertrace.enable() in that process, before the engine and its configuration are made."
        )
    if output.finish_reason is None:
        raise MarkertraceError("This output has not finished, so it has no verdict yet. Pass the stream's last one.")
