"""Wraps a clean log as each tool would."""

import bz2
import csv
import gzip
import io
import json
import lzma

TIME = "2026-10-06T00:17:09.669794202Z"
PROGRESS = "\rLoading weights:  50%|█████     | 1/2" * 3


def _pieces(text, size):
    return [text[at : at + size] for at in range(0, len(text), size)]


def prefixed(prefix, suffix=""):
    return lambda lines: [f"{prefix}{line}{suffix}" for line in lines]


def formatter(lines):
    return [json.dumps({"asctime": "12-25 11:27:39", "message": line}) for line in lines]


def docker(lines, size=16384):
    def entry(text, stream):
        return json.dumps({"log": text, "stream": stream, "time": TIME}, separators=(",", ":")).replace("<", "\\u003c")

    pieces = (piece for line in lines for piece in _pieces(line + "\n", size))
    return [text for piece in pieces for text in (entry(piece, "stdout"), entry("a warning\n", "stderr"))]


def kubernetes(lines, size=16384):
    wrapped = []
    for line in lines:
        *early, last = _pieces(line, size) or [""]
        wrapped += [text for piece in early for text in (f"{TIME} stdout P {piece}", f"{TIME} stderr F a warning")]
        wrapped.append(f"{TIME} stdout F {last}")
    return wrapped


def fluentd(lines, size=16384, marks=lambda is_last: {}):
    """It drops the newline, so only a piece's length or its marks show that more is to come."""
    entries = []
    for line in lines:
        pieces = _pieces(line, size) or [""]
        for number, piece in enumerate(pieces, start=1):
            entries.append({"log": piece, "stream": "stdout", "time": TIME} | marks(number == len(pieces)))
    return [json.dumps(entry, separators=(",", ":")) for entry in entries]


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue().split("\n")[:-1]


def csv_export(lines, **dialect):
    return as_csv([("timestamp", "message", "host"), *((TIME, line, 'gpu "1", east') for line in lines)], **dialect)


def slurm(lines, label=" 3: ", size=1024):
    """A piece that fills the 1,024 bytes of a message gets a newline and a label of its own."""
    pieces = (piece for line in lines for piece in _pieces(line + "\n", size))
    return [text for piece in pieces for text in (f"{label}{piece.rstrip(chr(10))}", "12: another task")]


def journal_json(lines):
    return [json.dumps({"_PID": "17", "MESSAGE": list(line.encode()) if "\x1b" in line else line}) for line in lines]


coloured = prefixed("\x1b[0;36m(Worker_TP1 pid=17)\x1b[0;0m INFO 12-25 11:27:39 [file.py:5] ", "\x1b[0m")

