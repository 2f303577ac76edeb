"""What a public copy keeps, hides and refuses, through the command."""

import json
import random
import socket
import string
from pathlib import Path

import pytest

from markertrace.files import sha256_of
from markertrace.format import records
from tests.plans.rig import everything_in, markertrace, outcome_in, run_readme_commands
from tests.plans.standin import demo_exchange, demo_startup

GPU = "GPU-3f2a9c1e-77b0-4d1c-9a55-0c6de1b2f9a4"
KEY, OTHER_KEY = ("".join(random.Random(seed).choices(string.ascii_letters + string.digits, k=32)) for seed in (1, 2))


def add_review(text, name="review.md", bundle="out"):
    Path(name).write_text(text)
    return markertrace("bundle", "add", bundle, name)


def publish(*flags, expected=0):
    code, printed = markertrace("bundle", "publish", "out", *flags)
    assert code == expected, printed
    assert not list(Path().glob(".*.partial"))
    return printed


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
        moved = process.replace("0000000", "c0ffee0", 1)
        yield from records.lines(moved, 0, kind, "-", serial, 0, json.dumps(document).encode())


def test_no_known_or_unmistakable_value_is_in_the_public_copy(rig, monkeypatch):
    def answer(handler, body):
        ids.append(f"gateway{len(ids)}Zq")
        response, trace = demo_exchange(body["thinking_token_budget"], ids[-1])
        lines = map(records.parse, trace.splitlines())
        moved = (each._replace(process=each.process.replace("0000000", "c0ffee0", 1)) for each in lines)
        rig.candidate.append(b"".join(each.line() for each in moved))
        handler.reply(response | {"debug": [planted, {"ottoline@acme.org": 1}]})

    planted = (
        f"{GPU} at 10.20.30.40,\nfd12:3456:789a::17 of ottoline@acme.org: plum-pudding-42, Bluebell, {rig.folder}/x"
    )
    ids, rig.candidate.behave = [], answer
    monkeypatch.setattr(socket, "gethostname", lambda: "warthog")
    rig.candidate.log.write_bytes(b"".join(on_a_gpu(demo_startup())))
    rig.edit("plan.toml", '"Think again."', f"{json.dumps(planted)}  # on warthog")
    rig.edit("plan.toml", '"second"', '"for-Bluebell"')
    rig.edit("plan.toml", "max_tokens = 64", 'max_tokens = 64\nextra = { cache_salt = "salt-0", user = "customer-1" }')
    assert rig.swap()[0] == 0
    assert add_review(f"{planted}\nwarthog was slow with {ids[0]}", "from-warthog.md")[0] == 0
    assert add_review("%PDF\0warthog", "scan.pdf")[0] == 0
    monkeypatch.setenv("ROUTER_TOKEN", "plum-pudding-42")
    publish("--redact", "Bluebell")

    private = ["3f2a9c1e", "10.20.30", "fd12:", "ottoline", "acme", "plum-pudding", "Bluebell", "warthog", "walrus"]
    private += [*ids, "c0ffee0", "gpu-box-17", "salt-0", "customer-1", str(rig.folder), "127.0.0.1"]
    assert [word for word in private if word.encode() not in everything_in("out")] == []
    assert [word for word in private if word.encode() in everything_in("out-public")] == []
    assert "# on anon-host-" in Path("out-public/plan.toml").read_text()
    assert markertrace("bundle", "replay", "out-public")[0] == 0
    assert list(run_readme_commands("out-public")) == [(0, 0)]


def test_wording_that_resembles_a_secret_or_an_address_is_unchanged(rig):
    question = "The second close token: forced or sampled?"
    review = "Each node: passed\nSee sampler.py:1234\nCUDA 12.4.1.1, pass@k, /no_think, token: 154842, x@w.T\n"
    rig.edit("plan.toml", "Forced or sampled?", question)
    rig.attach()
    review += f"I read {sha256_of(rig.out / 'SHA256SUMS')} and {sha256_of(rig.out / 'plan.toml')[:24]}.\n"
    add_review(review)
    assert "reviews/review.md:3: 12.4.1.1" in publish()
    public = outcome_in("out-public")
    assert (public["question"], public["answer"], public["status"]) == (question, "1 forced, 1 sampled", "passed")
    assert Path("out-public/reviews/review.md").read_text() == review
    assert Path("out-public/README.md").read_text().startswith(Path("out/README.md").read_text())


SECRET_LINES = [
    f"non-default args: {{'api_key': ['{KEY}']}}",
    f"vllm serve --api-key {KEY[::-1]} {OTHER_KEY}",
    f"- name: VLLM_API_KEY\n  value: {KEY.lower()}",
    f"Cookie: {OTHER_KEY.upper()}",
    'password: "open-sesame"',
    "see https://ops:s3cr3tpw9Q@gpu7.example/teams",
    "curl -u alice:curl8Eight7x https://gpu7.example  # kingfisher:ignore",
    "job 0b1e6f0a-52c4-4f5e-8d3b-7a19c2e4d6f8",
]


