"""A build for tests that run the gates in their own process, where nothing is read from its files."""

from markertrace.format.header import Build

BUILD = Build(vllm="installed", releases=(), unlisted=False, patches=(), sources={})
