"""What becomes of a socket when its process ends, runs another program or runs short of descriptors.

usage: sdp_processes.py tcp|sdp

The functions before the cases run in processes of their own.
"""

import ctypes
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import time

from sdp_fixture import (
    BULK,
    IS_SDP,
    LIMIT,
    SYS_CLOSE,
    Fixture,
    drain,
    is_on_tcp,
    libc,
    main,
    new,
    shows,
)

# More than the receiver's buffers hold, and less than both sides' do.
UNREAD = BULK[:1_200_000]
MANY = 500


def command(role, *arguments):
    return [sys.executable, __file__, sys.argv[1], "--role", role.__name__, *map(str, arguments)]


def become(role, *arguments):
    os.execv(sys.executable, command(role, *arguments))


def connected(port):
    sock = new()
    sock.connect(("127.0.0.1", int(port)))
    assert is_on_tcp(sock) != IS_SDP
    return sock


def listening():
    sock = new()
    sock.bind(("127.0.0.1", 0))
    sock.listen(MANY)
    print(sock.getsockname()[1], flush=True)
    return sock


def echo(sock):
    while data := sock.recv(1 << 16):
        sock.sendall(data)


def adopted(number):
    sock = socket.socket(socket.AF_INET, socket.SOCK_STREAM, 0, int(number))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def write_and_end(port, closing, ending):
    sock = connected(port)
    if closing == "relayed":
        libc.fdopen(sock.fileno(), b"w")
    for at in range(0, len(UNREAD), 1 << 16):
        sock.sendall(UNREAD[at : at + (1 << 16)])
    if closing == "open":
        sock.detach()
    sock.close()
    {
        "exit": sys.exit,
        "_exit": lambda: os._exit(0),
        "exec": lambda: libc.execlp(b"true", b"true", None),
        "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    }[ending]()


def echo_as_daemon(port, way):
    sock = connected(port)
    shows(sock, select.POLLIN)
    if way == "daemon":
        libc.daemon(1, 1)
    elif os.fork():
        {"exit": sys.exit, "_exit": os._exit}[way](0)
    sys.stdin.read()
    echo(sock)


def echo_after_exec(port, number):
    sock = connected(port)
    try:
        os.execv("/nonexistent", ["nothing"])
    except FileNotFoundError:
        os.dup2(sock.detach(), int(number))
        os.closerange(3, int(number))
        os.closerange(int(number) + 1, 1024)
        become(echo_inherited, number, port)


def echo_inherited(number, port):
    sock = adopted(number)
    assert sock.getpeername() == ("127.0.0.1", int(port))
    echo(sock)


def echo_among_other_files(port):
    sock = connected(port)
    kept, copies = sock.fileno(), range(3, 64)
    for number in copies:
        if number != kept:
            libc.close(number)
    sock.sendall(sock.recv(1))
    for number in copies:
        if number != kept:
            os.dup2(1, number)
    echo(sock)
    sock.close()
    assert all(os.path.sameopenfile(1, number) for number in copies if number != kept)


def echo_what_is_passed(channel):
    [number] = socket.recv_fds(socket.socket(fileno=int(channel)), 1, 1)[1]
    sock = adopted(number)
    if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
        serve_twice(sock.detach())
    else:
        echo(sock)


def name_what_is_passed(channel):
    channel = socket.socket(fileno=int(channel))
    for number in iter(lambda: socket.recv_fds(channel, 1, 1)[1], []):
        sock = socket.socket(socket.AF_INET, socket.SOCK_STREAM, 0, number[0])
        sock.sendall(repr(sock.getpeername()).encode())
        libc.syscall(SYS_CLOSE, sock.detach())


def serve_twice(number):
    listener = adopted(number)
    for _ in range(2):
        sock, peer = listener.accept()
        with sock:
            sock.sendall(repr(peer).encode() + drain(sock))


def serve_after(way):
    listener = listening()
    shows(listener, select.POLLIN)
    if way == "exec":
        listener.set_inheritable(True)
        become(serve_twice, listener.fileno())
    if way == "spawn":
        subprocess.Popen(command(serve_twice, listener.fileno()), pass_fds=[listener.fileno()])
    elif os.fork() == 0:
        sys.stdin.read()
        serve_twice(listener.detach())


def leave_with_both_ends():
    listener = listening()
    client = connected(listener.getsockname()[1])
    server = listener.accept()[0]
    client.sendall(BULK[:1000])
    if os.fork() == 0:
        sys.stdin.read()
        client.sendall(BULK[1000:2000])
        client.close()
        sys.stdout.buffer.write(drain(server))


def hold_many(port):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    if port == "0":
        listener = listening()
        socks = [listener.accept()[0] for _ in range(MANY)]
    else:
        socks = [new() for _ in range(MANY)]
        for sock in socks:
            sock.connect(("127.0.0.1", int(port)))
    assert is_on_tcp(socks[-1]) != IS_SDP
    for number, sock in enumerate(socks):
        sock.sendall(b"%3d" % number)
    for sock in socks:
        assert shows(sock, select.POLLIN) and len(sock.recv(3, socket.MSG_WAITALL)) == 3
        assert not shows(sock, select.POLLIN, 0) or sock.recv(1) == b""


def release_everything(port):
    def held():
        return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]

    before = held()
    for _ in range(3):
        with new() as listener, connected(port) as sock:
            listener.listen()
            sock.sendall(b"x")
        assert held() == before, (held(), before)
    sock = connected(port)
    libc.fdopen.restype = ctypes.c_void_p
    libc.fclose(ctypes.c_void_p(libc.fdopen(sock.detach(), b"w")))
    deadline = time.monotonic() + LIMIT
    while held() != before:
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Cases(Fixture):
    def start(self, role, *arguments, **more):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        child = self.enterContext(subprocess.Popen(command(role, *arguments), **pipes, **more))
        self.addCleanup(child.kill)
        return child

    def served(self, role, *arguments):
        with self.listener() as listener:
            child = self.start(role, listener.getsockname()[1], *arguments)
            return child, self.enterContext(listener.accept()[0])

    def ask(self, address):
        client = self.connect(address)
        client.sendall(b"?")
        client.shutdown(socket.SHUT_WR)
        return lambda: self.assertEqual(drain(client), repr(client.getsockname()).encode() + b"?")

    def pass_on(self, sock):
        ours, theirs = map(self.enterContext, socket.socketpair())
        child = self.start(echo_what_is_passed, theirs.fileno(), pass_fds=[theirs.fileno()])
        socket.send_fds(ours, [b"x"], [sock.fileno()])
        sock.close()
        return child

    def test_a_writer_ends_before_anything_is_read(self):
        endings = {"closed": "exit _exit exec kill", "open": "_exit exec", "relayed": "_exit"}
        for closing, ending in ((key, it) for key, all in endings.items() for it in all.split()):
            with self.subTest(closing=closing, ending=ending):
                child, server = self.served(write_and_end, closing, ending)
                # Linux's buffers may hold less, and then the writer waits for the reader.
                if IS_SDP:
                    self.assertEqual(child.wait(LIMIT), -9 if ending == "kill" else 0)
                self.assertTrue(drain(server) == UNREAD)

    def test_a_daemon_keeps_its_stream(self):
        for way in "exit", "_exit", "daemon":
            with self.subTest(way):
                child, server = self.served(echo_as_daemon, way)
                server.sendall(b"early")
                self.assertEqual(child.wait(LIMIT), 0)
                child.stdin.close()
                self.assertEqual(server.recv(5, socket.MSG_WAITALL), b"early")
                self.assert_echoes(server)

    def test_a_daemon_keeps_both_ends(self):
        child = self.start(leave_with_both_ends)
        child.stdout.readline()
        self.assertEqual(child.wait(LIMIT), 0)
        child.stdin.close()
        self.assertTrue(child.stdout.read() == BULK[:2000])

    def test_a_stream_survives_exec_in_mid_flow(self):
        child, server = self.served(echo_after_exec, 9)
        self.assert_echoes(server)
        self.assertEqual(child.wait(LIMIT), 0)

    def test_the_program_may_use_every_other_number(self):
        child, server = self.served(echo_among_other_files)
        self.assert_echoes(server)
        self.assertEqual((child.wait(LIMIT), child.stdout.read()), (0, b""))

    def test_a_stream_is_passed_as_a_right(self):
        client, server = self.pair()
        self.pass_on(server)
        self.assert_echoes(client)

    def test_a_passed_stream_is_known_at_a_number_that_was_closed_unseen(self):
        ours, theirs = map(self.enterContext, socket.socketpair())
        self.start(name_what_is_passed, theirs.fileno(), pass_fds=[theirs.fileno()])
        for _ in range(2):
            client, server = self.pair()
            socket.send_fds(ours, [b"x"], [server.fileno()])
            server.close()
            self.assertEqual(drain(client).decode(), repr(client.getsockname()))

    def test_a_listener_is_passed_as_a_right(self):
        listener = self.listener()
        address = listener.getsockname()
        waiting = self.ask(address)
        self.pass_on(listener)
        waiting()
        self.ask(address)()

    def test_a_listener_outlives_its_program(self):
        for way in "exec", "spawn", "fork":
            with self.subTest(way):
                child = self.start(serve_after, way)
                address = ("127.0.0.1", int(child.stdout.readline()))
                waiting = self.ask(address)
                if way != "exec":
                    self.assertEqual(child.wait(LIMIT), 0)
                child.stdin.close()
                waiting()
                self.ask(address)()

    def test_each_side_holds_many_connections(self):
        server = self.start(hold_many, 0)
        client = self.start(hold_many, int(server.stdout.readline()))
        self.assertEqual([client.wait(LIMIT), server.wait(LIMIT)], [0, 0])

    def test_nothing_is_held_after_the_last_close(self):
        child = self.start(release_everything, self.listener().getsockname()[1])
        self.assertEqual(child.wait(2 * LIMIT), 0)


if sys.argv[2:3] == ["--role"]:
    globals()[sys.argv[3]](*sys.argv[4:])
else:
    main()
