import pytest

from aioutbox._redact import describe

PAYLOAD = b'{"ssn":"123-45-6789","pin":4821,"note":"call me after five"}'


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("refused amqp://user:pa/ss@host/vhost", "pa/ss"),
        ("refused url='https://hooks.example/services/T1/B2/SECRET'", "SECRET"),
        ("refused https://example.org?signature=SECRET", "SECRET"),
        ("refused Authorization: Bearer SECRET", "SECRET"),
        ("refused {'ssn': '123-45-6789'}", "123-45"),
        ("refused {'pin': 4821}", "4821"),
        ("refused near call me after fi...", "after"),
        ("refused\nDETAIL: Failing row contains (SECRET)", "SECRET"),
    ],
)
def test_secrets_are_blanked_and_the_rest_is_kept(text, secret):
    described = describe(OSError(text), PAYLOAD)
    assert described.startswith("OSError: refused")
    assert secret not in described


def test_the_description_is_one_bounded_line():
    described = describe(OSError("line\n" * 10**6))
    assert len(described) < 1000
    assert described.isprintable()
