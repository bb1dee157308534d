"""Starts Python commands as forks of a server that has done their imports already.

A fork takes on its command's arguments, environment, folder, descriptors, session and signal state,
and runs its exit handlers. It is a true child of the caller, because the server forks twice and the
caller is Linux's subreaper at the moment when the middle process exits. It differs from a new
interpreter in its line in ``ps``, its hash seed and the modules that it finds loaded.

This file is also the server's script, so it imports only the standard library.
"""

import _posixsubprocess
import atexit
import builtins
import ctypes
import fcntl
import gc
import importlib
import io
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from importlib.machinery import SourceFileLoader
from types import ModuleType, SimpleNamespace

_PR_SET_CHILD_SUBREAPER = 36
_MOST_BYTES, _MOST_DESCRIPTORS = 2**18, 200
_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
#: Variables that are read at the start or on import. A command that changes one is not forked.
_FIXED = ("PYTHON", "LANG", "LC_", "OMP_", "FSSPEC_")
_ADJUSTABLE = ("PYTHONPATH", "PYTHONSAFEPATH", "PYTHONUNBUFFERED")
_real_fork_exec = _posixsubprocess.fork_exec
#: What the server's imports put in the environment, as they would have in each child's.
_set_by_imports = {}


class Server:
    """The caller's end. A server works only for its ancestor, and exits when this end is closed."""

    def __init__(self, connection):
        self._connection, self._lock = connection, threading.Lock()
        os.register_at_fork(after_in_child=connection.close)
        assert connection.recv(1), "a fork server failed in its imports"

    @classmethod
    def new(cls, environment):
        ours, theirs = _socket_pair()
        with theirs:
            arguments = [sys.executable, "-P", __file__, str(theirs.fileno())]
            theirs.set_inheritable(True)
            quiet = [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in (0, 1)]
            os.posix_spawn(sys.executable, arguments, environment, file_actions=quiet)
        return cls(ours)

    def importing(self, modules, variables):
        """Another server, which sets these variables and then imports these modules too."""
        ours, theirs = _socket_pair()
        with theirs:
            message = pickle.dumps((list(modules), variables))
            socket.send_fds(self._connection, [message], [theirs.fileno()])
        return Server(ours)

    def start(self, command):
        """Returns the child's id."""
        prctl = ctypes.CDLL(None).prctl
        with self._lock:
            prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            try:
                message = pickle.dumps(command)
                socket.send_fds(self._connection, [message], list(command.descriptors.values()))
                child = int(self._connection.recv(32))
                self._connection.recv(1)  # the middle process has exited
                return child
            finally:
                prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _socket_pair():
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def intercept(choose):
    """From now on, ``choose(command)`` gives the server for each Python command of this process.

    None means a new interpreter. ``choose`` may set ``command.launcher``, which gives the child a
    server of its own for the commands that it starts in turn. Both ``subprocess`` and
    ``multiprocessing`` start their programs through the function that this replaces.
    """
    owner, fixed = os.getpid(), _fixed(os.environ)

    def fork_exec(*arguments):
        command = _command(*arguments) if os.getpid() == owner else None
        if command and _fixed(command.environment) == fixed and (server := choose(command)):
            return server.start(command)
        return _real_fork_exec(*arguments)

    _posixsubprocess.fork_exec = subprocess._fork_exec = fork_exec
    subprocess._USE_POSIX_SPAWN = False


def _fixed(environment):
    names = (name for name in environment if name.startswith(_FIXED) and name not in _ADJUSTABLE)
    return {name: environment[name] for name in names}


def _search_path(environment):
    return [os.path.abspath(each) for each in environment.get("PYTHONPATH", "").split(":") if each]


def _command(words, programs, close_fds, kept, folder, variables, *more):
    """The meaning of ``fork_exec``'s arguments, or None if a fork could not honour them."""
    stdin, _, _, stdout, _, stderr, _, started, _, session, group = more[:11]
    gid, groups, uid, umask, before_exec = more[11:16]
    if not close_fds or (gid, groups, uid, umask, before_exec) != (None, None, None, -1, None):
        return None
    program = os.fsdecode(next(filter(os.path.isfile, programs), ""))
    words, flags = [os.fsdecode(word) for word in words[1:]], []
    if os.path.dirname(program) != os.path.dirname(sys.executable):
        return None
    with open(program, "rb") as file:
        if file.read(2) == b"#!":  # a console script
            words.insert(0, program)
    while words and words[0] in ("-u", "-P", "-B"):
        flags.append(words.pop(0))
    if not words or (words[0].startswith("-") and words[0] not in ("-m", "-c")):
        return None
    environment = dict(os.environ)
    if variables is not None:
        environment = dict(os.fsdecode(each).split("=", 1) for each in variables)
    if any(os.path.exists(f"{each}/sitecustomize.py") for each in _search_path(environment)):
        return None
    ignored = {each for each in _SIGNALS if signal.getsignal(each) is signal.SIG_IGN}
    streams = {to: to if given == -1 else given for to, given in enumerate((stdin, stdout, stderr))}
    return SimpleNamespace(
        words=words,
        flags=flags,
        environment=environment,
        folder=os.path.abspath(os.fsdecode(folder or ".")),
        # The caller waits until the child has closed `started`, which is the one under None.
        descriptors={each: each for each in kept if each != started} | streams | {None: started},
        group=None if session else os.getpgrp() if group == -1 else group,
        ignored=ignored,
        blocked=signal.pthread_sigmask(signal.SIG_BLOCK, []),
        launcher=False,
    )


