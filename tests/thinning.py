"""Choose the few cases of a test's matrix in which every value of every parameter still occurs."""

from collections import Counter


def covering(cases):
    """The positions of some `cases`, each a dict of parameters, that have all values between them, evenly spread."""
    values = [{(name, id(value)) for name, value in case.items()} for case in cases]
    uses, chosen = Counter(), set()

    def merit(position):
        counts = [uses[value] for value in values[position]]
        return counts.count(0), -sum(counts)

    while any(not uses[value] for case in values for value in case):
        best = max(range(len(cases)), key=merit)
        chosen.add(best)
        uses.update(values[best])
    return chosen


def evenly_spaced(values, most):
    """At most so many of `values`, starting with the first."""
    return {values[index * len(values) // most] for index in range(most)}
