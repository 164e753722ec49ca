"""The sender of a socket waits for its receipt, which macOS requires."""

import os
import socket

import anyio
import pytest

from shipfold.actors.sandbox.control_channel import RECEIPT_TIMEOUT_SECONDS, ControlChannel


@pytest.mark.parametrize("event", ["acknowledgement", "supervisor exit", "channel close"])
async def test_send_waits_for_receipt_or_closure(event):
    client_socket, supervisor_socket = socket.socketpair()
    channel = ControlChannel(client_socket)
    returned = anyio.Event()

    async def send_socket():
        with socket.socket() as remote_socket:
            await channel.send_socket(b"s", remote_socket)
        returned.set()

    with client_socket, supervisor_socket, anyio.fail_after(RECEIPT_TIMEOUT_SECONDS - 1):
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(send_socket)
            await anyio.wait_all_tasks_blocked()
            request, (descriptor,), _, _ = socket.recv_fds(supervisor_socket, 1, 1)
            os.close(descriptor)
            assert request == b"s" and not returned.is_set()
            if event == "acknowledgement":
                supervisor_socket.send(b".")
            elif event == "supervisor exit":
                supervisor_socket.close()
            else:
                channel.close()
    assert returned.is_set()


async def test_send_does_not_wait_for_a_later_request():
    client_socket, supervisor_socket = socket.socketpair()
    channel = ControlChannel(client_socket)

    async def send_later_request():
        await channel.send_socket(b"2", remote_socket)
        pytest.fail("the second request was not acknowledged")

    async def acknowledge_first_request():
        await anyio.wait_all_tasks_blocked()
        supervisor_socket.send(b".")

    with client_socket, supervisor_socket, socket.socket() as remote_socket:
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(send_later_request)
            task_group.start_soon(acknowledge_first_request)
            with anyio.fail_after(RECEIPT_TIMEOUT_SECONDS - 1):
                await channel.send_socket(b"1", remote_socket)
            task_group.cancel_scope.cancel()
