import json
import socket

import pytest

from markertrace.bundles.manifest import sha256_of
from markertrace.bundles.publishing.redact import AnonLabels
from markertrace.bundles.publishing.rewrite import Rewriter
from markertrace.format import records
from markertrace.format.names import request_name
from tests.plans.rig import everything_in, markertrace, run_readme_commands
from tests.plans.standin import demo_exchange, demo_startup

GPU = "GPU-3f2a9c1e-77b0-4d1c-9a55-0c6de1b2f9a4"
#: How each was written, and the part that must not survive.
PLANTED = {
    f"device {GPU}": "3f2a9c1e",
    "see https://ops:s3cr3tpw@gpu7.research.acme.com:8443/teams/zebra?token=abc123def": "s3cr3tpw acme zebra abc123def",
    "then ssh to gpu7.research.acme.com.": "gpu7",
    "node-41.cluster.local is at 10.20.30.40 and fd12:3456:789a::17": "node-41 10.20.30.40 fd12:",
    "upstream llm-box-3:8000, MAC 0a:1b:2c:3d:4e:5f": "llm-box-3 0a:1b",
    "hostname=dgx-017; later dgx-017 again": "dgx-017",
    'File "/home/marguerite/weights/run.py"': "marguerite",
    "(Worker pid=918273)": "918273",
    f"in container 4be1f09c77aa, which is {'9d' * 32}": "4be1f09c77aa 9d9d9d9d",
    "request chatcmpl-8c1f2e77aa01b3d4": "8c1f2e77",
    "Authorization: Bearer zzTop.Secret-99": "zzTop",
    "HF_TOKEN=hf_AbCdEfGhIjKlMnOpQrStUv and sk-proj-0123456789abcdefXYZ": "AbCdEf abcdefXYZ",
    'password: "open-sesame" --api-key k3y-material': "open-sesame k3y-material",
    "mail ottoline@acme.org": "ottoline",
    "from the environment: plum-pudding-42": "plum-pudding",
    "host=gpu-1, and warthog was slow": "warthog",
    'export SLACK_TOKEN="slk-one" OPENAI_KEY=\'oai-two\' MY_API_KEY="with spacehere"': "slk-one oai-two spacehere",
    "token: yaml-three": "yaml-three",
    '"token": "json-four", ["--api-key", "argv-five"] --api-key  gap-six': "json-four argv-five gap-six",
    "Authorization: Token scheme-seven": "scheme-seven",
    "curl -u alice:curl-eight password=abc,comma-nine": "curl-eight comma-nine",
    "on dgx-07.hpc.uni-x.ch, gpu3.wien.ac.at and ip-10-99-30-40; ssh ludmila@node9x": "uni-x wien 10-99 ludmila node9x",
    'in "/mnt/Team Osprey/w.bin", redis://:pass/slashed@10.0.0.3': "Osprey slashed",
    "request id 9f8e7d6c5b4a39281706f5e4d3c2b1a0": "9f8e7d6c",
    "project Bluebell": "Bluebell",
}


def on_a_gpu(startup):
    """The demo's headers and receipts with a GPU's UUID, long enough to move the breaks between their lines."""
    bodies = {}
    for record in map(records.parse, startup.splitlines()):
        key = (record.process, record.kind.rstrip("+"), record.serial)
        bodies[key] = bodies.get(key, b"") + record.body
    for (process, kind, serial), body in bodies.items():
        document = json.loads(body)
        document["device"]["uuid"] = GPU
        document["model"] = "/srv/my models/" + "walrus/" * 150
        yield from records.lines(
            process.replace("0000000", "c0ffee0", 1), 0, kind, "-", serial, 0, json.dumps(document).encode()
        )


