"""Turns a Kafka URL and the adapter's options into librdkafka's properties."""

import logging
import ssl
from typing import Any
from urllib.parse import parse_qsl, unquote

from confluent_kafka import KafkaException, Producer

from aioutbox import ConfigurationError
from aioutbox.brokers._settings import split_url

# Options whose property is not simply their name with dots for underscores.
_PROPERTIES = {
    "log_level": "log_level",
    "max_batch_size": "batch.size",
    "max_request_size": "message.max.bytes",
    "metadata_max_age_ms": "topic.metadata.refresh.interval.ms",
    "oauth_cb": "oauth_cb",
    "request_timeout_ms": "socket.timeout.ms",
    "sasl_plain_password": "sasl.password",
    "sasl_plain_username": "sasl.username",
    "stats_cb": "stats_cb",
}
# librdkafka's second names for what is set here. Of two names, the later would silently win.
_ALIASES = {
    "delivery.timeout.ms": "message.timeout.ms",
    "max.in.flight.requests.per.connection": "max.in.flight",
    "message.send.max.retries": "retries",
    "metadata.broker.list": "bootstrap.servers",
    "queue.buffering.max.ms": "linger.ms",
    "request.required.acks": "acks",
    "sasl.mechanisms": "sasl.mechanism",
}
_DEFAULTS = {
    # Otherwise a deleted topic comes back whenever the producer refreshes its metadata.
    "allow.auto.create.topics": False,
    # Far below a broker's usual limit of 1 MiB, so that batches are seldom refused for their size.
    "batch.size": 256 * 1024,
    # The relay makes the batches.
    "linger.ms": 0,
    # At its usual level it logs a refused login 20 times a second. `last_error` has the same words.
    "log_level": 2,
    "logger": logging.getLogger("aioutbox.kafka"),
    "message.max.bytes": 1024 * 1024,
    "partitioner": "murmur2_random",
    # The relay bounds the memory.
    "queue.buffering.max.messages": 0,
    "reconnect.backoff.max.ms": 1000,
    # A call's records with no key then share a batch.
    "sticky.partitioning.linger.ms": 10,
    # A missing topic is reported at once, and not as a timeout.
    "topic.metadata.propagation.max.ms": 0,
}
_FIXED = {
    "acks": "all",
    "delivery.report.only.error": False,
    "enable.idempotence": True,
    # librdkafka takes the success of a request as proof that the one before it was stored. That
    # is wrong while a partition knows nothing of this producer, and accepts any sequence number.
    "max.in.flight": 1,
    # Once its retries are used up, librdkafka reports Kafka's answer. Until then it would report
    # only a timeout. The relay makes the further attempts.
    "retries": 1,
}
_PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
_REMEDIES = {
    "bootstrap.servers": "Name the servers in the URL.",
    "message.timeout.ms": "Set ack_timeout instead.",
    "sasl.oauth.token.provider": "Pass confluent-kafka's oauth_cb instead.",
    "ssl.context": "Name the files instead, as ssl_ca_location, ssl_certificate_location and "
    "ssl_key_location.",
    "transactional.id": "It uses no transactions, so leave that out.",
    "default.topic.config": "Pass each of its properties as an option.",
    **dict.fromkeys(["error.cb", "throttle.cb", "on.delivery"], "Watch the outbox's events."),
    **dict.fromkeys(["key.serializer", "value.serializer"], "Encode the record as you write it."),
}


def read_options(url: object, given: dict[str, Any], ack_timeout: float) -> dict[str, Any]:
    servers, uses_tls, in_url = _read_url(url)
    chosen: dict[str, Any] = {}
    for option, value in (in_url | given).items():
        name = _PROPERTIES.get(option, option.replace("_", "."))
        name = _ALIASES.get(name, name)
        if value is not None:
            _check_option(option, name, value)
            chosen[name] = value
    timeouts = {
        # librdkafka looks for timeouts once a second, and must give up before the relay does.
        "message.timeout.ms": _milliseconds(0.7 * ack_timeout),
        # Kafka must give up on slow replicas twice within that time, or no cause is heard.
        "request.timeout.ms": _milliseconds(0.3 * ack_timeout),
        # Otherwise a lost request for metadata or a producer id would stop delivery for a minute.
        "socket.timeout.ms": _milliseconds(ack_timeout),
    }
    settings = _DEFAULTS | timeouts | chosen | _security(chosen, uses_tls) | _FIXED
    _check_properties(settings)
    return settings | {"bootstrap.servers": servers}


