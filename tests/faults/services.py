"""A container engine and a one-node Slurm of the tests' own, on private sockets and loopback ports."""

import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import docker

from tests.faults.scenario import wait_for

SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.socket,cred_expire=5
SlurmUser=root
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillWait=2
ReturnToService=2
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=8000
PartitionName=main Nodes=node Default=YES
PartitionName=other Nodes=node
"""


@contextmanager
def running(command, log, **options):
    with log.open("ab") as file, subprocess.Popen(command, stdout=file, stderr=file, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def slurm_cluster():
    """Yields the variables that lead Slurm's commands to it."""
    with tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp") as name, ExitStack() as services:
        folder = Path(name)
        (folder / "key").write_bytes(os.urandom(128))
        facts = {"host": socket.gethostname().partition(".")[0], "ports": [free_port(), free_port()], "folder": folder}
        (folder / "slurm.conf").write_text(SLURM_CONF.format(**facts))
        variables = {"SLURM_CONF": str(folder / "slurm.conf")}
        files = {"key-file": "key", "socket": "munge.socket", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        munge = ["munged", "--foreground", "--force", *(f"--{key}={folder / file}" for key, file in files.items())]
        services.enter_context(running(munge, folder / "log"))
        wait_for((folder / "munge.socket").exists)
        for daemon in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "node"]):
            services.enter_context(running(daemon, folder / "log", env=os.environ | variables))
        state = ["sinfo", "--noheader", "--format=%T"]
        wait_for(lambda: b"idle\n" in subprocess.run(state, env=os.environ | variables, capture_output=True).stdout)
        yield variables


class Engine:
    """It can be stopped without disturbing other tests."""

    def __init__(self, folder):
        self._folder, self.address = folder, f"unix://{folder}/docker.sock"
        self._running = ExitStack()

    def start(self):
        places = [f"--{option}={self._folder / option}" for option in ("data-root", "exec-root", "pidfile")]
        no_network = ["--bridge=none", "--iptables=false", "--ip-forward=false", "--ip-masq=false"]
        command = ["dockerd", f"--host={self.address}", "--shutdown-timeout=2", *places, *no_network]
        self._running.enter_context(running(command, self._folder / "log"))
        wait_for(self._answers)

    def stop(self):
        self._running.close()

    def _answers(self):
        try:
            self.client = docker.DockerClient(self.address, timeout=600)
        except docker.errors.DockerException:
            return False
        return True


@contextmanager
def private_engine():
    with tempfile.TemporaryDirectory(prefix="engine", dir="/tmp", ignore_cleanup_errors=True) as folder:
        engine = Engine(Path(folder))
        engine.start()
        try:
            yield engine
        finally:
            engine.stop()
