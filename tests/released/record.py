"""Has a release write one of each thing that users store.

    PYTHONPATH=RELEASE python tests/released/record.py tests/released/COMMIT

RELEASE is a clean checkout of the release. The stand-in servers come from its own tests.
"""

import contextlib
import difflib
import importlib.metadata
import json
import lzma
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import images

import markertrace
from tests.plans.standin import StandIn, demo_exchange
from tests.qualify.scripted import Scripted
from tests.traces import traced

RELEASE = Path(markertrace.__file__).parents[1]
#: Runs store their folder, host and user, so all three are made neutral.
WORK = Path("/tmp/markertrace-example")
NEUTRAL_HOST = 'import socket\nsocket.gethostname = lambda: "example-host"\n'
ENVIRONMENT = {
    "PATH": os.defpath,
    "PYTHONPATH": f"{WORK}/hooks:{RELEASE}",
    "HOME": f"{WORK}/home",
    "LOGNAME": "operator",
}
REVISION = "9f1e7ab"
BUDGET_FILE = "vllm/v1/worker/gpu/sample/thinking_budget.py"
NEW_FILE_DIFF = "--- /dev/null\n+++ b/vllm/site_name.py\n@@ -0,0 +1 @@\n+SITE_NAME = 'example'\n"

PROBE_PLAN = """\
schema = "markertrace-plan/1"
name = "three-budgets"
question = "Was each close forced or sampled?"
rules = "stop-aware/1"

[constants]
max_tokens = 64
temperature = 0

[candidate]
patches = ["marker-trace"]
tp = 2
dcp = 2
drafts = 3

[gates]
selftest = "any"

[limits]
requests = 3
request_s = 30
trace_s = 3
restore_s = 20

[[cases]]
name = "roomy"
prompt = "Think, then answer."
answer = "ABCDEFGH"
expect = "sampled"
settings = { thinking_token_budget = 40 }

[[cases]]
name = "tight"
prompt = "Think, then answer."
settings = { thinking_token_budget = 5 }

[[cases]]
name = "exact"
prompt = "Think, then answer."
only_if = "previous_closed_itself"
settings = { thinking_token_budget = 26 }
"""
OLD_FORMAT_PLAN = """\
name = "second-close"
question = "Was the second close forced or sampled?"
close = 2

[constants]
thinking_token_budget = 2
max_tokens = 64

[limits]
requests = 1

[[cases]]
name = "twice"
prompt = "Think, then answer."
"""
PATCHED_PLAN = OLD_FORMAT_PLAN + '\n[candidate]\npatches = ["site-name.json"]\n'
QUALIFICATION_PLAN = """\
name = "small-qualify"
question = "Does this server pass every gate?"
purpose = "qualification"

[gates]
selftest = "none"

[limits]
requests = 20

[checks.preflight]
skip = ["needle", "tools", "round-trip", "thinking"]
repeats = 1

[checks.capacity]
prompt_tokens = 64
levels = [{ requests = 1, concurrency = 1 }]

[checks.quality]
skip = ["retrieval", "recall", "diff"]
attempts = 1
"""
SWAP = """\
schema = "markertrace-swap/1"

[incumbent]
endpoint = "{incumbent}"
stop = ["rm", "-f", "incumbent.up"]
start = ["touch", "incumbent.up"]
identity = ["echo", "incumbent-1"]
admission = ["test", "-e", "incumbent.up"]
resources = ["echo", "3 MiB free"]
config_files = ["router.conf"]

[candidate]
endpoint = "{candidate}"
start = [["cp", "startup.log", "candidate.log"], ["touch", "candidate.up"]]
stop = ["rm", "-f", "candidate.up"]
alive = ["test", "-e", "candidate.up"]
logs = "candidate.log"
image = ["echo", "{image}"]
"""
SWITCH = """\
schema = "markertrace-switch/1"
image = "{image}"
revision = "{revision}"
router = "{router}"
switch = [["cp", "new.conf", "live.conf"]]
rollback = [["cp", "old.conf", "live.conf"]]
identity = ["cat", "live.conf"]
vouch_no_overlay = true
accept_skipped = ["needle", "tools", "round-trip", "thinking", "retrieval", "recall", "diff"]
ready_s = 2
"""