def _milliseconds(seconds: float) -> int:
    """Within what librdkafka accepts for any timeout."""
    return min(max(round(seconds * 1000), 10), 300_000)


def _check_option(option: str, name: str, value: object) -> None:
    if name in _REMEDIES:
        raise ConfigurationError(f"KafkaBroker does not take {option}. {_REMEDIES[name]}")
    if name in _FIXED and not _means(value, _FIXED[name]):
        raise ConfigurationError(
            f"KafkaBroker's promises rest on {option}={_FIXED[name]!r}. Leave the option out."
        )
    if name == "partitioner" and not isinstance(value, str):
        raise ConfigurationError(
            "partitioner cannot be a function. Leave it out to place keys as Java's producer "
            "does, or name one of librdkafka's, such as 'consistent_random'."
        )


def _means(value: object, fixed: object) -> bool:
    spellings = {"all": ("all", "-1"), "true": ("true", "yes", "1")}
    plain = str(fixed).lower()
    return str(value).lower() in spellings.get(plain, (plain,))


def _security(chosen: dict[str, Any], uses_tls: bool) -> dict[str, Any]:
    of_tls, of_login = ([name for name in chosen if name.startswith(p)] for p in ("ssl.", "sasl."))
    implied = ("SASL_" if of_login else "") + ("SSL" if uses_tls else "PLAINTEXT")
    protocol = str(chosen.get("security.protocol", implied)).upper()
    if protocol not in _PROTOCOLS:
        raise ConfigurationError(f"security_protocol must be one of: {', '.join(_PROTOCOLS)}.")
    # librdkafka would ignore these, and send the password and the records in plain text.
    if of_tls and "SSL" not in protocol:
        raise ConfigurationError(f"{of_tls[0]} needs TLS. Begin the URL with kafka+ssl://.")
    if of_login and "SASL" not in protocol:
        raise ConfigurationError("A login needs SASL. Leave out security_protocol.")
    settings = {"security.protocol": protocol}
    if "SASL" in protocol:
        settings["sasl.mechanism"] = str(chosen.get("sasl.mechanism", "PLAIN")).upper()
    # librdkafka has an OpenSSL of its own, which may not trust what Python's does.
    trusted = ssl.get_default_verify_paths().cafile
    if "SSL" in protocol and trusted and not any(name.startswith("ssl.ca.") for name in chosen):
        settings["ssl.ca.location"] = trusted
    return settings


def _check_properties(settings: dict[str, Any]) -> None:
    """Connecting is lazy, so a bad property would otherwise pass for an outage."""
    # With no servers and no login, this producer contacts nobody.
    idle = {name: settings[name] for name in settings.keys() - {"debug", "logger", "oauth_cb"}}
    try:
        Producer(idle | {"security.protocol": "PLAINTEXT", "log_level": 0}).close()
    except (KafkaException, TypeError, ValueError) as error:
        complaint = error.args[0].str() if isinstance(error, KafkaException) else error
        raise ConfigurationError(
            f"Kafka cannot use these options. {str(complaint).strip()}. Each option is one of "
            "librdkafka's properties, with underscores for dots: correct it or leave it out."
        ) from None


def _read_url(url: object) -> tuple[str, bool, dict[str, Any]]:
    """The servers, whether they take TLS, and the options in the login and the query."""
    if isinstance(url, list | tuple):
        url = ",".join(map(str, url))
    if not isinstance(url, str):
        raise ConfigurationError(
            f"KafkaBroker makes its own producer, and cannot use a {type(url).__name__}. Pass a "
            "URL such as kafka://host:port, and the producer's settings as options."
        )
    address, _, query = url.strip().partition("?")
    scheme, _, authority = address.partition("://") if "://" in address else ("kafka", "", address)
    login, _, hosts = authority.rpartition("@")
    addresses = [
        host if "://" in host else f"{scheme}://{host}" for host in map(str.strip, hosts.split(","))
    ]
    servers = [split_url(f"{one}?{query}", "kafka", "kafka+ssl") for one in addresses]
    options = dict(parse_qsl(query))
    if login:
        user, _, password = login.partition(":")
        options = {"sasl_username": unquote(user), "sasl_password": unquote(password)} | options
    return ",".join(one.netloc for one in servers), servers[0].scheme == "kafka+ssl", options
