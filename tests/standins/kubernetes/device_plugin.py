"""Offers the kubelet COUNT pretend GPUs as `nvidia.com/gpu`: device_plugin.py COUNT.

The protocol's few messages hold only strings and other messages, so they are encoded here and
need no generated code. `cluster` runs this on the node, with a Python of its own that has grpcio.
"""

import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import grpc

SOCKETS = "unix:///var/lib/kubelet/device-plugins/"
# The same UUIDs as `gpu_uuid` in tests/standins/nvml.py gives.
GPUS = [
    f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'gpu {index}')}".encode()
    for index in range(int(sys.argv[1]))
]


def field(number, data):
    """One length-delimited protobuf field, of less than 16 KiB."""
    size = len(data)
    length = [size] if size < 128 else [size & 127 | 128, size >> 7]
    return bytes([number << 3 | 2, *length]) + data


def list_and_watch(request, context):
    yield b"".join(field(1, field(1, gpu) + field(2, b"Healthy")) for gpu in GPUS)
    threading.Event().wait()


def allocate(request, context):
    """Answers for one container, since the kubelet asks for one at a time."""
    granted = b",".join(gpu for gpu in GPUS if gpu in request)
    return field(1, field(1, field(1, b"NVIDIA_VISIBLE_DEVICES") + field(2, granted)))


methods = {
    "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
    "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
    "Allocate": grpc.unary_unary_rpc_method_handler(allocate),
}
service = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)
server = grpc.server(ThreadPoolExecutor(8), [service])
server.add_insecure_port(SOCKETS + "gpus.sock")
server.start()
kubelet = grpc.insecure_channel(SOCKETS + "kubelet.sock")
registration = field(1, b"v1beta1") + field(2, b"gpus.sock") + field(3, b"nvidia.com/gpu")
kubelet.unary_unary("/v1beta1.Registration/Register")(registration, wait_for_ready=True)
server.wait_for_termination()