def run(command, exit_code=0, program=("-m", "markertrace")):
    arguments = [sys.executable, *program, *command.split()]
    done = subprocess.run(arguments, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == exit_code, f"{command}: {done.returncode}\n{done.stdout}{done.stderr}"


def run_until_first_reply(command):
    sabotage = (RELEASE / "tests/plans/sabotage.py", "Replied", "SIGKILL")
    run(command, -signal.SIGKILL, sabotage)


def enter(name):
    (WORK / name).mkdir()
    os.chdir(WORK / name)


def keep(folder, *names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in map(Path, names):
        if name.is_dir():
            # .reserve is 4 MiB of random bytes that only holds disk space.
            shutil.copytree(name, folder / name.name, ignore=shutil.ignore_patterns(".reserve"))
        else:
            shutil.copyfile(name, folder / name.name)


def replace_in(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


def diff_of(name, before, after):
    lines = before.splitlines(keepends=True), after.splitlines(keepends=True)
    return "".join(difflib.unified_diff(*lines, f"a/{name}", f"b/{name}", n=0))


def record_patches(out, stock):
    enter("patches")
    for name in images.VLLM_FILES:
        Path("site", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(stock / name, Path("site", name))
    kernel = (stock / BUDGET_FILE).read_text()
    Path("larger-store.diff").write_text(diff_of(BUDGET_FILE, kernel, kernel.replace("1.0e9", "2.0e9", 1)))
    Path("site-name.diff").write_text(NEW_FILE_DIFF)
    for name in ("larger-store", "site-name"):
        run(f"patch pin {name}.diff --against site --output {name}.json")
    keep(out / "patches", "larger-store.json", "site-name.json")

    run("patch apply marker-trace eos-override larger-store.json site-name.json --site-packages site --accept")
    changes = [diff_of(name, (stock / name).read_text(), Path("site", name).read_text()) for name in images.VLLM_FILES]
    Path("changes.diff").write_text("".join(changes))
    keep(out / "overlay", "changes.diff", "site/vllm/markertrace-patches.json", "site/vllm/markertrace-accepted.json")


def record_image(out, stock):
    """Returns the image's digest. Neither patch edits a vLLM file, so the layer holds none of vLLM's source."""
    enter("image")
    base = images.base_layer(stock)
    Path("base.tar").write_bytes(images.image_archive(images.base_config(base), [base]))
    run("image build --base base.tar --patch marker-trace ../patches/site-name.json --to image.tar --output build.json")
    run("image attest image.tar --receipt build.json --output attestation.json")

    files = images.files_in(Path("image.tar").read_bytes())
    [manifest] = json.loads(files["manifest.json"])
    Path("config.json").write_bytes(files[manifest["Config"]])
    Path("layer.tar.xz").write_bytes(lzma.compress(files[manifest["Layers"][-1]]))
    keep(out / "image", "build.json", "attestation.json", "config.json", "layer.tar.xz")
    return json.loads(Path("build.json").read_bytes())["image"]["digest"]


@contextlib.contextmanager
def swap_site(name, plan, image):
    """A folder with a plan, a swap file and a running incumbent. Yields the candidate."""
    enter(name)
    with (
        contextlib.closing(StandIn(Path.cwd(), "incumbent")) as incumbent,
        contextlib.closing(StandIn(Path.cwd(), "candidate")) as candidate,
    ):
        candidate.switch.unlink()
        candidate.log.rename("startup.log")
        Path("plan.toml").write_text(plan)
        Path("router.conf").write_text("upstream incumbent\n")
        Path("swap.toml").write_text(SWAP.format(incumbent=incumbent.url, candidate=candidate.url, image=image))
        yield candidate


def use_old_format(candidate):
    evidence = traced("r r X! a X a $ a", v1=True, max_tokens=64)
    selftest, *request = evidence.lines
    Path("startup.log").write_bytes(selftest)

    def reply(handler, body):
        candidate.append(b"".join(request))
        handler.reply(evidence.responses[0])

    candidate.behave = reply


def record_probes(out, image):
    with swap_site("probe", PROBE_PLAN, image):
        run("freeze plan.toml")
        papers = "--build-receipt ../image/build.json --attestation ../image/attestation.json"
        run(f"run plan.toml --swap swap.toml {papers} --out private")
    run("bundle publish private --out published")
    keep(out / "bundles", "private", "published")

    with swap_site("old-format", OLD_FORMAT_PLAN, image) as candidate:
        use_old_format(candidate)
        run("run plan.toml --swap swap.toml --out old-format")
    keep(out / "bundles", "old-format")


def record_failure(out, image):
    """The first reply has no trace, the second is an error, and the incumbent does not come back."""
    with swap_site("failure", PROBE_PLAN, image) as candidate:

        def reply_without_a_trace(handler, body):
            candidate.behave = candidate.fail
            response, _ = demo_exchange(40, "chatcmpl-1")
            handler.reply(response)

        candidate.behave = reply_without_a_trace
        replace_in("swap.toml", '["touch", "incumbent.up"]', '["cp", "unit", "incumbent.up"]')
        replace_in("swap.toml", 'config_files = ["router.conf"]\n', "")
        run("run plan.toml --swap swap.toml --out failed", exit_code=1)
    keep(out / "bundles", "failed")


def record_killed_swaps(out, image):
    left_behind = ("out", "swap.toml", "router.conf", "candidate.log", "candidate.up")
    with swap_site("killed", PROBE_PLAN, image):
        run_until_first_reply("run plan.toml --swap swap.toml --out out")
    keep(out / "killed", *left_behind)

    with swap_site("killed-old-format", OLD_FORMAT_PLAN, image) as candidate:
        use_old_format(candidate)
        run_until_first_reply("run plan.toml --swap swap.toml --out out")
    keep(out / "killed-old-format", *left_behind)


def record_locked_plan(out):
    os.chdir(WORK / "patches")
    Path("patched.toml").write_text(PATCHED_PLAN)
    run("freeze patched.toml")
    keep(out / "patches", "patched.toml", "patched.lock")


def record_receipts(out):
    enter("receipts")
    bundle = "../probe/private"
    logs = f"--logs {bundle}/logs/trace.log --startup-logs {bundle}/logs/startup.log"
    run(f"analyze {logs} --response {bundle}/responses --output reconciled.json")
    run(f"analyze {logs} --response {bundle}/responses --format jsonl --output rows.jsonl")
    run(f"analyze {logs} --response ../failure/failed/responses/001-roomy.json --output unknown.json", exit_code=1)
    run(f"analyze {logs} --output logs-only.json")
    keep(out / "receipts", "reconciled.json", "rows.jsonl", "unknown.json", "logs-only.json")


def record_promotion(out, image):
    enter("promotion")
    Path("plan.toml").write_text(QUALIFICATION_PLAN)
    Path("review.md").write_text("The gates passed.\n")
    Path("old.conf").write_text(f"old sha256:{'0' * 64} 1234abc\n")
    Path("new.conf").write_text(f"new {image} {REVISION}\n")
    shutil.copyfile("old.conf", "live.conf")
    with Scripted(fingerprint="new") as server:
        image_command = json.dumps(["echo", image, "--revision", REVISION], separators=(",", ":"))
        run(f"run plan.toml --endpoint {server.url} --image-command {image_command} --out qualified")
    shutil.copytree("qualified", "promoted")
    run("bundle add promoted review.md")
    run("bundle add promoted ../receipts/unknown.json --role receipt")

    def follow_live_conf(path, body, said):
        router.fingerprint = Path("live.conf").read_text().split()[0]

    with Scripted() as router:
        router.fault = follow_live_conf
        Path("switch.toml").write_text(SWITCH.format(image=image, revision=REVISION, router=router.url))
        run("promote promoted --confirm")
    keep(out / "bundles", "qualified", "promoted")
    keep(out / "switch", "switch.toml", "old.conf", "new.conf", "live.conf")


def main(out):
    vllm = importlib.metadata.distribution("vllm")
    assert vllm.version == images.VLLM_VERSION
    stock = Path(vllm.locate_file(""))
    print(f"Recording the release in {RELEASE}")
    out.mkdir()
    WORK.mkdir()
    try:
        enter("hooks")
        Path("sitecustomize.py").write_text(NEUTRAL_HOST)
        record_patches(out, stock)
        record_locked_plan(out)
        image = record_image(out, stock)
        record_probes(out, image)
        record_failure(out, image)
        record_killed_swaps(out, image)
        record_receipts(out)
        record_promotion(out, image)
    finally:
        shutil.rmtree(WORK)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
