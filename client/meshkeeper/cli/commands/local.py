"""`local`: a command beside a private coordinator, with its signals and exit status passed on."""

from __future__ import annotations

import argparse
import os
import signal
import sys

from meshkeeper_proto import unset_grpc_defaults
from meshkeeper_proto.meshfile import read_mesh_file
from meshkeeper_proto.model.text import quoted

from ..private import private_coordinator
from .changes import store_meshes

_PASSED_ON = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
}
_AWAITED = {*_PASSED_ON, signal.SIGCHLD}
_SI_KERNEL = 0x80


def local(args: argparse.Namespace) -> int:
    meshes = [] if args.file is None else read_mesh_file(args.file)
    with private_coordinator() as coordinator:
        # From here on signals are fetched instead of handled, also during the clean-up. They are
        # blocked before gRPC starts its threads, which would otherwise receive them.
        signal.signal(signal.SIGCHLD, lambda *_: None)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        store_meshes(coordinator.operator(), meshes)
        if pending := signal.sigpending() & _PASSED_ON:
            return 128 + int(min(pending))
        unset_grpc_defaults()  # They are ours, and the command may use gRPC for something else.
        try:
            pid = os.posix_spawnp(
                args.words[0],
                args.words,
                coordinator.environment(),
                setsigmask=mask,
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these two.
            )
        except OSError as error:
            print(f"can't run {quoted(args.words[0])}: {error.strerror}", file=sys.stderr)
            return 127 if isinstance(error, FileNotFoundError) else 126
        return _wait(pid)


def _wait(pid: int) -> int:
    """The command's exit status, as a shell gives it."""
    while True:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code
        if number := _next_signal_to_pass_on():
            os.kill(pid, number)


def _next_signal_to_pass_on() -> int | None:
    if sys.platform == "linux":
        info = signal.sigwaitinfo(_AWAITED)
        # The terminal's keys signal the command as well, and a second Ctrl-C means more than one.
        if info.si_code == _SI_KERNEL and info.si_signo in (signal.SIGINT, signal.SIGQUIT):
            return None
        number = info.si_signo
    else:
        number = signal.sigwait(_AWAITED)
    return number if number in _PASSED_ON else None
