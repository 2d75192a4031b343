"""Reads a Kafka URL and `AIOKafkaProducer`'s options."""

import inspect
import ssl
from typing import Any
from urllib.parse import parse_qsl, unquote

from aiokafka import AIOKafkaClient, AIOKafkaProducer, codec
from aiokafka.record.default_records import DefaultRecordBatch

from aioutbox import ConfigurationError
from aioutbox._options import count
from aioutbox.brokers._kafka_batches import Format, default_partitioner
from aioutbox.brokers._settings import check_options, refuse_options, split_url

# Far below a broker's usual limit of 1 MiB, so that batches are seldom refused for their size.
_BATCH_BYTES = 256 * 1024
_RECORD_BYTES = 1024 * 1024
_CODECS = {
    "none": (DefaultRecordBatch.CODEC_NONE, lambda: True),
    "gzip": (DefaultRecordBatch.CODEC_GZIP, codec.has_gzip),
    "snappy": (DefaultRecordBatch.CODEC_SNAPPY, codec.has_snappy),
    "lz4": (DefaultRecordBatch.CODEC_LZ4, codec.has_lz4),
    "zstd": (DefaultRecordBatch.CODEC_ZSTD, codec.has_zstd),
}
_UNSUPPORTED = ("transactional_id", "key_serializer", "value_serializer", "metrics_collector")


def read_options(url: object, given: dict[str, Any]) -> tuple[dict[str, Any], Format]:
    """The options of the client, if one is to be built, and those of the batches."""
    if isinstance(url, AIOKafkaProducer):
        options = dict(given)
        batch_format = _take_format(options)
        refuse_options(options)
        return {}, batch_format
    options = {"max_request_size": _RECORD_BYTES, **_url_options(url), **given}
    check_options(AIOKafkaProducer, options)
    if (
        options.get("acks", "all") not in ("all", -1, "-1")
        or not options.get("enable_idempotence", True)
        or any(map(options.get, _UNSUPPORTED))
    ):
        raise ConfigurationError(
            "KafkaBroker waits for all replicas and sends each record as it is. Leave out "
            f"acks, enable_idempotence, {', '.join(_UNSUPPORTED)}."
        )
    batch_format = _take_format(options)
    if "SSL" in options["security_protocol"]:
        options["ssl_context"] = options.get("ssl_context") or ssl.create_default_context()
    elif options.get("ssl_context"):
        # aiokafka would ignore it, and send the password and the records in plain text.
        raise ConfigurationError("ssl_context needs TLS. Begin the URL with kafka+ssl://.")
    of_client = inspect.signature(AIOKafkaClient).parameters
    return {name: value for name, value in options.items() if name in of_client}, batch_format


def _take_format(options: dict[str, Any]) -> Format:
    compression = str(options.pop("compression_type", None)).lower()
    if compression not in _CODECS:
        raise ConfigurationError(
            f"compression_type={compression!r:.40} is unknown. Use one of: {', '.join(_CODECS)}."
        )
    number, is_installed = _CODECS[compression]
    if not is_installed():
        raise ConfigurationError(f"compression_type needs aiokafka[{compression}]. Install it.")
    limit = options.pop("max_request_size", None)
    return Format(
        partitioner=options.pop("partitioner", default_partitioner),
        codec=number,
        max_batch_bytes=_size("max_batch_size", options.pop("max_batch_size", _BATCH_BYTES)),
        max_record_bytes=None if limit is None else _size("max_request_size", limit),
    )


def _size(name: str, value: object) -> int:
    return count(name, value, most=2**31 - 1)


def _url_options(url: object) -> dict[str, Any]:
    if isinstance(url, list | tuple):
        url = ",".join(map(str, url))
    if not isinstance(url, str):
        raise ConfigurationError("KafkaBroker needs a URL, a list of servers or a producer.")
    address, _, query = url.strip().partition("?")
    scheme, _, authority = address.partition("://") if "://" in address else ("kafka", "", address)
    login, _, hosts = authority.rpartition("@")
    addresses = [
        host if "://" in host else f"{scheme}://{host}" for host in map(str.strip, hosts.split(","))
    ]
    servers = [split_url(f"{one}?{query}", "kafka", "kafka+ssl") for one in addresses]
    protocol = "SSL" if servers[0].scheme == "kafka+ssl" else "PLAINTEXT"
    options: dict[str, Any] = {
        "bootstrap_servers": [server.netloc for server in servers],
        "security_protocol": f"SASL_{protocol}" if login else protocol,
    }
    if login:
        user, _, password = login.partition(":")
        options |= {"sasl_plain_username": unquote(user), "sasl_plain_password": unquote(password)}
    parameters = inspect.signature(AIOKafkaProducer).parameters
    for name, text in parse_qsl(query):
        default = parameters[name].default if name in parameters else None
        if isinstance(default, bool):
            options[name] = text.lower() in ("1", "true", "yes")
        elif isinstance(default, int):
            if not text.isdecimal():
                raise ConfigurationError(f"{name} in the Kafka URL is not a whole number.")
            options[name] = int(text)
        else:
            options[name] = (
                text.upper() if name in ("security_protocol", "sasl_mechanism") else text
            )
    return options
