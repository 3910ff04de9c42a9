"""Numbered messages between two processes of one host.

Each is one packet, so it arrives whole or not at all, whatever interrupts the sender or the receiver, and threads may
send at once. One that is too large for a packet travels as a file with no name.
"""

import array
import errno
import fcntl
import mmap
import os
import socket

_NUMBER_BYTES = 8
_PACKET_BYTES = 400_000  # Linux's default limit allows it; a step's logits of 150,000 tokens fit in 16 bits
_ROOM_FOR_A_FILE = socket.CMSG_SPACE(4)
_CLOSE_ON_EXEC = int(socket.MSG_CMSG_CLOEXEC)


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        self._socket.set_inheritable(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _PACKET_BYTES)
        self._buffer = memoryview(bytearray(_NUMBER_BYTES + _PACKET_BYTES))
        self.fileno, self.close = self._socket.fileno, self._socket.close

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        ends = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours, theirs = (cls(above_streams(end.detach())) for end in ends)
        return ours, theirs

    def send(self, number: int, data: bytes = b"") -> None:
        head = number.to_bytes(_NUMBER_BYTES, "little", signed=True)
        if len(data) <= _PACKET_BYTES:
            try:
                self._socket.sendmsg([head, data], (), socket.MSG_NOSIGNAL)
                return
            except OSError as error:
                if error.errno not in (errno.EMSGSIZE, errno.ENOBUFS):
                    raise
        with open(os.memfd_create("flashcomm-message"), "wb") as file:
            file.write(data)
            file.flush()
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [file.fileno()])
            self._socket.sendmsg([head], [rights], socket.MSG_NOSIGNAL)

    def receive(self) -> tuple[int, memoryview]:
        """The data is good until the next call. Raises `ConnectionError` once the other end is closed."""
        size, files, _, _ = self._socket.recvmsg_into([self._buffer], _ROOM_FOR_A_FILE, _CLOSE_ON_EXEC)
        if not size:
            raise ConnectionResetError
        number = int.from_bytes(self._buffer[:_NUMBER_BYTES], "little", signed=True)
        if not files:
            return number, self._buffer[_NUMBER_BYTES:size]
        with open(array.array("i", files[0][2])[0], "rb") as file:
            return number, memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))


def above_streams(descriptor: int) -> int:
    """Moves a descriptor, which may have taken the number of a closed standard stream."""
    try:
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
    finally:
        os.close(descriptor)
