"""The process behind `KafkaMock` and `MotoServer`: a command a line in, the port a line out."""

import ctypes
import logging
import os
import sys

_KAFKA_BROKERS = 3
_PRODUCE_REQUEST = 0


class Kafka:
    """confluent-kafka does not wrap the mock cluster's controls, so they are called in C."""

    def __init__(self, _port: int) -> None:
        from confluent_kafka import cimpl

        self._c = c = ctypes.CDLL(cimpl.__file__)
        c.rd_kafka_new.restype = c.rd_kafka_mock_cluster_new.restype = ctypes.c_void_p
        c.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
        handle = ctypes.c_void_p(c.rd_kafka_new(0, None, None, ctypes.c_size_t(0)))
        self._cluster = ctypes.c_void_p(c.rd_kafka_mock_cluster_new(handle, _KAFKA_BROKERS))
        addresses = c.rd_kafka_mock_cluster_bootstraps(self._cluster).split(b",")
        self._ports = [int(address.rpartition(b":")[2]) for address in addresses]
        self.port = self._ports[0]

    def port_of(self, broker: str) -> int:
        return self._ports[int(broker) - 1]

    def advertise(self, broker: str, port: str) -> None:
        self._c.rd_kafka_mock_broker_set_host_port(
            self._cluster, int(broker), b"127.0.0.1", int(port)
        )

    def up(self) -> None:
        for broker in range(1, _KAFKA_BROKERS + 1):
            self._c.rd_kafka_mock_broker_set_up(self._cluster, broker)

    def down(self) -> None:
        for broker in range(1, _KAFKA_BROKERS + 1):
            self._c.rd_kafka_mock_broker_set_down(self._cluster, broker)

    def create_topic(self, topic: str, partitions: str) -> None:
        self._c.rd_kafka_mock_topic_create(
            self._cluster, topic.encode(), int(partitions), _KAFKA_BROKERS
        )

    def delete_topic(self, topic: str) -> None:
        self._c.rd_kafka_mock_topic_delete(self._cluster, topic.encode())

    def set_topic_error(self, topic: str, code: str) -> None:
        self._c.rd_kafka_mock_topic_set_error(self._cluster, topic.encode(), int(code))

    def refuse_next_produce(self, topic: str, code: str) -> None:
        self._c.rd_kafka_mock_partition_push_request_errors(
            self._cluster, topic.encode(), 0, _PRODUCE_REQUEST, ctypes.c_size_t(1), int(code)
        )

    def set_leader(self, topic: str, partition: str, broker: str) -> None:
        self._c.rd_kafka_mock_partition_set_leader(
            self._cluster, topic.encode(), int(partition), int(broker)
        )

    def stop_broker(self, broker: str) -> None:
        self._c.rd_kafka_mock_broker_set_down(self._cluster, int(broker))

    def delay_broker(self, broker: str, milliseconds: str) -> None:
        self._c.rd_kafka_mock_broker_set_rtt(self._cluster, int(broker), int(milliseconds))


class Moto:
    def __init__(self, port: int) -> None:
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.port = port
        self._server = None

    def up(self) -> None:
        from moto.server import ThreadedMotoServer

        if self._server is None:
            self._server = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
            self._server.start()

    def down(self) -> None:
        if self._server is not None:
            self._server.stop()
            self._server = None


if __name__ == "__main__":
    mock = {"kafka": Kafka, "moto": Moto}[sys.argv[1]](int(sys.argv[2]))
    for line in sys.stdin:
        command, *arguments = line.split()
        print(getattr(mock, command)(*arguments) or mock.port, flush=True)
    os._exit(0)
