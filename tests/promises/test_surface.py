"""A program written against a release keeps working."""

from pathlib import Path

from surface import surface


def test_the_public_names_flags_config_keys_and_routes_are_the_pinned_ones():
    pinned, present = set(Path(__file__).with_name("surface.txt").read_text().splitlines()), surface()
    assert not sorted(pinned - present), "these were promised, and must keep working"
    assert not sorted(present - pinned), "make these private, or add them to surface.txt to promise them for good"
