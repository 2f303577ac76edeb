"""Turns facts into reasons and verdicts. Nothing here reads or writes anything.

A rule is a function that takes facts and returns a Reason if they fall short. `sets.py` lists every rule in the order
that it applies, and is the place to start reading. `judgement.py` gives the verdicts once no rule objects.
The code that prepares a rule's facts is as frozen as the rule: the matchers, `candidates.py`, `contents.py`,
`endings.py`, `samples.py` and `witnesses.py`.

A released rule set never changes a verdict, except to withdraw a wrong one. So a new way of judging is a new function
in a new set, and never an edit to a function here. tests/corpus holds the released sets to that.
"""
