"""Cut a long chat between exchanges."""

from collections.abc import Callable
from functools import lru_cache
from itertools import takewhile

from trl_ext.dialects import SYSTEM_ROLES, Message
from trl_ext.render.spans.chat import Rendered


def split_turns(
    messages: list[Message],
    trained: list[int] | None,
    render: Callable[[list[Message], list[int] | None], list[Rendered]],
    fits: Callable[[list[Rendered]], bool],
) -> list[Rendered]:
    """Return examples of as many whole exchanges as fit, each starting with the system prompt.

    An exchange runs from one user message to the next, so a tool call stays with its result. One that can't fit alone
    is returned overlong. Without a second exchange there is nothing to return.
    """
    system = len(list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages)))
    edges = [
        system,
        *(i for i in range(system + 1, len(messages)) if messages[i]["role"] == "user" != messages[i - 1]["role"]),
        len(messages),
    ]
    exchanges, chosen = len(edges) - 1, set(trained or ())
    if exchanges == 1:
        return []

    @lru_cache(4)  # the part that is taken was nearly always tried just before
    def part(first: int, last: int) -> list[Rendered]:
        indices = [*range(system), *range(edges[first], edges[last])]
        chosen_here = None if trained is None else [new for new, old in enumerate(indices) if old in chosen]
        examples = render([messages[index] for index in indices], chosen_here)
        return examples if last - first == exchanges else [one.with_events("split_between_turns") for one in examples]

    if trained and trained[0] >= edges[-2]:  # the last answer alone gets as much of its history as fits
        count = _most_that_fit(exchanges, lambda n: fits(part(exchanges - n, exchanges)), 1)
        return part(exchanges - count, exchanges)
    examples, done, count = [], 0, 1
    while done < exchanges:
        count = _most_that_fit(exchanges - done, lambda n, done=done: fits(part(done, done + n)), count)  # type: ignore[misc]
        if trained is None or not chosen.isdisjoint(range(edges[done], edges[done + count])):
            examples += part(done, done + count)
        done += count
    return examples


def _most_that_fit(available: int, fit: Callable[[int], bool], guess: int) -> int:
    """Return the largest count that fits, or 1.

    Growing steps from the guess tie the cost to the answer's size, not to the conversation's.
    """
    low, high, step = 1, min(guess, available), 1
    if high == 1 or fit(high):
        low = high
        while low + step <= available and fit(low + step):
            low, step = low + step, 2 * step
        high = min(low + step, available + 1)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fit(middle) else (low, middle)
    return low
