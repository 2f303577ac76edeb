"""Facts about a build of vLLM: its files, its hooked functions and the ledger of its patches."""
