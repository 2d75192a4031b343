"""No error gives away the password in a broker's URL."""

import traceback
from itertools import product

import pytest

from aioutbox import ConfigurationError
from aioutbox.brokers import broker_from_url
from aioutbox.brokers.nats import NatsBroker


@pytest.mark.parametrize(
    ("scheme", "password"),
    [
        *product(["amqp", "nats", "redis"], ["Qwer/Qwer", "12/Qwer", "/Qwer", "12#Qwer"]),
        *product(["amqp", "kafka", "nats", "redis"], ["12?Qwer", "12?Qwer&Qwer", "a@b?Qwer"]),
    ],
)
def test_a_password_that_ends_the_host_early_is_refused_and_not_quoted(scheme, password):
    url = f"{scheme}://me:{password}@broker"
    with pytest.raises(ConfigurationError, match="percent-encoded") as raised:
        broker_from_url(url)
    assert "qwer" not in "".join(traceback.format_exception(raised.value)).lower()


def test_a_token_is_not_quoted_as_a_scheme():
    with pytest.raises(ConfigurationError, match="nats, tls") as raised:
        NatsBroker("qwer://a@broker")
    assert "qwer" not in str(raised.value)


@pytest.mark.parametrize(
    "url",
    [
        "amqp://me:a@b@broker/team@shop",
        "kafka://broker?client_id=celery@web",
        "redis://broker?password=a@b",
        "unix:///run/redis@shop.sock",
        "https://hooks.example/a@b?c@d",
    ],
)
def test_an_at_sign_that_has_a_meaning_is_accepted(url):
    assert broker_from_url(url).publish_timeout > 0
