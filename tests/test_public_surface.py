from pathlib import Path

from tests import public_surface


def test_the_public_surface_is_the_recorded_one():
    """A line may be added to the record, or widened. None may be taken away."""
    recorded = (Path(__file__).parent / "stored" / "public_surface.txt").read_text()
    assert list(public_surface.lines()) == recorded.splitlines()
