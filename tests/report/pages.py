"""Receipts from the real analyzer, and the pages made of them."""

import json
from html.parser import HTMLParser

from markertrace.report.page import render
from tests.traces import IDS, Evidence, traced

HOSTILE = '</span><script>document.title="run"</script><img src=x>\x1b]0;title\x07\u202e'
SPELT_OUT = '</span><script>document.title="run"</script><img src=x>\\x1b]0;title\\x07\\u202e'


def requests(*outputs, **details):
    """Each output is a story, or a story and its own details."""
    stories = [(output, {}) if isinstance(output, str) else output for output in outputs]
    each = [traced(story, id=f"chatcmpl-{n}", serial=n, **details | own) for n, (story, own) in enumerate(stories, 1)]
    return Evidence([line for one in each for line in one.lines], [one.responses[0] for one in each])


def save(folder, receipt):
    path = folder / "receipt.json"
    path.write_text(json.dumps(receipt))
    return path


def tokenizer(folder, **spellings):
    """For the ids of tests.traces. A word is spelt as itself, unless given here."""
    from tokenizers import Tokenizer, models

    words = {token: spellings.get(word, word) for word, token in IDS.items()}
    vocabulary = {words.get(token, f"unused-{token}"): token for token in range(max(words) + 1)}
    Tokenizer(models.WordLevel(vocabulary, unk_token="0")).save(str(folder / "tokenizer.json"))
    return str(folder)


class Page(HTMLParser):
    """The text of each element, by its tag or its classes."""

    def __init__(self, source, tokenizer=None):
        super().__init__()
        self.html = render(source, tokenizer).decode()
        self._elements, self._open = [], []
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        if tag not in ("meta", "link"):
            self._open.append(([tag, *dict(attributes).get("class", "").split()], []))
            self._elements.append(self._open[-1])

    def handle_endtag(self, tag):
        assert self._open.pop()[0][0] == tag

    def handle_data(self, data):
        for _, parts in self._open:
            parts.append(data)

    def all(self, *names):
        return [" ".join("".join(parts).split()) for own, parts in self._elements if set(names) <= set(own)]

    def one(self, *names):
        (text,) = self.all(*names)
        return text

    def kinds_in(self, name):
        """The last class of each child of the first such element, up to the legend that follows it."""
        classes = [own for own, _ in self._elements]
        first = next(at for at, own in enumerate(classes) if name in own)
        until = next(at for at in range(first, len(classes)) if "legend" in classes[at])
        return [own[-1] for own in classes[first + 1 : until] if len(own) > 1]
