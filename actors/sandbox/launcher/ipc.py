"""Emulates a private namespace of System V shared memory, semaphores and message queues."""

import errno
from contextlib import suppress

from .kernel import call_kernel, create_error
from .notification import Notification

# The first three letters of each name are the kind of object. The first argument is a key or an id.
IPC_CALLS = (
    *("shmget", "shmat", "shmctl"),
    *("semget", "semop", "semtimedop", "semctl"),
    *("msgget", "msgsnd", "msgrcv", "msgctl"),
)
_IPC_PRIVATE = 0
_IPC_RMID = 0
_IPC_CREAT = 0o1000
_IPC_EXCL = 0o2000


class IpcBroker:
    """Handles IPC_CALLS so that commands can address only the objects that they created."""

    def __init__(self) -> None:
        # By kind and id, the key that a command chose. For the kernel, every object is IPC_PRIVATE.
        self._keys: dict[tuple[str, int], int] = {}

    def handle_call(self, call: Notification) -> None:
        """Answer or continue `call`. Raise OSError if it addresses an object outside the sandbox."""
        kind = call.name[:3]
        operation = call.name[3:]
        identifier = call.get_int(0)
        if operation == "get":
            call.send_value(self._get_object(kind, call))
        elif (kind, identifier) not in self._keys:
            raise create_error(errno.EINVAL)
        elif operation == "ctl" and call.get_int(2 if kind == "sem" else 1) == _IPC_RMID:
            self._remove_object(kind, identifier)
            call.send_result()
        else:
            call.continue_call()  # The id is in a register, so it cannot change after the check.

    def remove_objects(self) -> None:
        """Remove every object that the commands created."""
        for kind, identifier in list(self._keys):
            with suppress(OSError):
                self._remove_object(kind, identifier)

    def _get_object(self, kind: str, call: Notification) -> int:
        """Return the id for the call's key, creating the object if its flags request that."""
        flags_index = 1 if kind == "msg" else 2
        key = call.get_int(0)
        flags = call.get_int(flags_index)
        if key != _IPC_PRIVATE:
            for (known_kind, identifier), known_key in self._keys.items():
                if (known_kind, known_key) == (kind, key):
                    if flags & _IPC_CREAT and flags & _IPC_EXCL:
                        raise create_error(errno.EEXIST)
                    return identifier
            if not flags & _IPC_CREAT:
                raise create_error(errno.ENOENT)
        identifier = call_kernel(call.name, _IPC_PRIVATE, *call.arguments[1 : flags_index + 1])
        self._keys[kind, identifier] = key
        return identifier

    def _remove_object(self, kind: str, identifier: int) -> None:
        del self._keys[kind, identifier]
        call_kernel(f"{kind}ctl", identifier, _IPC_RMID, _IPC_RMID)  # semctl takes its command third.
