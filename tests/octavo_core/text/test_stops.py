from hypothesis import given, settings
from hypothesis import strategies as st

from octavo_core.text.stops import StopMatcher, StopStrings

# A small alphabet, so that stops overlap each other and the text.
stop_lists = st.lists(st.text("ab🙂", min_size=1, max_size=5), min_size=1, max_size=4)
piece_lists = st.lists(st.text("ab🙂", max_size=4), max_size=12)


def first_stop(text, stops):
    """The naive search: the stop that ends first, and of those the longest, with its end."""
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            return max(found, key=len), end
    return None, len(text)


def could_become_a_stop(text, stops):
    return max(n for stop in stops for n in range(len(stop)) if text.endswith(stop[:n]))


@settings(max_examples=400)
@given(stop_lists, piece_lists, st.booleans())
def test_any_chunking_gives_what_a_naive_search_gives(stops, pieces, keep_stop):
    matcher, seen, shown = StopMatcher(StopStrings(stops), keep_stop), "", ""
    for piece in pieces:
        seen += piece
        shown += matcher.feed(piece)
        if matcher.found:
            break
        assert shown == seen[: len(seen) - could_become_a_stop(seen, stops)]
    text = "".join(pieces)
    stop, end = first_stop(text, stops)
    assert matcher.found == stop
    assert shown + matcher.flush() == text[: end - len(stop) if stop and not keep_stop else end]


def test_work_is_linear_on_the_text_that_is_worst_for_a_naive_search():
    class Counted(dict):
        looks = 0

        def __contains__(self, key):
            Counted.looks += 1
            return super().__contains__(key)

    stops = StopStrings(["a" * 1000 + "b"])
    stops.edges = [Counted(edges) for edges in stops.edges]
    matcher, text = StopMatcher(stops), ("a" * 1500 + "c") * 10
    assert "".join(map(matcher.feed, text)) == text
    assert len(text) / 2 < Counted.looks <= 2 * len(text)