def _serve(connection):
    """Returns only in a child, which is then ready to run the command that it returns."""
    signal.pthread_sigmask(signal.SIG_SETMASK, _SIGNALS)
    connection.send(b"!")
    while True:
        message, received, _, _ = socket.recv_fds(connection, _MOST_BYTES, _MOST_DESCRIPTORS)
        if not message:
            os._exit(0)
        if isinstance(request := pickle.loads(message), tuple):
            if os.fork() == 0:
                connection.close()
                _import(*request)
                return _serve(socket.socket(fileno=received[0]))
        elif middle := os.fork():
            os.waitpid(middle, 0)
            connection.send(b"!")
        else:
            _fork_an_orphan(connection)
            connection.close()
            return _become(request, received)
        for descriptor in received:
            os.close(descriptor)


def _fork_an_orphan(connection):
    """Returns only in the orphan, once it has its new parent."""
    middle = os.getpid()
    if child := os.fork():
        connection.send(b"%d" % child)
        os._exit(0)
    while os.getppid() == middle:
        time.sleep(0.001)


def _import(modules, variables):
    os.environ.update(variables)
    before = dict(os.environ)
    gc.disable()  # a third of the time would go on collections that free nothing
    for name in modules:
        importlib.import_module(name)
    _overhead["after_imports"]()
    gc.enable()
    _set_by_imports.update(os.environ.items() - before.items())


def _become(command, received):
    if command.group is None:
        os.setsid()
    else:
        os.setpgid(0, command.group)
    if command.launcher:
        ours, theirs = _socket_pair()
        if os.fork() == 0:
            for descriptor in (ours.detach(), *received):
                os.close(descriptor)
            return _serve(theirs)
        theirs.close()
        received.append(ours.detach())
    os.chdir(command.folder)
    _set_environment(command)
    started, *own = _set_descriptors(command, received)
    if own:
        server = Server(socket.socket(fileno=own[0]))
        intercept(lambda each: _for_a_launcher(each, server))
    # Each interpreter draws seeds of its own. The random module does so after any fork.
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    for number in _SIGNALS - {signal.SIGPIPE, signal.SIGXFSZ}:
        usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        signal.signal(number, signal.SIG_IGN if number in command.ignored else usual)
    signal.pthread_sigmask(signal.SIG_SETMASK, command.blocked)
    os.close(started)
    return command


def _for_a_launcher(command, server):
    command.launcher = "tracker._delivery" not in command.words
    return server


def _set_environment(command):
    os.environ.clear()
    os.environ.update(_set_by_imports | command.environment)
    time.tzset()
    tempfile.tempdir = None
    first, *rest = command.words
    sys.orig_argv = [sys.executable, *command.flags, *command.words]
    sys.argv = [first, *rest[1:]] if first in ("-m", "-c") else command.words
    sys.path[:] = dict.fromkeys([*_search_path(os.environ), *_INSTALLED])
    if "-P" not in command.flags and not os.environ.get("PYTHONSAFEPATH"):
        script_folder = os.path.dirname(os.path.realpath(first))
        sys.path.insert(0, {"-m": os.getcwd(), "-c": ""}.get(first, script_folder))
    importlib.invalidate_caches()


def _set_descriptors(command, received):
    """Returns those that have no place among the command's own."""
    above = 1 + max(each or 0 for each in command.descriptors)
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, above) for each in received]
    for descriptor in received:
        os.close(descriptor)
    for place in filter(lambda each: each is not None, command.descriptors):
        os.dup2(descriptor := moved.pop(0), place)
        os.close(descriptor)
    unbuffered = "-u" in command.flags or bool(os.environ.get("PYTHONUNBUFFERED"))
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        old, direct = getattr(sys, name), unbuffered and number > 0
        raw = open(number, "wb" if number else "rb", 0 if direct else -1, closefd=False)  # noqa: SIM115
        by_line = not direct and (number == 2 or raw.isatty())
        stream = io.TextIOWrapper(raw, old.encoding, old.errors, "\n", by_line, direct)
        stream.mode = old.mode
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    return moved


def _run(first, second=None, *_):
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__builtins__ = builtins
    if first == "-m":
        for name in (second, f"{second}.__main__"):  # runpy warns if it finds its module loaded
            if not hasattr(sys.modules.get(name), "__path__"):
                sys.modules.pop(name, None)
        runpy._run_module_as_main(second)
    elif first == "-c":
        exec(compile(second, "<string>", "exec"), vars(main))
    else:
        path = os.path.abspath(first)
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __loader__=loader, __cached__=None)
        exec(compile(loader.get_data(path), path, "exec"), vars(main))


def _main():
    ending = []

    @atexit.register  # the first to be registered is the last to run
    def skip_teardown():
        """Taking torch's modules apart would cost ten times as much as the fork did."""
        if ending and isinstance(ending[0], int) and "torch" in sys.modules:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(ending[0])

    try:
        _run(*_serve(socket.socket(fileno=int(sys.argv[1]))).words)
    except SystemExit as leaving:
        ending.append(0 if leaving.code is None else leaving.code)
        raise
    ending.append(0)


if __name__ == "__main__":
    _INSTALLED = [each for each in sys.path if each not in _search_path(os.environ)]
    _overhead = runpy.run_path(os.path.join(os.path.dirname(__file__), "overhead.py"))
    _overhead["remember_entry_points"]()
    _main()