def test_nothing_planted_is_in_the_public_copy(rig, monkeypatch):
    def answer(handler, body):
        ids.append(f"gateway{len(ids)}Zq")
        response, trace = demo_exchange(body["thinking_token_budget"], ids[-1])
        moved = (
            each._replace(process=each.process.replace("0000000", "c0ffee0", 1))
            for each in map(records.parse, trace.splitlines())
        )
        rig.candidate.append(b"".join(each.line() for each in moved))
        handler.reply(response | {"debug": list(PLANTED), "worker": {"pid": 556677, "host": "warthog"}})

    ids, rig.candidate.behave = [], answer
    rig.candidate.log.write_bytes(b"".join(on_a_gpu(demo_startup())))
    rig.edit("plan.toml", "[constants]", "".join(f"# {text}\n" for text in PLANTED) + "[constants]")
    assert rig.swap()[0] == 0
    (rig.folder / "from-dgx-017.md").write_text("\n".join(PLANTED))
    (rig.folder / "scan.pdf").write_bytes(b"%PDF\0dgx-017")
    for name in ("from-dgx-017.md", "scan.pdf"):
        assert markertrace("bundle", "add", "out", name)[0] == 0
    monkeypatch.setenv("ROUTER_TOKEN", "plum-pudding-42")
    code, printed = markertrace("bundle", "publish", "out", "--redact", "Bluebell")
    assert code == 0 and "still spell the text" in printed, printed

    private = [*" ".join(PLANTED.values()).split(), *ids, "walrus", "c0ffee0", "556677", "warthog", "gpu-box-17"]
    private += [str(rig.folder), "127.0.0.1", *([socket.gethostname()] if not socket.gethostname().isalpha() else [])]
    assert [word for word in private if word.encode() not in everything_in("out")] == []
    assert [word for word in private if word.encode() in everything_in("out-public")] == []
    assert markertrace("bundle", "replay", "out-public")[0] == 0
    assert list(run_readme_commands("out-public")) == [(0, 0)]


def test_secrets_in_json_and_in_a_plans_extra_are_labelled(rig):
    rig.edit("plan.toml", "max_tokens = 64", 'max_tokens = 64\nextra = { cache_salt = "planted0", user = "planted1" }')
    rig.attach()
    document = {"token": "planted2", "env": {"SLACK_TOKEN": "planted3", "OPENAI_KEY": "planted4"}}
    (rig.folder / "inspect.json").write_text(json.dumps(document | {"Args": ["--api-key", "planted5", "kept-word"]}))
    markertrace("bundle", "add", "out", "inspect.json")
    assert markertrace("bundle", "publish", "out")[0] == 0
    assert b"planted" not in everything_in("out-public") and b"kept-word" in everything_in("out-public")


def test_a_public_copy_takes_a_review_with_a_warning_and_never_a_secret(rig):
    rig.attach()
    markertrace("bundle", "publish", "out")
    (rig.folder / "review.md").write_text("Run with SLACK_TOKEN=planted0")
    code, printed = markertrace("bundle", "add", "out-public", "review.md")
    assert code == 1 and "original" in printed and not (rig.folder / "out-public/reviews").exists()
    (rig.folder / "review.md").write_text("It replays.")
    code, printed = markertrace("bundle", "add", "out-public", "review.md")
    assert code == 0 and "as it is" in printed


def test_a_models_tokens_are_no_secrets():
    document = {"token": 13, "eos_token": "</s>", "content": [{"token": "Hello", "logprob": -0.1}]}
    assert AnonLabels().json(document) == document


def test_a_known_value_is_found_whole_and_longest_first():
    labels = AnonLabels()
    for value in ("node1", "node1-b", "host", "x" * 70 + "1"):
        labels.label("secret", value, everywhere=True)
    text = f"node1 node10 node1-b anon-host-9 {'x' * 71}1 {'x' * 70}2"
    assert labels.text(text) == f"anon-secret-1 node10 anon-secret-2 anon-host-9 xanon-secret-4 {'x' * 70}2"