LINE_CARRIERS = {
    "vllm": prefixed("(Worker_TP1 pid=17) INFO 12-25 11:27:39 [file.py:5] "),
    "colours": coloured,
    "progress bars": prefixed(PROGRESS),
    "json formatter": formatter,
    "docker": docker,
    "docker, cut small": lambda lines: docker(lines, 7),
    "docker, cut in the sentinel": lambda lines: docker(prefixed("x" * 16381)(lines)),
    "docker around the json formatter": lambda lines: docker(formatter(coloured(lines)), 500),
    "kubernetes": kubernetes,
    "kubernetes, cut": lambda lines: kubernetes(lines, 300),
    "compose": prefixed("vllm-1  | "),
    "compose around the json formatter": lambda lines: prefixed("vllm-1  | ")(formatter(lines)),
    "kubectl": prefixed(f"[pod/vllm-0/server] {TIME} "),
    "journald": prefixed("Dec 25 11:27:39 host unit[17]: "),
    "journald json": journal_json,
    "journald json, as bytes": lambda lines: journal_json(coloured(lines)),
    "ray": prefixed("\x1b[36m(Actor pid=17)\x1b[0m ", "\x1b[32m [repeated 3x across cluster]\x1b[0m"),
    "slurm": slurm,
    "fluent bit": lambda lines: [json.dumps({"log": line, "stream": "stdout", "_p": "F"}) for line in lines],
    "fluentd": lambda lines: [json.dumps({"log": t, "stream": "stdout"}) for line in lines for t in (line, "INFO up")],
    "fluentd, unmarked": fluentd,
    "fluentd around the json formatter": lambda lines: fluentd(formatter(lines)),
    "fluentd, cut in the sentinel": lambda lines: fluentd(prefixed("x" * 16381)(lines)),
    "fluentd, marked": lambda lines: fluentd(
        lines, 300, lambda is_last: {"partial_message": "true", "partial_last": str(is_last).lower()}
    ),
    "fluent bit, cut": lambda lines: fluentd(lines, 300, lambda is_last: {"_p": "F" if is_last else "P"}),
    "fluent bit's standard output": prefixed(
        '[0] kube: [[1798.5, {}], {"stream"=>"stdout", "log"=>"', '", "_p"=>"F"}]'
    ),
    "slurm, heterogeneous": lambda lines: slurm(lines, "P1  3: "),
    "csv": csv_export,
    "csv with semicolons": lambda lines: csv_export(lines, delimiter=";"),
    "csv with tabs, all quoted": lambda lines: csv_export(lines, delimiter="\t", quoting=csv.QUOTE_ALL),
    "csv, the message first": lambda lines: as_csv([(line, TIME) for line in coloured(lines)], delimiter=";"),
    "csv, with cr": lambda lines: ["\r".join(csv_export(lines))],
    "csv around progress bars": lambda lines: csv_export(prefixed(PROGRESS)(lines)),
    "csv around the json formatter": lambda lines: csv_export(formatter(lines)),
    "csv, several lines in a cell": lambda lines: csv_export("\n".join(part) + "\n" for part in _pieces(lines, 3)),
    "loki": lambda lines: [json.dumps({"values": [["1", line] for line in lines]})],
    "logfmt": lambda lines: [f"level=info msg={json.dumps(line)}" for line in lines],
    "text after the record": prefixed("", "INFO 12-25 started"),
    "managed": lambda lines: [json.dumps({"ok": True, "data": "\n".join(lines)})],
    "managed, indented": lambda lines: [json.dumps({"ok": True, "data": "\n".join(coloured(lines))}, indent=2)],
    "managed around docker": lambda lines: [json.dumps({"ok": True, "data": "\n".join(docker(lines, 300))})],
    "title and blank lines": lambda lines: ["Worker log, second try", "", *prefixed("", "\n")(lines)],
    "overlapping copies": lambda lines: [*lines[: len(lines) * 2 // 3], lines[-1][:99], *lines[len(lines) // 3 :]],
    "twice": lambda lines: lines * 2,
    "a torn line": lambda lines: [lines[-1][:60] + lines[0], *lines[1:]],
}
BYTE_CARRIERS = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "utf-8 with a mark": lambda data: data.decode().encode("utf-8-sig"),
    "utf-16": lambda data: data.decode().replace("\n", "\r\n").encode("utf-16"),
    "utf-16, big-endian": lambda data: ("\ufeff" + data.decode()).encode("utf-16-be"),
    "gzip": gzip.compress,
    "gzip, in two members": lambda data: gzip.compress(data[:999]) + gzip.compress(data[999:]),
    "xz": lambda data: lzma.compress(data, preset=0),
    "xz, in two streams": lambda data: lzma.compress(data[:999], preset=0) + lzma.compress(data[999:], preset=0),
    "bzip2": bz2.compress,
    "no last newline": bytes.rstrip,
}


def carried(name, data):
    if name in BYTE_CARRIERS:
        return BYTE_CARRIERS[name](data)
    if name == "bytes that are not utf-8":
        return b"\x80\xfe\x00\n" + data.replace(b"\n", b"\ncaf\xe9 ")
    return "".join(f"{line}\n" for line in LINE_CARRIERS[name](data.decode().splitlines())).encode()


CARRIERS = [*LINE_CARRIERS, *BYTE_CARRIERS, "bytes that are not utf-8"]