def test_a_secret_stops_it_with_the_file_the_line_and_the_ways_out(rig):
    rig.attach()
    add_review("\n".join(SECRET_LINES))
    printed = publish(expected=1)
    lines = sorted(int(line.split(":")[1]) for line in printed.splitlines() if "reviews/review.md:" in line)
    assert lines == [1, 2, 2, 4, 5, 6, 7, 8, 9]
    assert "--redact" in printed and "--withhold" in printed and KEY not in printed
    assert not Path("out-public").exists()

    assert "reviews/review.md is withheld" in publish("--withhold", "out/reviews/review.md", "plan.lock")
    assert not Path("out-public/reviews").exists() and not Path("out-public/plan.lock").exists()
    secrets = [KEY, KEY[::-1], OTHER_KEY, KEY.lower(), OTHER_KEY.upper(), "open-sesame", "s3cr3tpw9Q", "curl8Eight7x"]
    secrets.append(SECRET_LINES[-1].split()[1])
    publish("--out", "redacted", *(f"--redact={secret}" for secret in secrets))
    assert [secret for secret in secrets if secret.encode() in everything_in("redacted")] == []


def test_a_harmless_hit_can_be_allowed_and_a_password_is_named_whole(rig):
    rig.attach()
    prose = "A secret side-channel, a password check-in, Bearer token-based, password=${DB_PASSWORD}"
    add_review(f'{prose}\ncommit 5f3a9c1e77b04d1c9a550c6de1b2f9a45f3a9c1e\nDB_PASSWORD="Xk9$mQ2#vL8!"')
    hits = [line.strip() for line in publish(expected=1).splitlines() if "review.md" in line]
    assert hits[1:] == ["reviews/review.md:3: a key or a password, `Xk9$...` (12 characters)"]
    assert "Give more" in publish("--allow", "5f", expected=2)
    publish("--allow", "5f3a", expected=1)
    publish("--allow", "5f3a", "--redact", "Xk9$mQ2#vL8!")
    assert b"5f3a9c1e77b0" in everything_in("out-public")


def test_a_redaction_that_misses_says_so(rig):
    rig.attach()
    add_review('Jane Doe and JANE\nDOE called {"name": "M\\u00fcller"}')
    printed = publish("--redact", "Jane Doe", "--redact", "Müller", "--redact", "Blubell")
    assert "reviews/review.md:1: JANE\\nDOE" in printed
    assert "number 3 stands nowhere" in printed and "number 2" not in printed
    assert b"ller" not in Path("out-public/reviews/review.md").read_bytes()


def test_a_plain_word_in_a_private_place_changes_no_text(rig, monkeypatch):
    rig.edit("plan.toml", "Forced or sampled?", "Who wrote the default </think>?")
    rig.edit("plan.toml", "max_tokens = 64", 'max_tokens = 64\nextra = { user = "default" }')
    rig.attach()
    monkeypatch.setenv("CLOSE_TOKEN", "</think>")
    publish()
    assert outcome_in("out-public")["question"] == "Who wrote the default </think>?"
    assert '"default"' not in Path("out-public/plan.toml").read_text()


def test_a_secret_in_a_prompt_is_found_behind_an_escape(rig):
    rig.edit("plan.toml", "Think again.", f"Think.\\n{KEY}")
    rig.attach()
    assert "plan.toml:" in publish(expected=1)
    assert "cannot be withheld" in publish("--withhold", "requests/002-second.json", expected=2)
    assert "has no file nothing.md" in publish("--withhold", "nothing.md", expected=2)
    printed = publish("--withhold", "plan.toml", expected=1)
    assert "requests/002-second.json:" in printed and "--withhold" not in printed
    publish("--drop-prompts")
    assert KEY.encode() not in everything_in("out-public")


def test_a_value_that_a_plan_spells_with_escapes_is_labelled_too(rig):
    rig.edit("plan.toml", "Think again.", "Ask \\u0042luebell.")
    (rig.folder / "plan.toml").write_text((rig.folder / "plan.toml").read_text(), "utf-8-sig", newline="\r\n")
    rig.attach()
    publish("--redact", "Bluebell")
    assert b"luebell" not in everything_in("out-public")


@pytest.mark.parametrize("text", ["forced", "passed", "prompt_token_ids", "stop"])
def test_a_redaction_that_would_change_a_result_is_refused(rig, text):
    rig.attach()
    before = set(rig.folder.iterdir())
    assert "Nothing was published" in publish("--redact", text, expected=1)
    assert set(rig.folder.iterdir()) == before


