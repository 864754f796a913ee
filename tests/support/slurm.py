"""A real Slurm on this machine's loopback, which needs no root and touches no other cluster."""

import getpass
import os
import secrets
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.support.etcd import free_ports
from tests.support.programs import require
from tests.support.waiting import wait_until

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={controller_port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
KillWait=1
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
NodeName={nodes} NodeHostname={host} NodeAddr={address} Port={node_ports} CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    """`variables` point Slurm's commands at it."""

    def __init__(self, *nodes):
        """By default, its one node has this host's name, by which mpirun knows it to be local."""
        self._host = socket.gethostname().partition(".")[0]
        self._nodes = nodes or (self._host,)

    def __enter__(self):
        munged, controller, node = map(require, ("munged", "slurmctld", "slurmd"))
        with ExitStack() as self._stack:
            # Not under pytest's folder, in which a socket's path would be too long.
            self._folder = folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
            self._configure()
            files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
            self._start(
                munged, "--foreground", "--force", f"--socket={folder}/munge.socket", *files
            )
            self._await((folder / "munge.socket").exists)
            self._start(controller, "-D")
            self._await(lambda: self._ask("sinfo", "--format=%t"))
            for name in self._nodes:
                self._start(node, "-D", "-N", name)
            self._await(lambda: self._ask("sinfo", "--format=%t") == ["idle"])
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *exception):
        with self._stack:
            if jobs := self._ask("squeue", "--format=%i"):
                subprocess.run(["scancel", *jobs], env={**os.environ, **self.variables})
                self.await_jobs()

    def await_jobs(self):
        """Returns the state that each job has ended in, oldest first."""
        self._await(lambda: not self._ask("squeue", "--format=%i"))
        return self._ask("squeue", "--states=all", "--sort=i", "--format=%T")

    def _configure(self):
        folder = self._folder
        (folder / "state").mkdir()
        for name in self._nodes:
            (folder / f"spool-{name}").mkdir()
        (folder / "munge.key").touch(mode=0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        controller_port, *node_ports = free_ports(1 + len(self._nodes))
        text = CONFIGURATION.format(
            folder=folder,
            host=self._host,
            # The daemons listen at this address, which is loopback on Debian, and at no other.
            address=socket.gethostbyname(socket.gethostname()),
            user=getpass.getuser(),
            controller_port=controller_port,
            nodes=",".join(self._nodes),
            node_ports=",".join(map(str, node_ports)),
        )
        (folder / "slurm.conf").write_text(text)
        self.variables = {"SLURM_CONF": str(folder / "slurm.conf")}

    def _start(self, *command):
        with (self._folder / "log").open("a") as log:
            env = {**os.environ, **self.variables}
            daemon = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        self._stack.callback(daemon.wait)
        self._stack.callback(daemon.kill)

    def _ask(self, program, *flags):
        command, env = [require(program), "--noheader", *flags], {**os.environ, **self.variables}
        return subprocess.run(command, env=env, capture_output=True, text=True).stdout.split()

    def _await(self, condition):
        try:
            # Each look starts a program, which must leave the cores to the ranks.
            wait_until(lambda: condition() or time.sleep(0.2), timeout=120)
        except TimeoutError as error:
            raise TimeoutError((self._folder / "log").read_text()) from error
