"""How many of the most confident predictions can be accepted, if at most a given share of them may be wrong.

This is Learn then Test (Angelopoulos et al., 2021, arXiv 2110.01052), with exact binomial p-values and fixed-sequence
testing from several starts. Whatever passes at one target also passes at every looser one, because:

- every number of images is tested, whatever the target;
- a sequence starts where a fixed number of mistakes is first allowed, and that place only moves earlier;
- the level is the p-value of some number of right predictions, that number only falls, and a p-value that is below
  theirs at one target stays below it at a looser one.

It also passes when more of the predictions are `eligible`, because only those count as evidence, while every mistake
counts against. Else a stricter --false-alarm could hide an early mistake, and so let more images pass.
"""

import math

import numpy as np

# One early mistake ends a sequence, so another one starts at about this many times as many images.
_START_RATIO = 3


def images_for_error(max_error: float, confidence: float) -> int:
    """Return how many predictions must all be right to show that the error rate is below `max_error`.

    Args:
        max_error: The share that may be wrong.
        confidence: The probability with which that must hold.
    """
    return math.ceil(math.log(1 - confidence) / math.log1p(-max_error))


def lowest_safe_score(
    scores: np.ndarray, wrong: np.ndarray, max_error: float, confidence: float, eligible: np.ndarray
) -> float:
    """Return the lowest bar on `scores` above which at most `max_error` is wrong; infinite if there is none.

    Args:
        scores: How confident each prediction is, [images].
        wrong: Which of them are mistakes, [images].
        max_error: The share of the accepted predictions that may be wrong.
        confidence: The probability, over draws of these images, with which that holds.
        eligible: Which of them the other targets let pass, [images].
    """
    from scipy.stats import binom  # Slow to import, and most scoring never needs it.

    total = len(scores)
    counts = np.arange(1, total + 1)
    # Each row is a choice of the first test's size, which sets the level and the number of sequences that share it.
    levels = binom.cdf(0, counts, max_error)
    sequences = 1 + np.floor(np.log(total / counts) / math.log(_START_RATIO)).astype(int)
    affordable = np.flatnonzero(sequences * levels <= 1 - confidence)
    if not len(affordable):
        return math.inf
    level = levels[affordable[0]]

    order = np.lexsort((~wrong, -scores))  # Among equal scores the mistakes come first, which is the cautious order.
    falling = scores[order]
    accepted = np.cumsum(eligible[order])
    passed = binom.cdf(np.cumsum(wrong[order]), accepted, max_error) <= level
    safe = np.zeros(total, bool)
    for sequence in range(sequences[affordable[0]]):
        mistakes = 2 * (_START_RATIO**sequence - 1)
        allows_them = binom.cdf(mistakes, accepted, max_error) <= level
        start = int(allows_them.argmax()) if allows_them.any() else total - 1
        safe[start:] |= np.logical_and.accumulate(passed[start:])

    safe[:-1] &= falling[:-1] > falling[1:]  # A bar lets in all that tie with it.
    if not safe.any():
        return math.inf
    return -math.inf if safe[-1] else float(falling[np.flatnonzero(safe)[-1]])