def test_the_ledger_ties_each_file_to_its_original(rig):
    rig.attach()
    for name in ("one", "two"):
        assert markertrace("bundle", "publish", "out", "--out", name)[0] == 0
    assert (rig.folder / "one/SHA256SUMS").read_bytes() == (rig.folder / "two/SHA256SUMS").read_bytes()
    changes = json.loads((rig.folder / "one/ledger.json").read_bytes())["files"]
    assert len(changes) == len(json.loads((rig.out / "manifest.json").read_bytes())["files"])
    for change in changes:
        public = rig.folder / "one" / change["path"]
        assert change["original_sha256"] == sha256_of(rig.out / change["path"])
        assert change["sha256"] == (sha256_of(public) if public.exists() else None)
        assert bool(change["changes"]) == (change["sha256"] != change["original_sha256"]), change
    assert (rig.out / "plan.lock").read_bytes() == (rig.folder / "one/plan.lock").read_bytes()
    assert markertrace("bundle", "publish", "out", "--out", "one")[0] == 2


def test_a_copy_that_lost_prompt_token_ids_is_not_published(rig):
    rig.attach()
    before = set(rig.folder.iterdir())
    code, printed = markertrace("bundle", "publish", "out", "--redact", "prompt_token_ids")
    assert code == 1 and "does not replay" in printed and set(rig.folder.iterdir()) == before


def test_a_lost_record_stays_lost_and_a_long_id_keeps_its_trace():
    response_id = "x" * 200
    lines = demo_exchange(40, request_name(response_id))[1].splitlines(True)
    rewriter = Rewriter(AnonLabels())
    rewriter.learn_response_id(response_id, choices=16)
    public = list(map(records.parse, rewriter.log(b"".join(lines[:1] + lines[2:])).encode().splitlines()))
    assert {each.request for each in public} == {"anon-request-1"}
    assert [each.piece for each in public] == [records.parse(line).piece for line in lines[:1] + lines[2:]]


@pytest.mark.parametrize("response_id", ["cmpl-8c1f2e77aa01b3d4", "short"])
@pytest.mark.parametrize("spelling", ["{}", "1_{}", "{}-0", "1_{}-0", "2_{}-3", "{}_1"])
def test_each_name_that_a_worker_gives_a_request_follows_the_responses_label(response_id, spelling):
    rewriter = Rewriter(AnonLabels())
    rewriter.learn_response_id(response_id, choices=16)
    public_id = json.loads(rewriter.file(json.dumps({"id": response_id})))["id"]
    public_log = rewriter.log(demo_exchange(40, spelling.format(response_id))[1])
    assert public_id == "anon-request-1"
    assert {records.parse(line).request for line in public_log.encode().splitlines()} == {spelling.format(public_id)}


@pytest.mark.parametrize(
    "text",
    [
        "</think> under stop-aware/1 at 12:30:45, p=0.13",
        "POST /v1/chat/completions gave chat.completion.chunk",
        f"vllm/v1/worker/gpu/sample/sampler.py is sha256:{'ab' * 32} in 0.1.dev21830+g8244d1c44.cu134",
        "token: 154842, stored_token=-1, eos_token='</s>', pass@1 in review.2.md and logs.tar.gz",
        "max_tokens = 512, thinking_token_budget = 64, 9567,1085,10652",
    ],
)
def test_evidence_is_not_mistaken_for_an_identifier(text):
    assert AnonLabels().text(text) == text


def test_a_text_that_was_clean_is_labelled_once_a_value_in_it_is_known():
    labels = AnonLabels()
    assert labels.text("ask zebra or dgx017") == "ask zebra or dgx017"
    labels.learn("host", "dgx017")
    assert labels.text("ask zebra or dgx017") == "ask zebra or anon-host-1"
    assert labels.text("ask zebra") == "ask zebra"
    labels.learn("user", "zebra")
    assert labels.text("ask zebra") == "ask anon-user-1"
