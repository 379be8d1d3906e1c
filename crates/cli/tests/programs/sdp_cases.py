"""What programs expect of a stream socket, with both ends in one process.

usage: sdp_cases.py tcp|sdp

With "tcp" it opens plain TCP sockets, so Linux itself shows that each expectation is right, and
`--sdp` that it still holds. With "sdp" it opens AF_SDP.
"""

import ctypes
import errno
import fcntl
import os
import random
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time
import unittest

AF_SDP = 27
FAMILY = {"tcp": socket.AF_INET, "sdp": AF_SDP}[sys.argv.pop(1)]
LIMIT = 60
BULK = random.Random(1).randbytes(3 << 20)
libc = ctypes.CDLL(None, use_errno=True)


def drain(sock):
    return b"".join(iter(lambda: sock.recv(1 << 20), b""))


def shows(sock, events, limit=LIMIT):
    watcher = select.poll()
    watcher.register(sock, events)
    return sum(shown for _, shown in watcher.poll(limit * 1000))


class Cases(unittest.TestCase):
    def new(self, family=socket.AF_INET):
        # Python knows no addresses for AF_SDP, so it is told that the socket is an ordinary one.
        raw = socket.socket(family if FAMILY == socket.AF_INET else FAMILY)
        return self.enterContext(socket.socket(family, socket.SOCK_STREAM, 0, raw.detach()))

    def listener(self):
        sock = self.new()
        sock.bind(("127.0.0.1", 0))
        sock.listen()
        return sock

    def connect(self, address):
        sock = self.new()
        sock.connect(address)
        return sock

    def pair(self):
        with self.listener() as listener:
            client = self.connect(listener.getsockname())
            return client, self.enterContext(listener.accept()[0])

    def in_thread(self, work, *arguments):
        thread = threading.Thread(target=work, args=arguments)
        thread.start()
        self.addCleanup(thread.join)

    def in_child(self, work):
        child = os.fork()
        if child == 0:
            try:
                work()
                os._exit(0)
            finally:
                os._exit(1)
        self.addCleanup(lambda: self.assertEqual(os.waitpid(child, 0)[1], 0))

    def fails(self, number, call, *arguments):
        with self.assertRaises(OSError) as caught:
            call(*arguments)
        self.assertEqual(errno.errorcode[caught.exception.errno], errno.errorcode[number])

    def assert_echoes(self, sock):
        self.in_thread(lambda: (sock.sendall(BULK), sock.shutdown(socket.SHUT_WR)))
        self.assertTrue(drain(sock) == BULK)

    def test_addresses_and_options(self):
        client, server = self.pair()
        self.assertEqual(client.getsockname(), server.getpeername())
        self.assertEqual(client.getpeername(), server.getsockname())
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.assertEqual(client.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY), 1)
        self.assertEqual(server.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE), socket.SOCK_STREAM)
        self.assertEqual(self.listener().getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN), 1)
        self.fails(errno.ENOPROTOOPT, client.setsockopt, socket.IPPROTO_TCP, 9999, 1)

    def test_an_ipv6_listener_takes_ipv4(self):
        listener = self.new(socket.AF_INET6)
        listener.bind(("::", 0))
        listener.listen()
        client = self.connect(("127.0.0.1", listener.getsockname()[1]))
        server, peer = listener.accept()
        server.close()
        self.assertEqual(peer[:2], ("::ffff:127.0.0.1", client.getsockname()[1]))

    def test_misuse(self):
        idle, listener, (client, _) = self.new(), self.listener(), self.pair()
        self.fails(errno.ENOTCONN, idle.recv, 1)
        self.fails(errno.EPIPE, idle.send, b"x")
        self.fails(errno.ENOTCONN, idle.getpeername)
        self.fails(errno.ENOTCONN, idle.shutdown, socket.SHUT_WR)
        self.fails(errno.EINVAL, idle.accept)
        self.fails(errno.EADDRINUSE, idle.bind, listener.getsockname())
        self.fails(errno.EADDRNOTAVAIL, idle.bind, ("192.0.2.99", 0))
        self.fails(errno.EINVAL, listener.bind, ("127.0.0.1", 0))
        self.fails(errno.ENOTCONN, listener.recv, 1)
        self.fails(errno.EISCONN, client.connect, listener.getsockname())
        self.fails(errno.EINVAL, client.listen)
        self.fails(errno.EINVAL, client.shutdown, 7)
        self.fails(errno.ESOCKTNOSUPPORT, socket.socket, FAMILY, socket.SOCK_SEQPACKET + 2)
        self.assertEqual(libc.connect(idle.fileno(), b"\2\0\0\0", 4), -1)
        self.assertEqual(ctypes.get_errno(), errno.EINVAL)
        self.assertEqual(libc.write(client.fileno(), None, 1), -1)
        self.assertEqual(ctypes.get_errno(), errno.EFAULT)

    def test_a_refused_socket_can_try_again(self):
        server, client, polling = self.new(), self.new(), self.new()
        server.bind(("127.0.0.1", 0))
        self.fails(errno.ECONNREFUSED, client.connect, server.getsockname())
        polling.setblocking(False)
        self.assertEqual(polling.connect_ex(server.getsockname()), errno.EINPROGRESS)
        self.assertTrue(shows(polling, select.POLLOUT) & select.POLLERR)
        errors = [polling.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) for _ in range(2)]
        self.assertEqual(errors, [errno.ECONNREFUSED, 0])
        server.listen()
        client.connect(server.getsockname())

    def test_flags_and_vectors(self):
        client, server = self.pair()
        self.fails(errno.EAGAIN, server.recv, 1, socket.MSG_DONTWAIT)
        os.writev(client.fileno(), [b"ab", b"", b"cdef"])
        self.assertEqual(server.recv(3, socket.MSG_PEEK), b"abc")
        self.assertEqual(fcntl.ioctl(server, termios.FIONREAD, b"    "), struct.pack("i", 6))
        parts = [bytearray(1), bytearray(9)]
        self.assertEqual((os.readv(server.fileno(), parts), parts[1][:5]), (6, b"bcdef"))
        self.in_thread(client.sendall, BULK)
        self.assertTrue(server.recv(len(BULK), socket.MSG_WAITALL) == BULK)

    def test_sendfile(self):
        client, server = self.pair()
        file = self.enterContext(tempfile.TemporaryFile(buffering=0))
        file.write(BULK)
        self.in_thread(lambda: (client.sendfile(file, 5), client.close()))
        self.assertTrue(drain(server) == BULK[5:])

    def test_sendfile_stops_short_only_when_the_socket_is_full(self):
        client, _ = self.pair()
        file = self.enterContext(tempfile.TemporaryFile(buffering=0))
        file.write(BULK[:100_000])
        client.setblocking(False)
        watcher = self.enterContext(select.epoll())
        watcher.register(client, select.EPOLLOUT | select.EPOLLET)
        sent = 0
        while sent < 100_000:
            self.assertTrue(watcher.poll(LIMIT))
            sent += os.sendfile(client.fileno(), file.fileno(), sent, 100_000 - sent)

    def test_time_outs_and_signals(self):
        client, _ = self.pair()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 10000))
        self.fails(errno.EAGAIN, client.recv, 1)
        client, server = self.pair()
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        self.addCleanup(signal.setitimer, signal.ITIMER_REAL, 0)
        byte = ctypes.create_string_buffer(1)
        self.assertEqual((libc.read(client.fileno(), byte, 1), ctypes.get_errno()), (-1, errno.EINTR))
        signal.siginterrupt(signal.SIGALRM, False)
        self.in_thread(lambda: (time.sleep(0.05), server.send(b"!")))
        self.assertEqual(libc.read(client.fileno(), byte, 1), 1)

    def test_writing_after_shutdown_raises_sigpipe(self):
        client, _ = self.pair()
        client.shutdown(socket.SHUT_WR)
        raised = []
        before = signal.signal(signal.SIGPIPE, lambda number, _: raised.append(number))
        self.addCleanup(signal.signal, signal.SIGPIPE, before)
        self.fails(errno.EPIPE, client.send, b"x", socket.MSG_NOSIGNAL)
        self.fails(errno.EPIPE, client.send, b"x")
        self.assertEqual(raised, [signal.SIGPIPE])

    def test_lingering_for_no_time_resets(self):
        client, server = self.pair()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client.close()
        self.fails(errno.ECONNRESET, server.recv, 1)

    def test_a_child_can_reset(self):
        client, server = self.pair()

        def reset():
            server.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            server.close()

        self.in_child(reset)
        server.close()
        self.fails(errno.ECONNRESET, client.recv, 1)

    def test_edges_reach_a_set_that_was_joined_before_connecting(self):
        watcher, listener, client = self.enterContext(select.epoll()), self.new(), self.new()
        for sock in listener, client:
            sock.setblocking(False)
            watcher.register(sock, select.EPOLLIN | select.EPOLLOUT | select.EPOLLET)
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        self.assertIn(client.connect_ex(listener.getsockname()), (0, errno.EINPROGRESS))
        server, sent, got = None, 0, bytearray()
        while len(got) < len(BULK):
            events = watcher.poll(LIMIT)
            self.assertTrue(events)
            for number, _ in events:
                try:
                    while number == listener.fileno():
                        server = self.enterContext(listener.accept()[0])
                        server.setblocking(False)
                        watcher.register(server, select.EPOLLIN | select.EPOLLET)
                    while number == client.fileno() and sent < len(BULK):
                        sent += client.send(memoryview(BULK)[sent:])
                    while server and number == server.fileno():
                        got += server.recv(50000)
                except BlockingIOError:
                    pass
        self.assertTrue(got == BULK)

    def test_select_after_a_blocking_read(self):
        client, server = self.pair()
        self.in_thread(lambda: [server.send(server.recv(1)) for _ in range(200)])
        for turn in range(200):
            client.send(bytes([turn]))
            if turn % 10 == 9:
                self.assertEqual(select.select([client], [], [], LIMIT)[0], [client])
            self.assertEqual(client.recv(1), bytes([turn]))
        self.assertEqual(shows(client, select.POLLIN, 0), 0)

    def test_the_last_duplicate_closes(self):
        client, server = self.pair()
        twin = client.dup()
        client.close()
        twin.send(b"still")
        twin.close()
        self.assertEqual(drain(server), b"still")

    def test_a_number_that_was_closed_unseen_is_an_ordinary_one(self):
        client, server = self.pair()
        reader, writer = os.pipe()
        number = client.detach()
        os.closerange(number, number + 1)
        self.assertEqual(fcntl.fcntl(writer, fcntl.F_DUPFD, number), number)
        os.write(number, b"pipe")
        self.assertEqual((os.read(reader, 9), drain(server)), (b"pipe", b""))

    def test_a_child_serves_what_its_parent_accepted(self):
        listener = self.listener()
        client = self.connect(listener.getsockname())
        server, peer = listener.accept()

        def serve():
            client.close()
            self.assertEqual(server.getpeername(), peer)
            server.sendall(drain(server))

        self.in_child(serve)
        server.close()
        self.assert_echoes(client)

    def test_a_child_accepts(self):
        listener = self.listener()
        address = listener.getsockname()

        def serve():
            server, peer = listener.accept()
            with server:
                server.sendall(repr(peer).encode())

        self.in_child(serve)
        listener.close()
        client = self.connect(address)
        self.assertEqual(drain(client).decode(), repr(client.getsockname()))

    def test_another_program_gets_the_socket_as_its_standard_streams(self):
        client, server = self.pair()
        self.enterContext(subprocess.Popen(["cat"], stdin=server, stdout=server))
        server.close()
        self.assert_echoes(client)

    def test_another_program_gets_the_socket_by_its_number(self):
        client, server = self.pair()
        code = f"import os; os.write({server.fileno()}, b'passed')"
        self.enterContext(subprocess.Popen([sys.executable, "-c", code], pass_fds=[server.fileno()]))
        server.close()
        self.assertEqual(drain(client), b"passed")


unittest.main()
