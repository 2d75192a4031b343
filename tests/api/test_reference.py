"""The reference in the repository says what the docstrings and the command line say today."""

from docs.reference import generate


def test_the_pages_are_fresh():
    expected = generate.render()
    stored = {path: path.read_text("utf-8") for path in generate.FOLDER.glob("*.md")}
    stale = sorted(
        path.name for path in expected | stored if expected.get(path) != stored.get(path)
    )
    assert not stale, f"Run `python -m docs.reference.generate`, because {stale} are stale."


def test_every_public_name_has_a_page():
    names = generate.public_names()
    missing = [name.path for name in names if generate.origin(name) not in generate.PAGE_OF]
    assert not missing, f"Add {missing} to docs/reference/pages.toml."
