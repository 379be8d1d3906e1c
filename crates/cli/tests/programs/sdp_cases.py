"""What programs expect of a stream socket, with both ends in one process.

usage: sdp_cases.py tcp|sdp
"""

import ctypes
import errno
import fcntl
import os
import select
import selectors
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import termios
import time

from sdp_fixture import (
    AF_SDP,
    BULK,
    FAMILY,
    LIMIT,
    SYS_CLOSE,
    SYS_WRITE,
    Fixture,
    drain,
    is_on_tcp,
    libc,
    main,
    shows,
)

SIOCATMARK = 0x8905


def reset(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


class Cases(Fixture):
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

    def test_each_family_has_a_listener_of_its_own(self):
        v6, v4 = self.new(socket.AF_INET6), self.new()
        v6.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        v6.bind(("::", 0))
        port = v6.getsockname()[1]
        v4.bind(("0.0.0.0", port))
        for listener, host in (v6, "::1"), (v4, "127.0.0.1"):
            listener.listen()
            client = self.new(listener.family)
            client.connect((host, port))
            self.assertEqual(self.enterContext(listener.accept()[0]).getsockname()[0], host)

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
        reset(client)
        self.fails(errno.ECONNRESET, server.recv, 1)

    def test_a_child_can_reset(self):
        client, server = self.pair()
        self.in_child(lambda: reset(server))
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

    def test_event_loops_carry_many_streams(self):
        for kind in selectors.SelectSelector, selectors.PollSelector, selectors.EpollSelector:
            with self.subTest(kind), kind() as loop:
                unsent, received = {}, {}
                for number in range(6):
                    client, server = self.pair()
                    unsent[client], received[server] = memoryview(BULK)[number::6].tobytes(), b""
                    ends = (client, selectors.EVENT_WRITE), (server, selectors.EVENT_READ)
                    for sock, event in ends:
                        sock.setblocking(False)
                        loop.register(sock, event, 100 << 2 * number)
                while loop.get_map():
                    ready = loop.select(LIMIT)
                    self.assertTrue(ready)
                    for (sock, _, _, size), _ in ready:
                        if sock in unsent:
                            unsent[sock] = unsent[sock][sock.send(unsent[sock][: 10 * size]) :]
                            if not unsent[sock]:
                                loop.unregister(sock)
                                sock.shutdown(socket.SHUT_WR)
                        elif data := sock.recv(3 * size):
                            received[sock] += data
                        else:
                            loop.unregister(sock)
                self.assertTrue(list(received.values()) == [BULK[number::6] for number in range(6)])

    def busy_pair(self):
        """Its ends have just been polled and used, again and again."""
        client, server = self.pair()
        for _ in range(50):
            for sender, receiver in (client, server), (server, client):
                sender.send(b"?", socket.MSG_DONTWAIT)
                self.assertEqual(shows(receiver, select.POLLIN), select.POLLIN)
                self.assertEqual(receiver.recv(9, socket.MSG_DONTWAIT), b"?")
        return client, server

    def test_a_busy_stream_shows_only_what_is_true(self):
        client, server = self.busy_pair()
        self.assertEqual([shows(client, select.POLLIN, limit) for limit in (0, 0.01)], [0, 0])
        reset(server)
        self.assertTrue(shows(client, select.POLLIN) & select.POLLERR)

    def test_a_busy_stream_wakes_an_outer_epoll_set(self):
        client, server = self.busy_pair()
        with select.epoll() as inner, select.epoll() as outer:
            inner.register(server, select.EPOLLIN | select.EPOLLET)
            outer.register(inner, select.EPOLLIN)
            for _ in range(20):
                client.send(b"!", socket.MSG_DONTWAIT)
                self.assertTrue(outer.poll(LIMIT) and inner.poll(0))
                self.assertEqual(server.recv(9, socket.MSG_DONTWAIT), b"!")

    def test_a_signal_ends_a_wait_for_a_busy_stream(self):
        client, _ = self.busy_pair()
        before = signal.signal(signal.SIGALRM, lambda *_: None)
        self.addCleanup(signal.signal, signal.SIGALRM, before)
        signal.setitimer(signal.ITIMER_REAL, 0.00002, 0.01)
        self.addCleanup(signal.setitimer, signal.ITIMER_REAL, 0)
        entry = ctypes.create_string_buffer(struct.pack("ihh", client.fileno(), select.POLLIN, 0))
        self.assertEqual((libc.poll(entry, 1, -1), ctypes.get_errno()), (-1, errno.EINTR))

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

    def test_the_end_and_a_reset_show_before_the_data_is_read(self):
        for end, event in (socket.socket.close, select.POLLRDHUP), (reset, select.POLLERR):
            client, server = self.pair()
            client.send(b"unread")
            shows(server, select.POLLIN)
            end(client)
            self.assertTrue(shows(server, event) & event)
            self.assertEqual(server.recv(2), b"un")
            # Now the descriptor must carry the rest.
            head = subprocess.run(["head", "-c4"], stdin=server, capture_output=True, check=True)
            self.assertEqual(head.stdout, b"read")

    def test_a_reset_is_reported_to_one_write(self):
        client, server = self.pair()
        reset(server)
        shows(client, select.POLLERR)
        self.fails(errno.ECONNRESET, client.send, b"x")
        self.fails(errno.EPIPE, client.send, b"x")

    def test_peeking_waits_for_all(self):
        client, server = self.pair()
        self.in_thread(lambda: ([client.send(b"x") for _ in range(500)], client.send(b"!")))
        for _ in range(2):
            self.assertEqual(server.recv(501, socket.MSG_PEEK | socket.MSG_WAITALL)[-2:], b"x!")
        client.close()
        self.assertEqual(len(server.recv(999, socket.MSG_PEEK | socket.MSG_WAITALL)), 501)

    def test_a_low_water_mark_holds_back_less(self):
        client, server = self.pair()
        server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 100)
        client.send(b"x")
        self.assertEqual(server.recv(1, socket.MSG_PEEK), b"x")
        self.assertEqual(shows(server, select.POLLIN, 0), 0)
        self.in_thread(lambda: [client.send(b"x") for _ in range(99)])
        shows(server, select.POLLIN)
        self.assertEqual(len(server.recv(999)), 100)

    def test_truncating_discards_and_addresses_are_ignored(self):
        for is_shared in False, True:
            client, server = self.pair()
            if is_shared:
                self.in_child(lambda: None)
            client.sendto(BULK[:40_004], ("127.0.0.1", 1))
            flags = socket.MSG_TRUNC | socket.MSG_WAITALL
            self.assertEqual(libc.recv(server.fileno(), None, 40_000, flags), 40_000)
            self.assertEqual(server.recvfrom(4, socket.MSG_WAITALL), (BULK[40_000:40_004], None))

    def test_urgent_data_is_out_of_band(self):
        client, server = self.pair()
        self.fails(errno.EINVAL, server.recv, 1, socket.MSG_OOB)
        client.send(b"ab")
        client.send(b"c!", socket.MSG_OOB)
        client.send(b"de")
        client.close()
        self.assertTrue(shows(server, select.POLLPRI) & select.POLLPRI)
        self.assertEqual(server.recv(1, socket.MSG_OOB), b"!")
        self.assertEqual(server.recv(3, socket.MSG_WAITALL), b"abc")
        self.assertEqual(fcntl.ioctl(server, SIOCATMARK, b"    "), struct.pack("i", 1))
        self.assertEqual(drain(server), b"de")

    def test_options_pass_from_the_listener_and_to_a_child(self):
        listener, nodelay = self.new(), (socket.IPPROTO_TCP, socket.TCP_NODELAY)
        listener.setsockopt(*nodelay, 1)
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client = self.connect(listener.getsockname())
        with listener.accept()[0] as server:
            self.assertEqual(server.getsockopt(*nodelay), 1)
        self.fails(errno.ECONNRESET, client.recv, 1)
        client.setsockopt(*nodelay, 1)
        self.in_child(lambda: self.assertEqual(client.getsockopt(*nodelay), 1))

    def test_a_duplicate_from_before_connecting_is_connected_too(self):
        listener, client = self.listener(), self.new()
        with client.dup() as twin:
            client.connect(listener.getsockname())
            twin.send(b"twin")
        client.close()
        self.assertEqual(drain(self.enterContext(listener.accept()[0])), b"twin")

    def test_a_child_connects_what_its_parent_made(self):
        listener, client = self.listener(), self.new()
        self.in_child(lambda: (client.connect(listener.getsockname()), client.send(b"child")))
        client.close()
        self.assertEqual(drain(self.enterContext(listener.accept()[0])), b"child")

    def test_listeners_share_a_port(self):
        if FAMILY == AF_SDP:
            return  # One listener has an SDP port.
        listeners, address = [self.new(), self.new()], ("127.0.0.1", 0)
        for listener in listeners:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            listener.bind(address)
            listener.listen()
            address = listener.getsockname()
        self.assertTrue(all(is_on_tcp(self.connect(address)) for _ in range(40)))
        self.assertTrue(all(shows(listener, select.POLLIN) for listener in listeners))

    def test_formatted_output_keeps_its_place(self):
        client, server = self.pair()
        client.send(b"<")
        libc.dprintf(client.fileno(), b"%d %d %d %d %d %.1f", 1, 2, 3, 4, 5, ctypes.c_double(6.5))
        client.send(b">")
        client.close()
        self.assertEqual(drain(server), b"<1 2 3 4 5 6.5>")

    def test_system_calls_by_number(self):
        for last_write in os.write, lambda fd, data: libc.syscall(SYS_WRITE, fd, data, len(data)):
            client, server = self.pair()
            client.send(b"first, ")
            last_write(client.fileno(), b"last")
            libc.syscall(SYS_CLOSE, client.detach())
            self.assertEqual(drain(server), b"first, last")

    def test_the_number_of_a_listener_that_was_closed_unseen_is_an_ordinary_one(self):
        listener, counter = self.listener(), os.eventfd(7)
        address, number = listener.getsockname(), listener.detach()
        libc.syscall(SYS_CLOSE, number)
        self.assertEqual(fcntl.fcntl(counter, fcntl.F_DUPFD, number), number)
        self.assertEqual(os.read(number, 8), struct.pack("Q", 7))
        self.addCleanup(lambda: [os.close(fd) for fd in (number, counter)])
        if FAMILY != AF_SDP:
            self.new().bind(address)


main()