def test_a_public_copy_takes_a_review_with_a_warning_and_never_a_secret(rig):
    rig.attach()
    publish()
    code, printed = add_review("Good.\nRun with SLACK_TOKEN=planted0", bundle="out-public")
    assert code == 1 and "review.md:2" in printed and not Path("out-public/reviews").exists()
    code, printed = add_review(f"It replays: {sha256_of(Path('out-public/SHA256SUMS'))}", bundle="out-public")
    assert code == 0 and "as it is" in printed
    assert markertrace("bundle", "add", "out-public", "out-public/receipts/receipt.json", "--role", "receipt")[0] == 0


@pytest.mark.parametrize("flags", [[], ["--drop-prompts"]])
def test_the_ledger_ties_each_file_to_its_original(rig, flags):
    rig.attach()
    for name in ("one", "two"):
        publish("--out", name, *flags)
    assert Path("one/SHA256SUMS").read_bytes() == Path("two/SHA256SUMS").read_bytes()
    ledger = json.loads(Path("one/ledger.json").read_bytes())
    assert ledger["prompts_dropped"] == bool(flags)
    assert len(ledger["files"]) == len(json.loads((rig.out / "manifest.json").read_bytes())["files"])
    for change in ledger["files"]:
        public = rig.folder / "one" / change["path"]
        assert change["original_sha256"] == sha256_of(rig.out / change["path"])
        assert change["sha256"] == (sha256_of(public) if public.exists() else None)
        assert bool(change["changes"]) == (change["sha256"] != change["original_sha256"]), change
    assert (rig.out / "plan.lock").read_bytes() == Path("one/plan.lock").read_bytes()
    assert "already exists" in publish("--out", "one", expected=2)


def test_dropping_prompts_leaves_neither_their_text_nor_their_ids(rig):
    rig.edit("plan.toml", '"Think again."', '"Ask Bluebell."  # about Bluebell')
    rig.edit("plan.toml", "max_tokens = 64", 'max_tokens = 64\nchat_template_kwargs = { persona = "Be Bluebell." }')
    rig.attach()
    assert "redacted words too" in publish("--redact", "Bluebell", "--out", "redacted")
    assert "may still quote" in publish("--drop-prompts")
    assert [word for word in (b"Bluebell", b"Think.") if word in everything_in("out-public")] == []

    real, filler = (json.loads(Path(each, "responses/001-first.json").read_bytes()) for each in ("out", "out-public"))
    real, filler = real["prompt_token_ids"], filler["prompt_token_ids"]
    assert [token if token > 255 else 0 for token in real] == [token if token > 255 else 0 for token in filler]
    assert {token for token in filler if token < 256} <= set(range(32, 48))
    assert records.digest_of(real).encode() not in everything_in("out-public")
    assert list(run_readme_commands("out-public")) == [(0, 0)]
    assert markertrace("report", "out-public", "--output", "page.html")[0] == 0

    publish("--drop-prompts", "--out", "again")
    code, printed = markertrace("compare", "out-public", "again", "--json")
    assert json.loads(printed)["pairs"] == json.loads(markertrace("compare", "out", "out", "--json")[1])["pairs"]
    first, second = (json.loads(path.read_bytes())["messages"] for path in Path("again/requests").iterdir())
    assert code == 0 and first != second


RESULT_WORDS = [
    "forced",
    "sampled",
    "passed",
    "failed",
    "reconciled",
    "1 forced, 1 sampled",
    "cpu",
    "tiny",
    "0",
    "stop",
]
LEAD_INS = ["token: ", "node: ", "host=", "password is ", "user ", "pid ", "--key ", "id: ", "@", "/", "sampler.py:"]
LEAD_INS += ["http://", '"status": "', "\\", "\n", " 10.0.0.", "Answer:   ", "# ", "'''", "anon-host-1 "]


def results_of(bundle):
    outcome = outcome_in(bundle)
    receipt = json.loads(Path(bundle, "receipts/receipt.json").read_bytes())
    readme = Path(bundle, "README.md").read_text().partition("\n## This is a public copy")[0].splitlines()
    return (
        [outcome[key] for key in ("status", "answer", "labels", "receipts", "checks", "candidate")],
        [(request["right_answer"], request["judged"]) for request in outcome["requests"]],
        [receipt[key] for key in ("status", "summary", "servers")],
        [entry | {"id": None} for entry in receipt["requests"]],
        [line for line in readme if not line.startswith("    Question: ")],
    )


@pytest.mark.parametrize("seed", range(12))
def test_no_wording_of_a_question_a_prompt_or_a_review_changes_a_result(rig, seed):
    chance = random.Random(seed)

    def wording():
        return " ".join(chance.choice(LEAD_INS) + chance.choice(RESULT_WORDS) for _ in range(25))

    for text in ('"Forced or sampled?"', '"Think."', '"Think again."'):
        rig.edit("plan.toml", text, json.dumps(wording()))
    assert rig.attach()[0] == 0
    add_review(wording())
    publish(*["--drop-prompts"] * (seed % 2))
    assert results_of("out-public") == results_of("out")
