"""Reads bytes as the analyzer reads a response file."""

import dataclasses
import json
from pathlib import Path

from markertrace.analyzers.inputs.bodies import read_bodies
from markertrace.analyzers.inputs.sources import InMemory, expand, ignore
from markertrace.analyzers.responses.choices import read_responses

RECORDED = Path(__file__).with_name("recorded")


def recorded(name):
    return (RECORDED / name).read_bytes()


def choices(content):
    (source,) = expand(InMemory("file", content))
    responses = (response for body in read_bodies(source, ignore) for response in read_responses(body))
    return [dataclasses.replace(choice, source="") for response in responses for choice in response.choices]


def only_choice(content):
    (choice,) = choices(content if isinstance(content, bytes) else json.dumps(content).encode())
    return choice


def events_of(stream):
    return [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: {")]


def sse(*events):
    return b"".join(b"data: %s\n\n" % json.dumps(event).encode() for event in events)


def jsonl(*values):
    return b"".join(json.dumps(value).encode() + b"\n" for value in values)
